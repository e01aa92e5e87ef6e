"""llama-server with a slot for each search, and all searches in flight.

It cannot be made to take the recorded tokens. It writes as many of its own, and those stand in for the recorded
reply in later prompts, so that it finds the reply in its cache wherever it would in a real search.
"""

import asyncio
import math
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from time import perf_counter

import httpx

from benchmarks.llama_server import CHOICES, Settings, best_settings, copy_to_all_slots, llama_server, version
from benchmarks.workload import Step, Workload


def with_own_replies(prompt: list[int], earlier: list[tuple[list[int], list[int]]]) -> list[int]:
    """`earlier` has the tokens of each earlier step as they were recorded, and as the server had them."""
    shared, own = max(((len(commonprefix([prompt, recorded])), own) for recorded, own in earlier), default=(0, []))
    return own[:shared] + prompt[shared:]


async def complete(client: httpx.AsyncClient, slot: int, prompt: list[int], count: int) -> dict:
    body = {"prompt": prompt, "id_slot": slot, "n_predict": count, "ignore_eos": True, "temperature": 0}
    return (await client.post("/completion", json=body | {"return_tokens": True})).raise_for_status().json()


async def search(client: httpx.AsyncClient, slot: int, steps: list[Step]) -> list[dict]:
    earlier, replies = [], []
    for step in steps:
        prompt = with_own_replies(step.prompt, earlier)
        replies.append(await complete(client, slot, prompt, len(step.reply)))
        earlier.append((step.prompt + step.reply[:-1], prompt + replies[-1]["tokens"][:-1]))
    return replies


async def timed(url: str, searches: list[list[Step]], limit: float | None) -> dict:
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        ready = perf_counter()
        async with asyncio.timeout(limit):
            done = await asyncio.gather(*(search(client, slot, steps) for slot, steps in enumerate(searches)))
    return {
        "seconds": perf_counter() - ready,
        "prefilled": sum(reply["timings"]["prompt_n"] for replies in done for reply in replies),
        "generated": sum(len(reply["tokens"]) for replies in done for reply in replies),
    }


def trial(workload: Workload, settings: Settings, limit: float | None) -> dict:
    """The work in small: one prompt of middling length, which all slots get, and as much decoding as goes with it."""
    steps = sorted(workload.steps(), key=lambda step: len(step.prompt))
    step = steps[len(steps) // 2]
    scale = len(step.prompt) / workload.distinct_prompt_tokens()
    counts = [math.ceil(scale * sum(len(each.reply) for each in search)) for search in workload.searches]
    with llama_server(workload.model, settings, len(counts)) as (url, _):
        prefill = asyncio.run(timed(url, [[replace(step, reply=[0])]], limit))
        copy_to_all_slots(url, len(counts))
        decoding = asyncio.run(timed(url, [[replace(step, reply=[0] * count)] for count in counts], limit))
    return decoding | {"seconds": prefill["seconds"] + decoding["seconds"]}


def run(workload: Workload) -> dict:
    """Speculation is off, as it is for Toolgrove."""
    slots = len(workload.searches)
    settings, tries = best_settings(workload.model, f"trees-{slots}", CHOICES, partial(trial, workload))
    with llama_server(workload.model, settings, slots) as (url, startup):
        result = asyncio.run(timed(url, workload.searches, None)) | {"startup": startup}
    result["decoded"] = result.pop("generated")
    return result | {"settings": " ".join(settings.values()), "trial_ms_a_token": tries, "version": version()}
