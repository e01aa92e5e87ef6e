"""A request to `/v1/chat/completions`. Fields that are not listed, such as `top_p`, are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.runs.plan import MAX_CHAT_TOOLS
from engine.web.questions import Choices, Seed

MAX_MESSAGES = 2048

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Tokens = Annotated[int, Field(ge=1, le=1 << 20)]


class _Open(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class TextPart(_Open):
    type: Literal["text"]
    text: str


class CalledFunction(_Open):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Open):
    id: str
    function: CalledFunction


class ChatMessage(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str | None = Field(None, description="Text only")
    reasoning_content: str | None = Field(None, description="An earlier reply's, for a template that shows it")
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str | None:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content


class Function(_Open):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatTool(_Open):
    type: Literal["function"]
    function: Function


class StreamOptions(_Open):
    include_usage: bool | None = None


class TextFormat(_Open):
    type: Literal["text"]


class Switches(_Open):
    enable_thinking: bool | None = None


class Chat(_Open):
    model: str
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ChatTool] | None = Field(
        None, max_length=MAX_CHAT_TOOLS, description="Not for the agent, which has its own"
    )
    tool_choice: Literal["auto", "none", "required"] | ChatTool | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: Seed | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = Field(None, description="Lowered to the service's --max_new_tokens")
    stop: Annotated[list[str], Field(max_length=4)] | str | None = None
    reasoning_effort: str | None = Field(None, description="`none` switches reasoning off, and any other value on")
    chat_template_kwargs: Switches | None = None
    search: Choices | None = Field(None, description="For the agent: its method, top_k and depth")

    # Ignoring these would give another kind of reply than the client expects.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: TextFormat | None = None
    functions: None = Field(None, description="Use `tools`")

    @property
    def reasoning(self) -> bool | None:
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None
