"""The `Environment` of one search: it sends each call to its source, within the limits, and says what it changed."""

import json
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

from engine.core.secrets import redact
from engine.core.task import Binding
from engine.core.tools import Change, Code, Effect, Observation
from engine.tools.rates import RateLimits
from engine.tools.sharing import SharedReads
from engine.tools.state import State
from engine.tools.toolset import Instance, Toolset

MAX_REPLY_BYTES = 32 << 20
_NOT_AGAIN = Observation.failure(
    "Not run: this very call was made before and may have taken effect. Check that, or tell the user.", Code.BAD_INPUT
)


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


class Tape(Protocol):
    """Stands between a search and its sources, to record their replies or to stand in for them."""

    async def call(
        self,
        binding: Binding,
        arguments: dict[str, Any],
        *,
        writes: Sequence[Any],
        live: Callable[[], Awaitable[Observation]] | None,
    ) -> Observation: ...


class Copied(Protocol):
    """A source whose every tool is in a toolset."""

    def toolset(self, address: tuple[str, ...]) -> Toolset: ...


def host_of(source: Source | Copied, binding: Binding) -> str:
    return source.host(binding.address) if hasattr(source, "host") else binding.source


class Toolbox:
    """All the toolboxes of a process share one `rates` and one `reads`. A source that is absent is left to `tape`.

    `setting` tells the tape of whatever, beside the calls, decides the replies.
    """

    def __init__(
        self,
        bindings: Sequence[Binding],
        sources: Mapping[str, Source | Copied],
        *,
        timeout: float,
        max_bytes: int = MAX_REPLY_BYTES,
        secrets: Collection[str] = (),
        rates: RateLimits | None = None,
        reads: SharedReads | None = None,
        tape: Tape | None = None,
        setting: Sequence[str] = (),
    ) -> None:
        self.tools = [binding.spec for binding in bindings]
        self._bindings = {binding.spec.name: binding for binding in bindings}
        self._sources = sources
        self._timeout = timeout
        self._max_bytes = max_bytes
        self._secrets = secrets
        self._rates = rates or RateLimits()
        self._reads = reads or SharedReads()
        self._tape = tape
        self._setting = setting
        self._states: dict[Toolset, State] = {}

    @property
    def bindings(self) -> list[Binding]:
        return list(self._bindings.values())

    def add(self, binding: Binding) -> None:
        """Offer one more tool, under a name that is not taken."""
        self.tools.append(binding.spec)
        self._bindings[binding.spec.name] = binding

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        if any(_is_in_doubt(change) and (change.name, change.arguments) == (name, arguments) for change in after):
            return _NOT_AGAIN
        binding = self._bindings[name]
        arguments = _as_known(binding, arguments)
        state = self._state(binding)
        effect = binding.spec.effect
        if effect == Effect.WRITE and state and state.stuck:
            effect = Effect.IRREVERSIBLE
        live = partial(self._live, binding, arguments, after) if binding.source in self._sources else None
        if self._tape:
            writes = [*self._setting, *((change.name, change.arguments) for change in after)]
            result = await self._tape.call(binding, arguments, writes=writes, live=live)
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
            return await self._reads.read(key, partial(self._send, binding, arguments, after))
        try:
            return await self._send(binding, arguments, after)
        finally:
            if binding.spec.effect == Effect.IRREVERSIBLE or not self._toolset(binding):
                self._reads.outdate()

    async def _send(self, binding: Binding, arguments: dict[str, Any], after: Sequence[Change]) -> Observation:
        source = self._sources[binding.source]
        if self._rates.rules:
            await self._rates.wait(host_of(source, binding))
        try:
            if toolset := self._toolset(binding):
                changes = self._changes_to(toolset, after, binding.source)
                result = await self._state_of(toolset).call(binding.address[0], arguments, changes)
            else:
                result = await cast(Source, source).call(
                    binding.address, arguments, self._timeout, reads=binding.spec.effect == Effect.READ
                )
        except TimeoutError:
            return Observation.failure(f"Timeout error... no reply in {self._timeout:g} s", Code.TIMEOUT)
        return self._fit_to_show(result)

    def _fit_to_show(self, result: Observation) -> Observation:
        if 4 * len(result.text) > self._max_bytes and len(result.text.encode(errors="replace")) > self._max_bytes:
            return Observation.failure(f"The reply is over the limit of {self._max_bytes} bytes.", Code.BAD_REPLY)
        return replace(result, text=redact(result.text, self._secrets))

    def _toolset(self, binding: Binding) -> Toolset | None:
        find = getattr(self._sources.get(binding.source), "toolset", None)
        return find(binding.address) if find else None

    def _state(self, binding: Binding) -> State | None:
        toolset = self._toolset(binding)
        return self._state_of(toolset) if toolset else None

    def _state_of(self, toolset: Toolset) -> State:
        if toolset not in self._states:
            self._states[toolset] = State(
                toolset, self._timeout, lambda again, first: self._fit_to_show(again).text == first.text
            )
        return self._states[toolset]

    def _changes_to(self, toolset: Toolset, changes: Sequence[Change], source: str) -> list[Change]:
        """Those that went to this toolset, under the names that it knows."""
        return [
            Change(binding.address[0], _as_known(binding, change.arguments), change.result)
            for change in changes
            if (binding := self._bindings[change.name]).source == source and binding.address[0] in toolset.effects
        ]


def _is_in_doubt(change: Change) -> bool:
    return change.result.effect == Effect.IRREVERSIBLE and change.result.code.doubtful


def _as_known(binding: Binding, arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(arguments)
    for offered, known_as in binding.renamed:
        if offered in arguments and known_as not in arguments:
            arguments[known_as] = arguments.pop(offered)
    return arguments
