"""Where a call's reply comes from: a recording, the tool itself, or a model that plays the tool."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from engine.core.errors import ToolgroveError
from engine.core.literals import dump
from engine.core.secrets import redact
from engine.core.task import Binding
from engine.core.tools import Code, Observation
from engine.tools.recording.store import Key, Recording
from engine.tools.simulation import MAX_EXAMPLES, Example, Simulator

Live = Callable[[], Awaitable[Observation]]
_MAX_SHOWN = 200
# Some of a tool's recorded replies are errors, or were cut short.
_CANDIDATES = 4 * MAX_EXAMPLES


class Miss(ToolgroveError):
    """The recording has no reply for a call, and nothing else may give one."""


class Replies:
    """One for each process. `replay` and `record` may be the same recording."""

    def __init__(
        self,
        *,
        replay: Recording | None = None,
        record: Recording | None = None,
        simulator: Simulator | None = None,
        secrets: Sequence[str] = (),
    ) -> None:
        self._replay = replay
        self._record = record
        self._simulator = simulator
        self._secrets = secrets
        self._examples: dict[str, list[Example]] = {}

    def tape(self, query: str) -> "Tape":
        """`query` tells this search from the others in the recording."""
        return Tape(self, query)

    async def find(
        self, key: Key, binding: Binding, visit: tuple[str, int] | None = None, *, documented: bool = True
    ) -> Observation | None:
        spec = binding.spec
        arguments = key, spec.name, visit, spec.description if documented else None
        return await asyncio.to_thread(self._replay.find, *arguments) if self._replay else None

    async def simulate(self, key: Key, binding: Binding) -> Observation:
        """Raises `Miss` if there is no simulator."""
        if not self._simulator:
            call = f"{binding.spec.name} {dump(key.arguments)[:_MAX_SHOWN]}"
            after = f" after these {len(key.writes)} write(s)" if key.writes else ""
            raise Miss(f"the recording has no reply to {call}{after}; record it, or add --simulate")
        if self._replay and key.tool not in self._examples:
            entries = await asyncio.to_thread(self._replay.examples, key, binding.spec.name, _CANDIDATES)
            read = [(entry.arguments, reply_in(entry.text)) for entry in entries]
            good = [Example(given, r["response"]) for given, r in read if r.get("response") and not r.get("error")]
            self._examples[key.tool] = good[:MAX_EXAMPLES]
        return await self._simulator.reply(binding, key.arguments, self._examples.get(key.tool, ()), key.call)

    def redacted(self, reply: Observation) -> Observation:
        return replace(reply, text=redact(reply.text, self._secrets))

    async def keep(self, key: Key, reply: Observation, visit: tuple[str, int] | None = None) -> None:
        """A failure may pass, so it is kept only for the visit that met it."""

        def write(recording: Recording) -> None:
            if succeeded(reply):
                recording.add(key, reply, self._secrets)
            if visit:
                recording.add_visit(key, visit, reply, self._secrets)

        if self._record:
            await asyncio.to_thread(write, self._record)


class Tape:
    """The calls of one search. It counts repeats, so a tool that fails and then works, or tells the time, replays."""

    def __init__(self, replies: Replies, query: str) -> None:
        self._replies = replies
        self._query = query
        self._made: Counter[str] = Counter()

    async def call(
        self, binding: Binding, arguments: dict[str, Any], *, writes: Sequence[Any] = (), live: Live | None = None
    ) -> Observation:
        """`writes` is JSON data for the writes before this call on its path. Without `live`, no tool is called."""
        key = Key(binding.source, binding.address, arguments, writes)
        visit = (self._query, self._made[key.call])
        self._made[key.call] += 1
        reply = await self._replies.find(key, binding, visit)
        reply = reply or await (live() if live else self._replies.simulate(key, binding))
        await self._replies.keep(key, reply, visit)
        return reply


def reply_in(text: str) -> dict[str, Any]:
    """An observation's `{error, response}`, or an empty object if it was cut short."""
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return reply if isinstance(reply, dict) else {}


def succeeded(reply: Observation) -> bool:
    """The code alone does not tell: ToolBench gives some failures the code of a success."""
    return reply.code == Code.OK and not reply_in(reply.text).get("error")
