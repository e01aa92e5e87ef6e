"""Keep a query that is run again, after a crash or a failure, from repeating an irreversible call.

A search is a function of its replies and results. Before and after each irreversible call, those so far are
written to the run's folder. A later attempt is fed them, and so grows the same tree up to there without
calling anything. A call that was begun and has no stored result is reported to the model as uncertain.
"""

import asyncio
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from pydantic import TypeAdapter

from engine.core.errors import ContextOverflow, ToolgroveError, one_line
from engine.core.folder import Folder
from engine.core.model import Completion, Model, Request
from engine.core.tools import Change, Code, Effect, Environment, Observation, Unsent

FORMAT_VERSION = 1
JOURNAL = "journal"
_UNCERTAIN = Observation(
    Observation.failure("The run stopped during this call, which may have taken effect.", Code.TIMEOUT).text,
    Code.TIMEOUT,
    effect=Effect.IRREVERSIBLE,
)
_COMPLETION, _OBSERVATION = TypeAdapter(Completion), TypeAdapter(Observation)


class Journal:
    """Both the `Model` and the `Environment` of one search. `guarded` names the tools that must not be repeated.

    Part `n` of a query's journal holds what is new since part `n - 1`. A later entry for a call replaces an earlier.
    """

    def __init__(
        self, folder: Folder, query_id: str, model: Model, environment: Environment, guarded: Collection[str]
    ) -> None:
        self.tools = environment.tools
        self._folder = folder
        self._query_id = query_id
        self._model = model
        self._environment = environment
        self._guarded = guarded
        self._parts = 0
        self._replies: list[Completion | str] = []
        self._results: dict[int, tuple[str, Observation] | None] = {}
        self._new_replies: list[Any] = []
        self._new_calls: list[dict[str, Any]] = []
        self._reply_numbers, self._call_numbers = count(), count()

    def load(self) -> None:
        while (data := self._folder.read(self._part_name())) is not None:
            try:
                self._take(json.loads(data))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise ToolgroveError(
                    f"{self._folder.name}/{self._part_name()} cannot be read ({one_line(error)}), so it is not "
                    "known which irreversible calls were made; delete this query's journal to run it from the start"
                ) from None
            self._parts += 1

    def _take(self, part: dict[str, Any]) -> None:
        if part["toolgrove_journal"] != FORMAT_VERSION:
            raise ValueError(f"format {part['toolgrove_journal']} needs a later release")
        self._replies += [r if isinstance(r, str) else _COMPLETION.validate_python(r) for r in part["replies"]]
        for entry in part["calls"]:
            result = _OBSERVATION.validate_python(entry["result"]) if "result" in entry else _UNCERTAIN
            self._results[entry["number"]] = None if entry.get("unsent") else (entry["name"], result)

    async def complete(self, request: Request) -> Completion:
        if (number := next(self._reply_numbers)) < len(self._replies):
            if isinstance(stored := self._replies[number], str):
                raise ContextOverflow(stored)
            return stored
        try:
            completion = await self._model.complete(request)
        except ContextOverflow as error:
            self._new_replies.append(str(error))
            raise
        self._new_replies.append(asdict(completion))
        return completion

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        number = next(self._call_numbers)
        if stored := self._results.get(number):
            if stored[0] != name:
                raise ToolgroveError(f"the search no longer follows its journal: it calls {name}, not {stored[0]}")
            return stored[1]
        entry = {"number": number, "name": name, "arguments": arguments}
        if name not in self._guarded:
            result = await self._environment.call(name, arguments, after)
            self._new_calls.append(entry | {"result": asdict(result)})
            return result
        await self._write(entry)
        try:
            result = await self._environment.call(name, arguments, after)
        except Unsent:
            await self._write(entry | {"unsent": True})
            raise
        await self._write(entry | {"result": asdict(result)})
        return result

    async def _write(self, entry: dict[str, Any]) -> None:
        part = {"toolgrove_journal": FORMAT_VERSION, "replies": self._new_replies, "calls": [*self._new_calls, entry]}
        await asyncio.to_thread(self._folder.write, self._part_name(), json.dumps(part, default=repr).encode())
        self._parts, self._new_replies, self._new_calls = self._parts + 1, [], []

    def _part_name(self) -> str:
        return f"{JOURNAL}/{self._query_id}.{self._parts}.json"
