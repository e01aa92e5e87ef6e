"""The HTTP service for tests, and a scripted model for it. Ray's workers load this file by its path."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from engine import Call, Completion, Message, observation
from engine.core.errors import Outage
from engine.core.model import Usage
from engine.inference.plan import Settings

__all__ = ["echo", "tide"]

KEY = "sk-a-key-that-must-not-leak"
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script><b>bold</b>'


@observation
async def echo(text: str) -> str:
    """Say it back."""
    return text


@observation
def tide(port: str) -> str:
    """The time of high tide at a port."""
    if port == "Atlantis":
        raise LookupError("no such port")
    return MARKUP if port == "markup" else f"high at {port}"


def said(name, thought=None, **arguments):
    return Completion(Message("assistant", thought, (Call(name, json.dumps(arguments)),)), Usage(10, 2, 4))


class Guide:
    """Echoes the query and then answers with it, unless the query's first word asks for something else.

    `detour` meets a dead end first, `lost` always gives up, `outage` and `hang` get no second reply, and
    `hold FILE` writes this process's id to the file and holds its second reply until the file is gone. `pay FILE`
    calls that tool, `deep` never answers, `cut` meets the token limit, and `repeat N TEXT` answers with N copies of it.
    """

    async def complete(self, request):
        await asyncio.sleep(0)
        if request.choices or not request.tools:
            return Completion(Message("assistant", "A"), Usage(10, 1))
        turn = request.messages[request.turn_starts[-1] if request.turn_starts else 0 :]
        query = next(message.content for message in turn if message.role == "user")
        word, _, rest = query.partition(" ")
        results = [message.content for message in turn if message.role == "tool"]
        names = [tool.name for tool in request.tools]
        if "echo" not in names:
            return said(names[0]) if not results or "Finish" not in names else _answer(results[-1])
        if word == "lost" or "no such port" in "".join(results):
            return said("Finish", "This leads nowhere.", return_type="give_up_and_restart")
        if word == "deep":
            return said("echo", text=str(request.seed))
        if word == "repeat":
            times, _, text = rest.partition(" ")
            return _answer(text * int(times))
        if word == "cut":
            return replace(_answer(rest), cut=True)
        if not results and word == "pay":
            return said("pay", account=rest)
        if not results and word == "detour":
            retrying = request.messages[-1].content != query
            return said("tide", "I look it up.", port=rest if retrying else "Atlantis")
        if not results:
            return said("echo", text=query)
        if word == "outage":
            raise Outage(f"the endpoint refused {KEY}")
        if word == "hang":
            await asyncio.Event().wait()
        if word == "hold":
            await _hold(Path(rest))
        return _answer(json.loads(results[-1])["response"])


class Frail:
    """Its cache holds three searches, and the query `sicken` makes it fail its health check from then on."""

    capacity, slowdown, sick = 3, "it is frail", False

    async def complete(self, request):
        self.sick |= request.messages[1].content == "sicken"
        return _answer(str(os.getpid()))

    def check_health(self):
        if self.sick:
            raise RuntimeError("the script says so")


def _answer(text):
    return said("Finish", return_type="give_answer", final_answer=text)


async def _hold(marker):
    if marker.exists():
        with marker.open("a") as log:
            log.write(f"{os.getpid()}\n")
    while marker.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.2)


@contextmanager
def service(model=None, **given):
    """A client of the service, which runs on a thread. `given` are settings and the service's options."""
    from engine.web.agent import plan_service
    from engine.web.app import build_app
    from engine.web.options import ServeOptions
    from engine.web.service import Service
    from tests.support.harbour import serving

    own = {name: value for name, value in given.items() if name not in ServeOptions.model_fields}
    defaults = {"backbone_model": Guide, "tools": [echo, tide], "method": "DFS_woFilter_w2", "openai_key": KEY}
    planned, corpus = plan_service(
        Settings.load(defaults | own), ServeOptions.load({name: given[name] for name in given.keys() - own})
    )
    retriever = corpus and corpus.index().searcher()
    app = build_app(Service(planned, model or Guide(), retriever, slots=given.get("num_thread", 16)))
    with serving(app) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


@contextmanager
def command(folder, *words, seconds=240):
    """A client of `toolgrove serve` or `view`, which has to end well when it is told to."""
    log = Path(folder, "server.log")
    with log.open("w") as stream:
        child = subprocess.Popen([sys.executable, "-m", "engine", *map(str, words), "--port", "0"], stderr=stream)
    try:
        deadline = time.monotonic() + seconds
        while "Serving http" not in log.read_text():
            assert child.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        url = log.read_text().partition("Serving ")[2].split()[0]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield client
    finally:
        child.terminate()
        child.wait(90)
    assert (child.returncode, "Traceback" in log.read_text()) == (0, False), log.read_text()


def events(client, text, route="/stream", **fields):
    reply = client.post(route, json={"text": text, **fields})
    assert reply.status_code == 200, reply.text
    return [json.loads(line) for line in reply.text.splitlines()]


def metric(client, name):
    lines = (line.rpartition(" ") for line in client.get("/metrics").text.splitlines())
    return sum(float(value) for key, _, value in lines if key == f"toolgrove_{name}")


async def crowd(url, texts):
    """Each text's status and body, all asked at once."""
    import aiohttp

    async def ask(session, text):
        async with session.post(f"{str(url).rstrip('/')}/stream", json={"text": text}) as reply:
            return reply.status, await reply.text()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(ask(session, text) for text in texts))


def assert_whole_and_unmixed(url, clients):
    names = [f"client-{number:04}" for number in range(clients)]
    for name, (status, body) in zip(names, asyncio.run(crowd(url, names)), strict=True):
        got = [json.loads(line) for line in body.split("\n")]
        assert (status, len(got), got[-1]["method_name"]) == (200, 20, "on_request_end")
        assert json.loads(got[-1]["output"])["final_answer"] == name
        assert body.count("client-") == body.count(name)
