"""Check and run the calls of one reply: neighbouring reads together, and all else in order."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from engine.core.calls import check_arguments, finish, partial_answer
from engine.core.model import Call
from engine.core.tools import (
    FINISH,
    PASSED_ON,
    Change,
    Code,
    Effect,
    Environment,
    Observation,
    ToolSpec,
    clipped,
    unwrapped,
)
from engine.search.rules import Meter, Rules

_ENDINGS = (Code.ANSWER, Code.GAVE_UP)
_REFUSALS = ("Not run", "No such function name", "Tool input parse error", "Invalid arguments")
_HELD = Observation('{"error": "", "response": "Not run yet. Send it again, together with the corrected calls."}')
_INTERRUPTED = replace(
    Observation.failure("The search ended during this call, which may have taken effect.", Code.TIMEOUT),
    effect=Effect.IRREVERSIBLE,
)


def was_refused(result: str) -> bool:
    """Whether this is what a model is told of a call that was not run."""
    return unwrapped(result).removeprefix("Error: ").startswith(_REFUSALS)


@dataclass(eq=False)
class Calls:
    """`results` and `changes` grow as the calls end, so they tell what was done even if `run` raises.

    The tools in `unrun` are the caller's. A reply that calls one is the answer, if none of its calls fails.
    """

    environment: Environment
    specs: Mapping[str, ToolSpec]
    meter: Meter
    rules: Rules
    state: Sequence[Change]
    unrun: Collection[str] = ()
    results: list[Observation] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    @property
    def irreversible(self) -> bool:
        return any(result.effect == Effect.IRREVERSIBLE for result in self.results)

    async def run(self, calls: Sequence[Call], *, cut: bool) -> None:
        """Nothing runs after an accepted `Finish`. With `cut`, the token limit ended the last call."""

        async def one(index: int) -> Observation:
            return self._refusal(calls[index], index, cut and index == len(calls) - 1) or await self._run(calls[index])

        for batch in self._batches(calls):
            if len(batch) == 1:
                self.results.append(await one(batch[0]))
            else:
                together = [asyncio.create_task(one(index)) for index in batch]
                try:
                    self.results += await asyncio.gather(*together)
                finally:
                    for task in together:
                        task.cancel()
            if self.results[-1].code in _ENDINGS:
                break
        if _HELD in self.results and all(result.code in (Code.OK, Code.ANSWER) for result in self.results):
            self.results[:] = [PASSED_ON if result == _HELD else result for result in self.results]
            # The calls are the answer, so a Finish after them is left out.
            if self.results[-1].code == Code.ANSWER:
                self.results.pop()
            self.results[-1] = replace(self.results[-1], code=Code.ANSWER)

    def _batches(self, calls: Sequence[Call]) -> Iterator[list[int]]:
        def reads(index: int) -> bool:
            spec = self.specs.get(calls[index].name)
            return spec is not None and spec.effect == Effect.READ

        for together, group in groupby(range(len(calls)), reads):
            indices = list(group)
            yield from [indices] if together else ([index] for index in indices)

    def _refusal(self, call: Call, index: int, cut: bool) -> Observation | None:
        """Refuse a call for its place in the reply, whatever it says."""
        if index >= self.rules.max_parallel_calls and not self.rules.compat:
            limit = self.rules.max_parallel_calls
            return Observation.failure(f"Not run: a reply may hold at most {limit} calls.", Code.BAD_INPUT)
        if cut and not partial_answer(call) and not self.rules.compat:
            cause = "Not run: the reply reached its token limit, so this call may be incomplete. Be briefer."
            return Observation.failure(cause, Code.BAD_INPUT)
        return None

    async def _run(self, call: Call) -> Observation:
        counts = self.meter.counts
        if call.name != FINISH and call.name not in self.specs:
            counts.invented_calls += 1
            return self._clipped(Observation.failure(f"No such function name: {call.name}", Code.UNKNOWN_TOOL))
        try:
            arguments = call.values()
        except ValueError as error:
            counts.malformed += 1
            if call.name == FINISH and self.rules.compat:
                return finish(call, salvage=True)
            return Observation.failure(f"Tool input parse error... {error}", Code.BAD_INPUT)
        if call.name == FINISH:
            result = finish(call)
            counts.invalid_calls += result.code == Code.BAD_INPUT
            return result
        if self.rules.check_arguments and not self.rules.compat:
            arguments, problems = check_arguments(self.specs[call.name], arguments)
            if problems:
                counts.invalid_calls += 1
                return self._clipped(Observation.failure(f"Invalid arguments: {problems}", Code.BAD_INPUT))
        if call.name in self.unrun:
            return _HELD
        self.meter.before_tool_call()
        try:
            result = await self.environment.call(call.name, arguments, (*self.state, *self.changes))
        except asyncio.CancelledError:
            if self.specs[call.name].effect == Effect.IRREVERSIBLE:
                counts.irreversible_calls += 1
                self.results.append(_INTERRUPTED)
            raise
        counts.tool_errors += result.code != Code.OK
        counts.simulated_replies += result.simulated
        counts.irreversible_calls += result.effect == Effect.IRREVERSIBLE
        if result.effect != Effect.READ:
            self.changes.append(Change(call.name, arguments, result))
        return self._clipped(result)

    def _clipped(self, result: Observation) -> Observation:
        return replace(result, text=clipped(result.text, self.rules.max_observation))
