"""A request to `/v1/responses`, as the chat that asks for the same. Whatever needs stored state is refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from engine.core.chat import MAX_MESSAGES, Lenient
from engine.core.errors import InputError, validated
from engine.core.literals import Json
from engine.models.plan import MAX_CHAT_TOOLS
from engine.web.agent import Choices
from engine.web.chat import Chat, Effort
from engine.web.parameters import Alternatives, Asked, Closed, Function, Labelled, Name, Shape, Tokens

_LOGPROBS = "message.output_text.logprobs"
#: A chat's parameters that have another name here.
_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}


class Part(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _text(content: str | Sequence[Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class Said(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] | str


class Reasoned(Lenient):
    type: Literal["reasoning"]
    summary: tuple[Part, ...] = ()
    content: tuple[Part, ...] | None = None


class Called(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class Result(Lenient):
    type: Literal["function_call_output"]
    call_id: str
    output: list[Part] | str


def _items(given: Any) -> Any:
    """A text is the user's message, and a message need not say that it is one."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


Item = Annotated[Said | Reasoned | Called | Result, Field(discriminator="type")]


class Tool(Function):
    defer_loading: Literal[False] = False


class Named(Closed):
    type: Literal["function"]
    name: Name

    def nested(self) -> Json:
        return {"type": self.type, "function": {"name": self.name}}


class Unshaped(Closed):
    type: Literal["text", "json_object"]


class Shaped(Shape):
    type: Literal["json_schema"]


class TextOptions(Closed):
    format: Unshaped | Shaped = Field(Unshaped(type="text"), discriminator="type")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Closed):
    effort: Effort | None = None
    summary: Literal["auto"] | None = Field(None, description="Reasoning comes in full, and has no summary")


class Inputs(Asked, Labelled):
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(_items, json_schema_input_type=list[Item] | str),
    ]
    instructions: str | None = None
    tools: list[Tool] = Field([], max_length=MAX_CHAT_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Tokens | None = Field(None, description="Lowered to the service's --max_new_tokens")
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: tuple[Literal["message.output_text.logprobs", "reasoning.encrypted_content"], ...] = ()
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    background: Literal[False] = False
    search: Choices | None = Field(None, description="For the agent: its method, top_k and depth")

    @property
    def logprobs(self) -> bool:
        return _LOGPROBS in self.include or bool(self.top_logprobs)

    def chat(self) -> Chat:
        shape, choice = self.text.format, self.tool_choice
        same = (*Asked.model_fields, "parallel_tool_calls", "logprobs", "top_logprobs", "search")
        fields = {name: getattr(self, name) for name in same} | {
            "messages": self._messages(),
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.nested(),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": {"type": shape.type, "json_schema": shape if isinstance(shape, Shaped) else None},
            "reasoning_effort": self.reasoning.effort,
        }
        return validated(Chat, fields)

    def _messages(self) -> list[Json]:
        """The reasoning, the text and the calls of one reply are several items, and one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif isinstance(item, Said) and item.role != "assistant":
                messages.append({"role": item.role, "content": _text(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _add(messages[-1], item)
        return messages


def _add(reply: Json, item: Said | Reasoned | Called) -> None:
    if isinstance(item, Said):
        reply["content"].append({"type": "text", "text": _text(item.content)})
    elif isinstance(item, Reasoned):
        reply["reasoning_content"] = _text(item.content or item.summary) or None
    else:
        reply["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})


@contextmanager
def renamed() -> Iterator[None]:
    """Have a refusal of the chat call its parameter what this API calls it."""
    try:
        yield
    except InputError as error:
        place, _, cause = str(error).partition(":")
        raise InputError(f"{_NAMES.get(place.partition('.')[0], place)}:{cause}") if cause else error from None
