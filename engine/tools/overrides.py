"""Effects that the user declares for tools, as `PATTERN=read`, `=write` or `=irreversible`."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from engine.core.errors import InputError
from engine.core.task import Binding
from engine.core.tools import Effect, ToolSpec


def parse_override(rule: str) -> tuple[str, Effect]:
    """Raises ValueError."""
    pattern, _, effect = (part.strip() for part in rule.rpartition("="))
    if not pattern or effect not in tuple(Effect):
        raise ValueError(f"{rule[:80]!r} is not NAME=read, NAME=write or NAME=irreversible")
    return pattern, Effect(effect)


class Overrides:
    """The first pattern that matches a tool's name decides."""

    def __init__(self, rules: Iterable[str] = ()) -> None:
        self._rules = [parse_override(rule) for rule in rules]

    def effect(self, spec: ToolSpec) -> Effect:
        return next((effect for pattern, effect in self._rules if fnmatchcase(spec.name, pattern)), spec.effect)

    def remote(self, binding: Binding) -> Binding:
        """The binding of a tool whose state is not in this process."""
        effect = self.effect(binding.spec)
        if effect == binding.spec.effect:
            return binding
        if effect == Effect.WRITE:
            raise InputError(f"--effects: {binding.spec.name} is no Python tool, so its writes cannot be undone")
        return replace(binding, spec=replace(binding.spec, effect=effect))

    def check(self, names: Iterable[str]) -> None:
        """A pattern that matches nothing is most likely a slip, and would leave a tool with the wrong effect."""
        names = set(names)
        for pattern, _ in self._rules:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise InputError(f"--effects: no tool is named {pattern}; `toolgrove tools list` shows the names")
