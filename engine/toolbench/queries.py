"""Query files, and the API documents that they and tool files hold."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
)

from engine.core.errors import InputError, validated
from engine.core.files import read_records

MAX_ID_BYTES = 128
MAX_QUERY_CHARACTERS = 1_000_000
MAX_APIS = 2048
MAX_PARAMETERS = 1024

_NOT_IN_ID = re.compile(r'^\.|[/\\<>:"|?*]')

Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Parameter(Record):
    name: str
    type: Text = ""
    description: Text = ""
    default: JsonValue = ""


Parameters = Annotated[list[Parameter], Field(max_length=MAX_PARAMETERS)]


class ApiEntry(Record):
    """An entry of `api_list`: a reference to an API, with or without its documentation."""

    category_name: str
    tool_name: str
    api_name: str
    api_description: str | None = None
    tool_description: str | None = None
    method: str | None = None
    required_parameters: Parameters | None = None
    optional_parameters: Parameters | None = None

    @property
    def documented(self) -> bool:
        return self.required_parameters is not None or self.optional_parameters is not None


class Query(Record):
    """`tools` (names of Python, OpenAPI or MCP tools), `expected` and `exact` are Toolgrove's additions."""

    query_id: str
    query: str = Field(max_length=MAX_QUERY_CHARACTERS)
    api_list: Annotated[list[ApiEntry], Field(max_length=MAX_APIS)] | None = None
    tools: Annotated[list[str], Field(max_length=MAX_APIS)] | None = None
    expected: str | None = None
    exact: bool = False

    @field_validator("query_id", mode="before")
    @classmethod
    def _whole_number(cls, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    @field_validator("query_id")
    @classmethod
    def _names_a_file(cls, value: str) -> str:
        value = value.strip()
        if not value or not value.isprintable() or _NOT_IN_ID.search(value):
            raise ValueError(f"{value[:80]!r} cannot be part of a file name")
        if len(value.encode()) > MAX_ID_BYTES:
            raise ValueError(f"it is longer than {MAX_ID_BYTES} bytes")
        return value

    @field_validator("query")
    @classmethod
    def _not_blank(cls, value: str) -> str:
        if not value.strip():
            raise ValueError("it is blank")
        return value


def read_queries(path: str) -> Iterator[Query]:
    return parse_queries(read_records(path), path)


def parse_queries(records: Iterator[Any], source: str) -> Iterator[Query]:
    """A query without an id takes its index. Ids that differ only in case would share a file on some systems."""
    seen: dict[str, int] = {}
    for index, record in enumerate(records):
        place = f"{source}: entry {index + 1}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected an object with a `query`, not {type(record).__name__}")
        query = validated(Query, record | ({"query_id": index} if record.get("query_id") is None else {}), place)
        if (first := seen.setdefault(query.query_id.casefold(), index)) != index:
            raise InputError(f"{place}: query_id {query.query_id} is also that of entry {first + 1}")
        yield query
    if not seen:
        raise InputError(f"{source}: there are no queries")
