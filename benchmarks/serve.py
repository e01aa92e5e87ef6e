"""What `toolgrove serve` adds to a search, with many clients on `/stream` and a scripted model.

    python benchmarks/serve.py [--clients 200] [--against CHECKOUT] [--json]

A search makes three model calls, each of which waits `DELAY` seconds. Overhead is a client's time from connecting
to the last event, less those waits. The clients run on the same machine, and all start at once.
`--against` measures the Ray form of another checkout in the same run.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.measuring import ROOT, report
from engine import Call, Completion, Message, Request, observation

DELAY, MODEL_CALLS, ROUNDS = 1.0, 3, 3
__all__ = ["echo"]


@observation
async def echo(text: str) -> str:
    """Say it back."""
    return text


class Echo:
    """Puts the query into every call and into the answer, so that a stream with another's event shows it."""

    async def complete(self, request: Request) -> Completion:
        await asyncio.sleep(DELAY)
        query = request.messages[1].content
        if len(request.messages) < 2 * MODEL_CALLS:
            call = Call("echo", json.dumps({"text": query}))
        else:
            call = Call("Finish", json.dumps({"return_type": "give_answer", "final_answer": query}))
        return Completion(Message("assistant", None, (call,)))


def toolgrove(checkout: Path, *arguments: object) -> subprocess.Popen:
    command, env = [sys.executable, "-m", "engine", *map(str, arguments)], os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=checkout, env=env
    )


@contextmanager
def service(checkout: Path, *flags: object) -> Iterator[str]:
    with toolgrove(checkout, "serve", "--port", 0, *flags) as child:
        try:
            line = child.stderr.readline()
            if not line.startswith("Serving "):
                raise SystemExit(line + child.stderr.read())
            yield line.split()[1]
        finally:
            child.terminate()


async def crowd(url: str, clients: int) -> tuple[list[float], list[float]]:
    """The overhead of each stream, and the time of each refusal. A broken or mixed stream ends the benchmark."""
    served, refused = [], []

    async def client(session: aiohttp.ClientSession, name: str) -> None:
        started = time.perf_counter()
        async with session.post(f"{url}stream", json={"text": name}) as reply:
            text = await reply.text()
        seconds = time.perf_counter() - started
        if reply.status == 429 and "Retry-After" in reply.headers:
            return refused.append(seconds)
        events = [json.loads(line) for line in text.split("\n")]
        whole = len(events) == 4 + 8 * MODEL_CALLS and name in events[-1].get("output", "")
        if not whole or text.count("client-") != text.count(name):
            raise SystemExit(f"{name} got a broken stream, ending in {text[-300:]}")
        return served.append(seconds - DELAY * MODEL_CALLS)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session, f"client-{number:06}") for number in range(clients)))
    return served, refused


def spread(seconds: list[float]) -> dict:
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"count": len(seconds), "p50_ms": round(float(p50), 1), "p99_ms": round(float(p99), 1)}


def measure(checkout: Path, clients: int, *flags: object) -> dict:
    scripted = "--backbone_model", f"{__file__}:Echo", "--tools", __file__, "--method", "DFS_woFilter_w2"
    with service(checkout, *scripted, "--num_thread", clients, "--max_queue", 0, *flags) as url:
        asyncio.run(crowd(url, 4))
        alone = [seconds for _ in range(ROUNDS) for seconds in asyncio.run(crowd(url, 1))[0]]
        together = [seconds for _ in range(ROUNDS) for seconds in asyncio.run(crowd(url, clients))[0]]
        return {
            "one_client": spread(alone),
            "all_clients": spread(together),
            "refused": spread(asyncio.run(past(url, clients))),
        }


async def past(url: str, clients: int) -> list[float]:
    """Fill every place, and then ask again, a few at a time, while those searches run."""
    filling = asyncio.create_task(crowd(url, clients))
    await asyncio.sleep(1.5 * DELAY)
    refused = [seconds for _ in range(4) for seconds in (await crowd(url, 5))[1]]
    await filling
    return refused


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {
        "ray": measure(ROOT, arguments.clients, "--ray_address", "local"),
        "local": measure(ROOT, arguments.clients, "--local"),
    }
    if arguments.against:
        results["against"] = measure(arguments.against.resolve(), arguments.clients, "--ray_address", "local")
        ours, theirs = (results[name]["all_clients"]["p50_ms"] for name in ("ray", "against"))
        results["ratio"] = round(ours / theirs, 3)
    report(results, arguments.json)
