"""The two workloads of `peer.py`. Each puts its cases to a chat endpoint, whoever serves it, and marks them.

Everything is greedy, so that two servers differ by their arithmetic and their grammars, and not by their dice.
"""

import asyncio
import importlib
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import httpx

import engine
from benchmarks.bfcl_cases import CATEGORIES, chat_request, checker, read_cases, read_reply
from benchmarks.llama_server import copy_to_all_slots
from benchmarks.toolgrove_server import NAME

IN_FLIGHT = 8
#: Without `finish` and its worked examples, a small model answers after one call, and no search branches.
AGENT = {
    "task": "flaky",
    "method": "DFS_woFilter_w2",
    "protocol": "finish",
    "temperature": 0,
    "max_new_tokens": 128,
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`first_prompt` counts the tokens of the case's first request, which shows whether servers render it alike."""

    right: bool = False
    model_calls: int = 1
    first_prompt: int = 0
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    branched: bool = False
    error: str | None = None
    said: dict = field(default_factory=dict)


Marked = tuple[float, dict[str, Verdict]]


def bfcl(wheel: Path, url: str, size: int, limit: float | None = None, max_tokens: int = 512) -> Marked:
    """The categories in equal parts, shuffled. A request that fails is wrong."""
    counts = {category: len(range(place, size, len(CATEGORIES))) for place, category in enumerate(CATEGORIES)}
    cases, is_right, gate = read_cases(wheel, counts), checker(wheel), asyncio.Semaphore(IN_FLIGHT)
    random.Random(0).shuffle(cases)

    async def ask(client: httpx.AsyncClient, case: dict) -> httpx.Response:
        async with gate:
            return await client.post("/v1/chat/completions", json=chat_request(case, NAME, max_tokens))

    async def timed() -> tuple[float, list[httpx.Response]]:
        async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client, asyncio.timeout(limit):
            started = perf_counter()
            responses = await asyncio.gather(*(ask(client, case) for case in cases))
            return perf_counter() - started, responses

    def verdict(case: dict, response: httpx.Response) -> Verdict:
        if not response.is_success:
            return Verdict(error=response.text[:500])
        usage = (reply := response.json())["usage"]
        spent = {"first_prompt": usage["prompt_tokens"], "prompt": usage["prompt_tokens"]}
        spent |= {"cached": usage["prompt_tokens_details"]["cached_tokens"], "generated": usage["completion_tokens"]}
        try:
            said = read_reply(reply)
        except ValueError:
            # BFCL takes a call that cannot be read for no call.
            said = {"text": str(reply["choices"][0]["message"]), "calls": []}
        return Verdict(right=is_right(case, said["calls"]), said=said, **spent)

    seconds, responses = asyncio.run(timed())
    return seconds, {case["id"]: verdict(case, response) for case, response in zip(cases, responses, strict=True)}


def bfcl_trial(wheel: Path, url: str, limit: float | None) -> Marked:
    """Replies are cut, so that one long one does not decide."""
    return bfcl(wheel, url, IN_FLIGHT, limit, max_tokens=64)


def agent(url: str, size: int, limit: float | None = None, calls: int = 20) -> Marked:
    """Toolgrove's own search runs in this process, with the server as its chat endpoint."""
    # The client takes a second to import, which the first contender would pay.
    importlib.import_module("engine.models.remote.chat")
    endpoint = {"backbone_model": "chatgpt_function", "base_url": f"{url}/v1", "chatgpt_model": NAME, "max_retries": 0}
    running = {"local": True, "num_thread": IN_FLIGHT, "disable_tqdm": True, "request_timeout": 3600}
    running |= {"task_cases": size, "max_seconds": limit, "max_query_count": calls}
    with tempfile.TemporaryDirectory() as folder:
        run = engine.infer(output_answer_file=folder, **AGENT, **endpoint, **running)
        if any(record.stop == "seconds" for record in run.records):
            raise TimeoutError
        verdicts = {}
        for record in run.records:
            nodes, counts = run.trajectory(record.query_id).nodes if record.whole else [], record.counts
            calls = [f"{node.address()} {call.name} {call.arguments}" for node in nodes for call, _ in node.calls]
            verdicts[record.query_id] = Verdict(
                right=bool(record.solved),
                model_calls=counts.model_calls,
                first_prompt=nodes[1].usage.prompt if nodes[1:] else 0,
                prompt=counts.prompt_tokens,
                cached=counts.cached_tokens,
                generated=counts.completion_tokens,
                branched=any(len(node.children) > 1 for node in nodes),
                error=None if record.whole else record.error or record.status,
                said={"stop": record.stop, "calls": calls},
            )
    return run.summary["seconds"], verdicts


def agent_trial(url: str, limit: float | None) -> Marked:
    """The examples are prefilled once and not for each slot, or a short trial would measure little else."""
    first, _ = agent(url, 1, limit, calls=1)
    copy_to_all_slots(url, IN_FLIGHT)
    seconds, verdicts = agent(url, IN_FLIGHT, limit, calls=2)
    return first + seconds, verdicts
