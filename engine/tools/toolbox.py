"""The `Environment` of one search: it sends each call to its source, within the limits, and says what it changed."""

import asyncio
import json
from collections.abc import Callable, Collection, Coroutine, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, cast

from engine.core.errors import redact
from engine.core.tools import Binding, Change, Code, Effect, Observation
from engine.tools.replay import Tape
from engine.tools.settings import MAX_REPLY_BYTES, RateLimits
from engine.tools.toolset import Instance, State, Toolset

_NOT_AGAIN = Observation.failure(
    "Not run: this very call was made before and may have taken effect. Check that, or tell the user.", Code.BAD_INPUT
)


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[Observation]
    waiting: int = 0


class SharedReads:
    """Nothing is kept once a request has ended. It is cancelled only when its last caller has left."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight] = {}

    async def read(self, key: Hashable, send: Callable[[], Coroutine[Any, Any, Observation]]) -> Observation:
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            flight = self._flights[key] = _Flight(asyncio.create_task(send()))
        flight.waiting += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]

    def outdate(self) -> None:
        """After a write: no later read joins a request that was sent before it."""
        self._flights.clear()


class Source(Protocol):
    """A source may also have these, each of an address, and `async def aclose()`.

    `host` gives the name that rate limits go by. `toolset` gives the `Toolset` of a tool that each search
    needs its own copy of, or None; the calls of such a tool do not come here.
    """

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool
    ) -> Observation:
        """`reads` is for `resending`. Raises TimeoutError when one try has had `timeout` seconds."""
        ...


class Copied(Protocol):
    """A source whose every tool is in a toolset."""

    def toolset(self, address: tuple[str, ...]) -> Toolset: ...


def host_of(source: Source | Copied, binding: Binding) -> str:
    return source.host(binding.address) if hasattr(source, "host") else binding.source


@dataclass(eq=False)
class Toolbox:
    """All the toolboxes of a process share one `rates` and one `reads`. A source that is absent is left to `tape`.

    `setting` tells the tape of whatever, beside the calls, decides the replies.
    """

    offered: Sequence[Binding]
    sources: Mapping[str, Source | Copied]
    timeout: float
    max_bytes: int = MAX_REPLY_BYTES
    secrets: Collection[str] = ()
    rates: RateLimits = field(default_factory=RateLimits)
    reads: SharedReads = field(default_factory=SharedReads)
    tape: Tape | None = None
    setting: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.tools = [binding.spec for binding in self.offered]
        self._named = {binding.spec.name: binding for binding in self.offered}
        self._states: dict[Toolset, State] = {}

    @property
    def bindings(self) -> list[Binding]:
        return list(self._named.values())

    def add(self, binding: Binding) -> None:
        """Offer one more tool, under a name that is not taken."""
        self.tools.append(binding.spec)
        self._named[binding.spec.name] = binding

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        if any(_is_in_doubt(change) and (change.name, change.arguments) == (name, arguments) for change in after):
            return _NOT_AGAIN
        binding = self._named[name]
        arguments = _as_known(binding, arguments)
        state = self._state(binding)
        effect = binding.spec.effect
        if effect == Effect.WRITE and state and state.stuck:
            effect = Effect.IRREVERSIBLE
        live = partial(self._live, binding, arguments, after) if binding.source in self.sources else None
        if self.tape:
            writes = [*self.setting, *((change.name, change.arguments) for change in after)]
            result = await self.tape.call(binding, arguments, writes=writes, live=live)
        else:
            assert live
            result = await live()
        # A write that timed out is undone: its copy of the tool is thrown away.
        undone = effect == Effect.WRITE and result.code == Code.TIMEOUT
        return replace(result, effect=Effect.READ if result.code.refused or undone else effect)

    async def instance(self, toolset: Toolset, after: Sequence[Change], source: str) -> Instance:
        """This search's copy of a source's toolset, in the state that `after` leaves."""
        return await self._state_of(toolset).reach(self._changes_to(toolset, after, source))

    async def aclose(self) -> None:
        for state in self._states.values():
            await state.aclose()

    async def _live(self, binding: Binding, arguments: dict[str, Any], after: Sequence[Change]) -> Observation:
        if binding.spec.effect == Effect.READ and not self._toolset(binding):
            key = binding.source, binding.address, json.dumps(arguments, sort_keys=True, default=repr)
            return await self.reads.read(key, partial(self._send, binding, arguments, after))
        try:
            return await self._send(binding, arguments, after)
        finally:
            if binding.spec.effect == Effect.IRREVERSIBLE or not self._toolset(binding):
                self.reads.outdate()

    async def _send(self, binding: Binding, arguments: dict[str, Any], after: Sequence[Change]) -> Observation:
        source = self.sources[binding.source]
        if self.rates.rules:
            await self.rates.wait(host_of(source, binding))
        try:
            if toolset := self._toolset(binding):
                changes = self._changes_to(toolset, after, binding.source)
                result = await self._state_of(toolset).call(binding.address[0], arguments, changes)
            else:
                result = await cast(Source, source).call(
                    binding.address, arguments, self.timeout, reads=binding.spec.effect == Effect.READ
                )
        except TimeoutError:
            return Observation.failure(f"Timeout error... no reply in {self.timeout:g} s", Code.TIMEOUT)
        return self._fit_to_show(result)

    def _fit_to_show(self, result: Observation) -> Observation:
        if 4 * len(result.text) > self.max_bytes and len(result.text.encode(errors="replace")) > self.max_bytes:
            return Observation.failure(f"The reply is over the limit of {self.max_bytes} bytes.", Code.BAD_REPLY)
        return replace(result, text=redact(result.text, self.secrets))

    def _toolset(self, binding: Binding) -> Toolset | None:
        find = getattr(self.sources.get(binding.source), "toolset", None)
        return find(binding.address) if find else None

    def _state(self, binding: Binding) -> State | None:
        toolset = self._toolset(binding)
        return self._state_of(toolset) if toolset else None

    def _state_of(self, toolset: Toolset) -> State:
        if toolset not in self._states:
            self._states[toolset] = State(
                toolset, self.timeout, lambda again, first: self._fit_to_show(again).text == first.text
            )
        return self._states[toolset]

    def _changes_to(self, toolset: Toolset, changes: Sequence[Change], source: str) -> list[Change]:
        """Those that went to this toolset, under the names that it knows."""
        return [
            Change(binding.address[0], _as_known(binding, change.arguments), change.result)
            for change in changes
            if (binding := self._named[change.name]).source == source and binding.address[0] in toolset.effects
        ]


def _is_in_doubt(change: Change) -> bool:
    return change.result.effect == Effect.IRREVERSIBLE and change.result.code.doubtful


def _as_known(binding: Binding, arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(arguments)
    for offered, known_as in binding.renamed:
        if offered in arguments and known_as not in arguments:
            arguments[known_as] = arguments.pop(offered)
    return arguments
