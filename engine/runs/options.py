"""What a setting is made of: its group in the help, and whether a rerun may change it."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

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


def _no_uri(path: str) -> str:
    if "://" in path:
        raise ValueError("it must be a path, not a URI")
    return path


LocalPath = Annotated[PathText, AfterValidator(_no_uri)]
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Texts = Annotated[list[PathText], ONE_OR_MANY]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    @classmethod
    def note(cls, name: str, key: str) -> Any:
        """A field's `group`, or whether it is `pinned`."""
        extra = cls.model_fields[name].json_schema_extra
        return extra[key] if isinstance(extra, dict) else None

    def pinned(self) -> dict[str, Any]:
        """What a rerun must keep."""
        names = {name for name in type(self).model_fields if self.note(name, "pinned")}
        return self.model_dump(mode="json", include=names)


def described(help: str, default: Any = None, **limits: Any) -> Any:
    """A setting that belongs to no group."""
    return Field(default, description=help, **limits)


def option(group: str, help: str, default: Any = None, *, pinned: bool = True, **limits: Any) -> Any:
    """A `pinned` setting can change the answers, so the manifest holds it and a rerun must match it."""
    return Field(default, description=help, json_schema_extra={"group": group, "pinned": pinned}, **limits)


def free(group: str, help: str, default: Any = None, **limits: Any) -> Any:
    """A key, a matter of speed, or the place of something that the manifest knows by its content."""
    return option(group, help, default, pinned=False, **limits)
