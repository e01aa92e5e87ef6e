"""The `Environment` of one task: it sends each call to the source of its tool."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from engine.core.errors import redact
from engine.core.task import Binding
from engine.core.tools import Code, Observation


class Source(Protocol):
    async def call(self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float) -> Observation:
        """Raises TimeoutError when the tool has had `timeout` seconds. Waiting to try again does not count."""
        ...


class Toolbox:
    def __init__(
        self,
        bindings: Sequence[Binding],
        sources: Mapping[str, Source],
        *,
        timeout: float,
        secrets: Sequence[str] = (),
    ) -> None:
        self.tools = [binding.spec for binding in bindings]
        self._bindings = {binding.spec.name: binding for binding in bindings}
        self._sources = sources
        self._timeout = timeout
        self._secrets = secrets

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        binding = self._bindings[name]
        arguments = dict(arguments)
        for offered, known_as in binding.renamed:
            if offered in arguments and known_as not in arguments:
                arguments[known_as] = arguments.pop(offered)
        try:
            result = await self._sources[binding.source].call(binding.address, arguments, self._timeout)
        except TimeoutError:
            return Observation.failure(f"Timeout error... no reply in {self._timeout:g} s", Code.TIMEOUT)
        return replace(result, text=redact(result.text, self._secrets))
