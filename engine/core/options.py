"""Settings are pydantic fields. A command's flags, its YAML keys and its function's keywords all come from them."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from engine.core.errors import InputError, keys_in_url, validated
from engine.core.files import read_yaml

#: The groups of the help, in their order. Any other group comes after these.
GROUPS = ("", "files", "tasks", "search", "model", "local model", "remote model", "tools", "retrieval", "recordings")
OWN, FILES, TASKS, SEARCH, MODEL, LOCAL, REMOTE, TOOLS, RETRIEVAL, RECORDINGS = GROUPS
RUNNING = "running"
#: `OPENAI_API_KEY` belongs to this server, unless `OPENAI_BASE_URL` names another. Nothing is sent there unasked.
OPENAI = "https://api.openai.com"
_MODELS = {"model_path", "chatgpt_model"}
_KEYS_OF = {"base_url": ("openai_key", "api_pool_file"), "service_url": ("toolbench_key",)}
#: The fields keep the names of ToolBench and Hugging Face, which manifests store. Help and docs show these instead.
PLAIN = {
    **dict.fromkeys(("model_path", "model_name_or_path"), "model"),
    **dict.fromkeys(("output_answer_file", "output_dir", "output_file", "output_path"), "output"),
    **dict.fromkeys(("num_train_epochs", "num_epochs"), "epochs"),
    **dict.fromkeys(("per_device_train_batch_size", "train_batch_size"), "batch_size"),
    "input_query_file": "queries",
    "tool_data_dir": "runs",
    "data_path": "data",
    "eval_data_path": "eval_data",
    "overwrite_output_dir": "overwrite",
    "chatgpt_model": "remote_model",
    "openai_key": "api_key",
    "single_chain_max_step": "max_depth",
    "max_query_count": "max_model_calls",
    "retrieval_model_path": "encoder",
    "retrieved_api_nums": "top_k",
    "num_thread": "concurrency",
    "disable_tqdm": "quiet",
}


def _no_uri(path: str) -> str:
    if "://" in path:
        raise ValueError("it must be a path, not a URI")
    return path


def _fits_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key can hold only printable ASCII characters")
    return SecretStr(text)


AS_PATH = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
PathText = Annotated[str, AS_PATH]
LocalPath = Annotated[PathText, AfterValidator(_no_uri)]
Texts = Annotated[list[PathText], ONE_OR_MANY]
Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]
Device = Literal["auto", "cpu", "cuda"]
Place = str | os.PathLike[str]
Part = TypeVar("Part", bound="Options")


def option(group: str, help: str, default: Any = None, **more: Any) -> Any:
    """A setting that can change the results, so that a manifest holds it and a rerun must match it.

    `more` has pydantic's limits, and may name the variables in `env` that set it and the `aliases` that it goes by.
    """
    notes = {"group": group, "pinned": more.pop("pinned", True)} | {
        key: more.pop(key, ()) for key in ("env", "aliases")
    }
    return Field(default, description=help, json_schema_extra=notes, **more)


def free(group: str, help: str, default: Any = None, **more: Any) -> Any:
    """A setting that a rerun may change: a key, a matter of speed, or the place of something known by its content."""
    return option(group, help, default, pinned=False, **more)


def described(help: str, default: Any = None, **more: Any) -> Any:
    """A free setting that is its command's own, and so comes first in the help."""
    return free(OWN, help, default, **more)


