"""The settings of tools: where they come from, and the user's rules for their effects and their rates."""

import re
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, field_validator

from engine.core import options
from engine.core.concurrency import LocalPacer, Pacer
from engine.core.errors import InputError
from engine.core.options import AS_PATH, ONE_OR_MANY, RECORDINGS, TOOLS, Key, LocalPath, Options, PathText, Texts, free
from engine.core.tools import Binding, Effect, ToolSpec

_RULE = re.compile(r"(?P<pattern>[^=\s]+)\s*=\s*(?P<calls>[0-9]{1,9}(\.[0-9]{1,9})?)\s*/\s*(?P<unit>s|min|h)")
_SECONDS = {"s": 1, "min": 60, "h": 3600}
MAX_REPLY_BYTES = 32 << 20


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


def parse_rate(rule: str) -> tuple[str, float]:
    """The pattern, and the seconds between two calls. Raises ValueError."""
    match = _RULE.fullmatch(rule.strip())
    if not match or not float(match["calls"]):
        raise ValueError(f"{rule[:80]!r} is not HOST=N/s, HOST=N/min or HOST=N/h, with N above 0")
    return match["pattern"].lower(), _SECONDS[match["unit"]] / float(match["calls"])


class RateLimits:
    """The first pattern that matches applies, and to each host apart. One without a port covers all ports together."""

    def __init__(self, rules: Iterable[str] = (), pacer: Pacer | None = None) -> None:
        self.rules = [parse_rate(rule) for rule in rules]
        self._pacer = pacer or LocalPacer()

    def find(self, host: str) -> tuple[str, float] | None:
        """The name under which the host is paced, and its interval."""
        names = (re.sub(r":[0-9]+$", "", host.lower()), host.lower())
        found = ((name, interval) for pattern, interval in self.rules for name in names if fnmatchcase(name, pattern))
        return next(found, None)

    async def wait(self, host: str) -> None:
        if limit := self.find(host):
            await self._pacer.wait(*limit)


class SourceSettings(Options):
    """These name the tools that have names of their own, as ToolBench's APIs have not."""

    tools: Annotated[list[Annotated[Any, AS_PATH]], ONE_OR_MANY] = free(
        TOOLS, "Python or LangChain tools: file.py, file.py:name or module:name", []
    )
    openapi: Texts = free(TOOLS, "OpenAPI or Swagger services: a spec's file or URL, or a config file", [], repr=False)
    mcp: Texts = free(TOOLS, "MCP servers: a URL, a command line, or a JSON file of mcpServers", [], repr=False)
    sources: Texts = free(TOOLS, "tool sources of your own: file.py:name, or an entry point's name", [])


class ToolSettings(SourceSettings):
    tool_root_dir: LocalPath | None = free(TOOLS, "a ToolBench tool directory; optional with inline API docs")
    service_url: str | None = free(TOOLS, "the tool service", env=["SERVICE_URL"])
    toolbench_key: Key | None = free(TOOLS, "the tool service's key", env=["TOOLBENCH_KEY"])
    rapidapi_key: Key | None = free(TOOLS, "your RapidAPI key", env=["RAPIDAPI_KEY"])
    use_rapidapi_key: bool = options.option(TOOLS, "call each tool's api.py with your RapidAPI key", False)
    api_customization: bool = options.option(TOOLS, "call each tool's api.py without a key", False)
    tool_timeout: float = free(TOOLS, "seconds for one tool call", 120, gt=0)
    max_reply_bytes: int = free(TOOLS, "a larger reply is an error that the model sees", MAX_REPLY_BYTES, ge=1)
    rate_limit: Texts = free(TOOLS, "calls to a host from the whole run: HOST=N/s, /min or /h; * is a wildcard", [])
    effects: Texts = options.option(TOOLS, "overrule what a tool declares: NAME=read, =write or =irreversible", [])
    max_observation_length: int = options.option(
        TOOLS, "characters of a result that the model sees; 8 times the default in its own protocol", 1024, ge=1
    )
    observ_compress_method: Literal["truncate", "filter", "random"] = options.option(
        TOOLS, "filter first removes the keys that a response's schema lacks", "truncate"
    )
    response_schema_dir: LocalPath | None = free(TOOLS, "ToolBench's response_examples, to filter api.py results")

    record: PathText | None = free(RECORDINGS, "keep every tool reply in this folder")
    replay: PathText | None = free(RECORDINGS, "take tool replies from this recording, and make no live call")
    simulate: bool = options.option(RECORDINGS, "a model writes the replies of remote tools that --replay lacks", False)
    simulator: PathText | None = free(RECORDINGS, "a YAML file of that model's settings (default: the run's model)")

    @field_validator("rate_limit", "effects")
    @classmethod
    def _readable(cls, rules: list[str], info: ValidationInfo) -> list[str]:
        for rule in rules:
            (parse_rate if info.field_name == "rate_limit" else parse_override)(rule)
        return rules
