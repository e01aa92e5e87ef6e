"""Scripted models and tools. Ray's workers load this file by its path."""

import asyncio
import json
import os
import random
from pathlib import Path

from engine import Call, Completion, Message, observation
from engine.core.model import Usage
from engine.models.text import Text

__all__ = ["depth", "tide"]


@observation
def tide(port: str) -> str:
    """The time of high tide.

    Args:
        port: The name of a port.
    """
    if port == "Atlantis":
        raise LookupError("no such port")
    return f"high at {port}"


@observation
def depth(metres: float, exact: bool = False) -> float:
    """The depth at high tide."""
    return metres + 4


def call(name, **arguments):
    return Call(name, json.dumps(arguments))


def reply(*calls, thought=None, **flags):
    return Completion(Message("assistant", thought, calls), Usage(10, 2), **flags)


def answer(text="done"):
    return reply(call("Finish", return_type="give_answer", final_answer=text))


def give_up():
    return reply(call("Finish", return_type="give_up_and_restart"))


class Script:
    """Gives these replies in order, raising those that are exceptions, and keeps the requests."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        step = self.replies.pop(0)
        if isinstance(step, Exception):
            raise step
        return step


class Texts:
    """A text backend that gives these texts in order, and keeps the requests."""

    def __init__(self, *texts):
        self.texts = list(texts)
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        return Text(request.lead + self.texts.pop(0), Usage(10, 2))


class Wanderer:
    """Its reply depends on the request's seed and history alone; its delay does not."""

    delay = 0.01

    async def complete(self, request):
        await asyncio.sleep(random.random() * self.delay)
        dice = random.Random(repr((request.seed, request.messages)))
        port = call("tide", port=dice.choice(["Brest", "Oban", "Atlantis"]))
        steps = [reply(port), reply(port, call("depth", metres=dice.random()), thought="Both."), reply(thought="Hm.")]
        return dice.choice([*steps, *steps, give_up(), give_up(), answer(str(dice.random()))])


class SlowWanderer(Wanderer):
    delay = 0.1


class Caller:
    """As `Wanderer`, with whichever tool comes first. That takes a `port`."""

    async def complete(self, request):
        await asyncio.sleep(0.2 + random.random() * 0.4)
        dice = random.Random(repr((request.seed, request.messages)))
        step = reply(call(request.tools[0].name, port=f"Port {dice.random()}"))
        return dice.choice([step, step, step, give_up(), answer(request.messages[-1].content)])


class Obedient:
    """Does what the query says: a call as JSON, `fail`, or `die once: <marker file>`. Then it answers."""

    async def complete(self, request):
        query = request.messages[1].content
        if query == "fail":
            raise RuntimeError("the script says so")
        if query.startswith("die once: ") and not (marker := Path(query.removeprefix("die once: "))).exists():
            marker.touch()
            os._exit(1)
        if query.startswith("{") and len(request.messages) == 2:
            order = json.loads(query)
            return reply(call(order.pop("name"), **order))
        return answer(request.messages[-1].content)


class WhereAmI:
    """Makes three calls, each naming the process that served it."""

    async def complete(self, request):
        await asyncio.sleep(0.05)
        return answer() if len(request.messages) > 6 else reply(call("tide", port=str(os.getpid())))