class Options(BaseModel):
    """The base of all settings. A job's settings inherit from the parts that it needs."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, allow_inf_nan=False
    )
    #: Inherited settings that have no part in this job, each with what to use instead.
    UNUSED: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def load(cls, given: Mapping[str, Any], config: Place | None = None) -> Self:
        """What is given wins over the YAML file, and that over the environment. Raises `InputError`."""
        variables = {name: filter(None, map(os.environ.get, cls.note(name, "env"))) for name in cls.model_fields}
        found = {name: value for name, values in variables.items() if (value := next(values, None))}
        return cls._checked(cls.completed(overlaid(found, cls.stated(given, config), {"base_url": OPENAI})))

    @classmethod
    def stated(cls, given: Mapping[str, Any], config: Place | None = None) -> dict[str, Any]:
        """The values of the file with those that are given laid over them. None and empty text mean not set."""
        filed = cls._named(read_yaml(os.fspath(config)), f"{config}: ") if config else {}
        if filed:
            cls._checked(filed, config)
        return overlaid(filed, cls._named(given, ""))

    @classmethod
    def _checked(cls, values: Mapping[str, Any], place: object = "") -> Self:
        """A message gives both names of a setting, since the user knows only one."""
        try:
            return validated(cls, values, place)
        except InputError as error:
            named = re.compile(rf"(?:^|(?<=[:;] ))({'|'.join(PLAIN)})(?=: )")
            raise InputError(named.sub(lambda found: f"{PLAIN[found[1]]} or {found[1]}", str(error))) from None

    @classmethod
    @cache
    def _fields_by_name(cls) -> dict[str, str]:
        """A field's own name wins over another's plain one, unless the field is unused."""
        used = [name for name in cls.model_fields if name not in cls.UNUSED]
        plain = {PLAIN[name]: name for name in used if name in PLAIN}
        own = {alias: name for name in used for alias in (name, *cls.note(name, "aliases"))}
        return {name: name for name in cls.UNUSED} | plain | own

    @classmethod
    def field_of(cls, key: str) -> str:
        """The field that goes by this name, with dashes or underscores. An unknown name is given back."""
        return cls._fields_by_name().get(name := key.replace("-", "_"), name)

    @classmethod
    def names_of(cls, field: str) -> list[str]:
        """The plain name comes first."""
        names = dict.fromkeys([PLAIN.get(field, field), field, *cls.note(field, "aliases")])
        return [name for name in names if cls.field_of(name) == field]

    @classmethod
    def _named(cls, values: Mapping[str, Any], place: str) -> dict[str, Any]:
        named = {}
        for key, value in values.items():
            if (name := cls.field_of(key)) not in cls.model_fields:
                close = difflib.get_close_matches(key, cls._fields_by_name(), 1)
                raise InputError(f"{place}{key} is not a setting" + "".join(f"; did you mean {c}?" for c in close))
            if value in (None, ""):
                continue
            if name in cls.UNUSED:
                raise InputError(f"{place}--{name} is not a setting of this job; use {cls.UNUSED[name]}")
            if place and name in named:
                raise InputError(f"{place}{key} is set twice, under two names")
            named[name] = value
        return named

    @classmethod
    def completed(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A part may fill in settings that follow from the others."""
        return values

    @classmethod
    def note(cls, name: str, key: str) -> Any:
        """What `option` noted on a field: its `group`, `pinned`, `env` or `aliases`."""
        extra = cls.model_fields[name].json_schema_extra
        return extra[key] if isinstance(extra, dict) else ()

    @classmethod
    def names_in(cls, *groups: str) -> list[str]:
        return [name for name in cls.model_fields if cls.note(name, "group") in groups]

    def given(self, kind: type["Options"] | None = None) -> dict[str, Any]:
        """The settings that were set, or those of them that `kind` has too."""
        return {name: getattr(self, name) for name in self.model_fields_set if not kind or name in kind.model_fields}

    def part(self, kind: type[Part], **changes: Any) -> Part:
        """The settings of `kind` alone, with some changed."""
        return cast(Part, kind.model_construct(**self.given(kind) | changes))

    def pinned(self) -> dict[str, Any]:
        """The settings that a rerun must keep."""
        return self.model_dump(mode="json", include={n for n in type(self).model_fields if self.note(n, "pinned")})

    def secrets(self) -> list[str]:
        """Every key among the settings, and every key in one that is a URL."""
        values = vars(self).values()
        keys = [value.get_secret_value() for value in values if isinstance(value, SecretStr)]
        urls = [value for value in values if isinstance(value, str) and re.match(r"\w+://", value)]
        return [*keys, *(key for url in urls for key in keys_in_url(url))]


class RaySettings(Options):
    local: bool = free(RUNNING, "run in this process, without Ray", False)
    ray_address: str | None = free(
        RUNNING, "a cluster to join; `local` always starts an embedded Ray", env=["RAY_ADDRESS"]
    )


def overlaid(
    lower: Mapping[str, Any], upper: Mapping[str, Any], owners: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Settings laid over others. Where `upper` names another server, the keys of `lower` stay behind.

    `owners` has the servers that those keys are for where `lower` names none. A remote model takes the place of a
    local one, and the other way round.
    """
    values = dict(lower)
    for url, keys in _KEYS_OF.items():
        owner = lower.get(url) or (owners or {}).get(url)
        if owner and upper.get(url) and server_of(upper[url]) != server_of(owner):
            values = {name: value for name, value in values.items() if name not in keys}
    if "backbone_model" not in (*lower, *upper) and _MODELS & upper.keys():
        values = {name: value for name, value in values.items() if name not in _MODELS}
    return values | dict(upper)


def server_of(url: object) -> object:
    """Scheme, host and port."""
    with suppress(ValueError):
        parts = urlsplit(str(url))
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return url


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for a block. Afterwards the whole environment is as it was."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
