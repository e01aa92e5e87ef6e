"""What a setting is made of: its group in the help, and whether a rerun may change it."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

#: In the order of the help.
GROUPS = (
    "files",
    "tasks",
    "search",
    "model",
    "local model",
    "remote model",
    "tools",
    "retrieval",
    "recordings",
    "running",
)
FILES, TASKS, SEARCH, MODEL, LOCAL, REMOTE, TOOLS, RETRIEVAL, RECORDINGS, RUNNING = GROUPS

AS_PATH = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
PathText = Annotated[str, AS_PATH]
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )


def option(group: str, help: str, default: Any = None, *, pinned: bool = True, **limits: Any) -> Any:
    """A `pinned` setting can change the answers, so the manifest holds it and a rerun must match it."""
    return Field(default, description=help, json_schema_extra={"group": group, "pinned": pinned}, **limits)


def free(group: str, help: str, default: Any = None, **limits: Any) -> Any:
    """A key, a matter of speed, or the place of something that the manifest knows by its content."""
    return option(group, help, default, pinned=False, **limits)
