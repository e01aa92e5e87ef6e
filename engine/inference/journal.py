"""Keep a query that is run again, after a crash or a failure, from repeating an irreversible call.

A search is a function of its replies and results. Before and after each irreversible call, those so far are
written to the run's folder. A later attempt is fed them, and so grows the same tree up to there without
calling anything. A call that was begun and has no stored result is reported to the model as uncertain.

A part is written only if it is not there yet. So of two attempts that run at once, only one can begin each call.
"""

import asyncio
import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, cast

from pydantic import TypeAdapter

from engine.core.errors import ContextOverflow, ToolgroveError, one_line
from engine.core.folder import Folder
from engine.core.literals import dump
from engine.core.model import Completion, Model, Request
from engine.core.tools import Change, Code, Effect, Environment, Observation, Unsent
from engine.tools.toolbox import Toolbox

FORMAT_VERSION = 1
JOURNAL = "journal"
_UNCERTAIN = Observation(
    Observation.failure("The run stopped during this call, which may have taken effect.", Code.TIMEOUT).text,
    Code.TIMEOUT,
    effect=Effect.IRREVERSIBLE,
)
_COMPLETION, _OBSERVATION = TypeAdapter(Completion), TypeAdapter(Observation)


class Overtaken(ToolgroveError):
    """Another attempt at the query has written to its journal."""


class Journal:
    """Both the `Model` and the `Environment` of one search. `guarded` names the tools that must not be repeated.

    The calls of those in `undone` are made again, since a suite's set-up has undone them.
    Part `n` of a query's journal holds what is new since part `n - 1`. A later entry for a call replaces an earlier.
    """

    def __init__(
        self,
        folder: Folder,
        query_id: str,
        model: Model,
        environment: Environment,
        guarded: Collection[str],
        undone: Collection[str] = (),
    ) -> None:
        self.tools = environment.tools
        self._folder = folder
        self._query_id = query_id
        self._model = model
        self._environment = environment
        self._guarded, self._undone = guarded, undone
        self._parts = 0
        self._writer = uuid.uuid4().hex
        #: Whether a stored result has stood in for an irreversible call.
        self.replayed = False
        self._doubts: dict[int, dict[str, Any]] = {}
        self._replies: list[Completion | str] = []
        self._results: dict[int, tuple[dict[str, Any], Observation] | None] = {}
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
                    "known which irreversible calls were made; restore the file, or leave this query out"
                ) from None
            self._parts += 1

    def _take(self, part: dict[str, Any]) -> None:
        if part["toolgrove_journal"] != FORMAT_VERSION:
            raise ValueError(f"format {part['toolgrove_journal']} needs a later release")
        self._replies += [r if isinstance(r, str) else _COMPLETION.validate_python(r) for r in part["replies"]]
        for entry in part["calls"]:
            result = _OBSERVATION.validate_python(entry["result"]) if "result" in entry else _UNCERTAIN
            self._results[entry["number"]] = None if entry.get("unsent") else (_call_in(entry), result)
            self._note(entry)

    @property
    def in_doubt(self) -> tuple[dict[str, Any], ...]:
        """The irreversible calls that were begun, in this attempt or an earlier, and whose outcome is not known."""
        return tuple(self._doubts.values())

    def _note(self, entry: dict[str, Any]) -> None:
        result = _OBSERVATION.validate_python(entry["result"]) if "result" in entry else _UNCERTAIN
        self._doubts.pop(entry["number"], None)
        if result.effect == Effect.IRREVERSIBLE and result.code.doubtful and not entry.get("unsent"):
            self._doubts[entry["number"]] = _call_in(entry)

    def around(self, model: Model) -> Model:
        """Another model of the search, such as the user's, with its replies in this journal too."""
        return cast(Model, SimpleNamespace(complete=partial(self.complete, model=model)))

    async def complete(self, request: Request, model: Model | None = None) -> Completion:
        if (number := next(self._reply_numbers)) < len(self._replies):
            if isinstance(stored := self._replies[number], str):
                raise ContextOverflow(stored)
            return stored
        try:
            completion = await (model or self._model).complete(request)
        except ContextOverflow as error:
            self._new_replies.append(str(error))
            raise
        self._new_replies.append(asdict(completion))
        return completion

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        number = next(self._call_numbers)
        entry = {"number": number, "name": name, "arguments": arguments}
        if stored := self._results.get(number):
            if stored[0] != _call_in(entry):
                raise ToolgroveError(
                    f"the search no longer follows its journal, whose next call is {dump(stored[0])[:200]}"
                )
            if name in self._undone and stored[1].effect == Effect.IRREVERSIBLE:
                if await self._environment.call(name, arguments, after) != stored[1]:
                    raise ToolgroveError(f"it cannot be resumed: {name} gave another result after the suite's set-up")
                return stored[1]
            self.replayed |= stored[1].effect == Effect.IRREVERSIBLE
            return stored[1]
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
        data = json.dumps(part | {"writer": self._writer}, default=repr).encode()
        await asyncio.to_thread(self._add_part, self._part_name(), data)
        self._parts, self._new_replies, self._new_calls = self._parts + 1, [], []
        self._note(entry)

    def _add_part(self, name: str, data: bytes) -> None:
        """A write whose reply was lost finds its own part there when it is tried again."""
        if not self._folder.write_new(name, data) and self._folder.read(name) != data:
            raise Overtaken(f"{self._folder.name}: another command is running this query")

    def _part_name(self) -> str:
        return f"{JOURNAL}/{self._query_id}.{self._parts}.json"


def calls_in_doubt(folder: Folder, query_id: str) -> tuple[dict[str, Any], ...]:
    """Those of a query that is not running."""
    journal = Journal(folder, query_id, cast(Model, None), Toolbox((), {}, timeout=0), ())
    journal.load()
    return journal.in_doubt


def _call_in(entry: dict[str, Any]) -> dict[str, Any]:
    return {"name": entry["name"], "arguments": entry["arguments"]}
