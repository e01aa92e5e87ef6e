"""The settings that say where tools come from, and how they are called."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from engine.models.remote.keys import Key
from engine.runs.options import (
    AS_PATH,
    ONE_OR_MANY,
    RECORDINGS,
    TOOLS,
    LocalPath,
    Options,
    PathText,
    Texts,
    free,
    option,
)
from engine.tools.overrides import parse_override
from engine.tools.rates import parse_rate
from engine.tools.toolbox import MAX_REPLY_BYTES


class ToolSettings(Options):
    tools: Annotated[list[Annotated[Any, AS_PATH]], ONE_OR_MANY] = free(
        TOOLS, "Python tools: file.py, file.py:name or module:name", []
    )
    openapi: Texts = free(TOOLS, "OpenAPI 3 services: a spec's file or URL, or a config file", [], repr=False)
    mcp: Texts = free(TOOLS, "MCP servers: a URL, a command line, or a JSON file of mcpServers", [], repr=False)
    tool_root_dir: LocalPath | None = free(TOOLS, "a ToolBench tool directory; optional with inline API docs")
    service_url: str | None = free(TOOLS, "the tool service")
    toolbench_key: Key | None = free(TOOLS, "the tool service's key")
    rapidapi_key: Key | None = free(TOOLS, "your RapidAPI key")
    use_rapidapi_key: bool = option(TOOLS, "call each tool's api.py with your RapidAPI key", False)
    api_customization: bool = option(TOOLS, "call each tool's api.py without a key", False)
    tool_timeout: float = free(TOOLS, "seconds for one tool call", 120, gt=0)
    max_reply_bytes: int = free(TOOLS, "a larger reply is an error that the model sees", MAX_REPLY_BYTES, ge=1)
    rate_limit: Texts = free(TOOLS, "calls to a host from the whole run: HOST=N/s, /min or /h; * is a wildcard", [])
    effects: Texts = option(TOOLS, "overrule what a tool declares: NAME=read, =write or =irreversible", [])
    max_observation_length: int = option(
        TOOLS, "characters of a result that the model sees; 8 times the default in its own protocol", 1024, ge=1
    )
    observ_compress_method: Literal["truncate", "filter", "random"] = option(
        TOOLS, "filter first removes the keys that a response's schema lacks", "truncate"
    )
    response_schema_dir: LocalPath | None = free(TOOLS, "ToolBench's response_examples, to filter api.py results")

    record: PathText | None = free(RECORDINGS, "keep every tool reply in this folder")
    replay: PathText | None = free(RECORDINGS, "take tool replies from this recording, and make no live call")
    simulate: bool = option(RECORDINGS, "a model writes the replies of remote tools that --replay lacks", False)
    simulator: PathText | None = free(RECORDINGS, "a YAML file of that model's settings (default: the run's model)")

    @field_validator("rate_limit")
    @classmethod
    def _rates(cls, rules: list[str]) -> list[str]:
        for rule in rules:
            parse_rate(rule)
        return rules

    @field_validator("effects")
    @classmethod
    def _effects(cls, rules: list[str]) -> list[str]:
        for rule in rules:
            parse_override(rule)
        return rules
