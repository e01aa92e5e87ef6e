"""Read conversations and function schemas in OpenAI's layout, as requests, query files and suites give them."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from jsonschema import Draft202012Validator, SchemaError
from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine.core.literals import dump, read_literal
from engine.core.model import Call, Message
from engine.core.task import MAX_TURNS, Conversation, SimulatedUser, UserTurn
from engine.core.tools import FINISH, ToolSpec

MAX_MESSAGES = 2048
MAX_QUERY_CHARACTERS = 1_000_000
#: BFCL's names for types, and JSON Schema's. `any` has none.
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Lenient(BaseModel):
    """Fields that are not listed are ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class CalledFunction(Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Lenient):
    id: str = ""
    function: CalledFunction


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str | None = Field(None, description="Text only")
    reasoning_content: str | None = Field(None, description="An earlier reply's, for a template that shows it")
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str | None:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content


def read_messages(given: Sequence[ChatMessage]) -> list[Message]:
    """Calls get new ids, of the one shape that every chat template takes. Raises ValueError.

    A result without a `tool_call_id` answers the first call without an id that has no result yet.
    """
    messages: list[Message] = []
    waiting: dict[str, list[Call]] = {}
    made = 0
    for index, message in enumerate(given):
        if message.role == "assistant":
            calls, own = [], dict[str, list[Call]]()
            for entry in message.tool_calls or ():
                made, values = made + 1, entry.function.arguments
                text = values if isinstance(values, str) else dump(values)
                calls.append(Call(entry.function.name, text, f"call{made:05}"))
                own.setdefault(entry.id, []).append(calls[-1])
            waiting |= own
            content = message.text or (None if calls else "")
            messages.append(Message("assistant", content, tuple(calls), reasoning=message.reasoning_content))
        elif message.role == "tool":
            if not (unanswered := waiting.get(message.tool_call_id or "")):
                raise ValueError(f"messages.{index}: its tool_call_id is that of no earlier call")
            messages.append(Message("tool", message.text or "", answers=unanswered.pop(0)))
        else:
            messages.append(Message("user" if message.role == "user" else "system", message.text or ""))
    return messages


class Dialogue(BaseModel):
    """A conversation as the user writes it. Without a `query`, the last of the `messages` becomes that."""

    query: str = Field("", max_length=MAX_QUERY_CHARACTERS)
    messages: Annotated[list[ChatMessage], Field(max_length=MAX_MESSAGES)] | None = None
    system: str | None = None
    turns: Annotated[list[UserTurn | str], Field(max_length=MAX_TURNS)] | None = None
    simulated_user: SimulatedUser | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        read_messages(self.messages or ())
        if self.messages and not self.query:
            if self.messages[-1].role != "user":
                raise ValueError("messages: the last one must be the user's")
            self.query = self.messages.pop().text or ""
        if not self.query.strip():
            raise ValueError("query: it is blank" if "query" in self.model_fields_set else "query: Field required")
        if any(not (turn if isinstance(turn, str) else turn.text).strip() for turn in self.turns or ()):
            raise ValueError("turns: one of them is blank")
        if self.simulated_user and not 1 <= self.simulated_user.max_turns <= MAX_TURNS:
            raise ValueError(f"simulated_user.max_turns: it must be from 1 to {MAX_TURNS}")
        return self

    def conversation(self) -> Conversation:
        messages = read_messages(self.messages or ())
        system = (self.system, *(message.content for message in messages if message.role == "system"))
        return Conversation(
            system="\n".join(filter(None, system)),
            history=tuple(message for message in messages if message.role != "system"),
            turns=tuple(UserTurn(turn) if isinstance(turn, str) else turn for turn in self.turns or ()),
            user=self.simulated_user,
        )


def read_schemas(records: Iterable[Any]) -> tuple[ToolSpec, ...]:
    """Function schemas, with or without OpenAI's wrapper, in JSON Schema's type names or BFCL's. Raises ValueError."""
    found: dict[str, ToolSpec] = {}
    for number, record in enumerate(records, 1):
        if isinstance(record, dict):
            record = record.get("function", record)
        name = record.get("name") if isinstance(record, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"function {number}: expected an object with a `name`")
        if name in found or name == FINISH:
            raise ValueError(f"function {number}: the name {name} is taken")
        try:
            schema = json_schema(read_literal(dump(record.get("parameters") or {"type": "object", "properties": {}})))
            if not isinstance(schema, dict) or schema.get("type") != "object":
                raise ValueError("`parameters` must be a JSON Schema of type object")
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"function {name}: not a valid schema at {error.json_path}: {error.message}") from None
        except ValueError as error:
            raise ValueError(f"function {name}: {error}") from None
        found[name] = ToolSpec(name, str(record.get("description") or ""), schema)
    return tuple(found.values())


def json_schema(schema: Any, anything: str | None = None) -> Any:
    """A schema with BFCL's type names replaced. `any` becomes the type `anything`, or no type at all."""
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        converted["type"] = anything if kind == "any" else _TYPES.get(kind, kind)
        if converted["type"] is None:
            del converted["type"]
    if isinstance(properties := schema.get("properties"), dict):
        converted["properties"] = {name: json_schema(each, anything) for name, each in properties.items()}
    return converted | {
        key: json_schema(schema[key], anything) for key in ("items", "additionalProperties") if key in schema
    }
