"""Turn a request to `/v1/chat/completions` into one request to the model, or into a question for the agent.

Fields that are not listed, such as `top_p`, are ignored.
"""

import random
from dataclasses import replace
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError
from pydantic import Field

from engine.core.calls import final_answer, partial_answer
from engine.core.chat import MAX_MESSAGES, ChatMessage, Lenient, read_messages
from engine.core.errors import InputError, Outage, validated
from engine.core.literals import Json
from engine.core.model import Completion, Message, Request, user_places
from engine.core.tools import FINISH, ToolSpec, derive_seed
from engine.formats.pack import Pack, fill
from engine.inference.plan import Plan
from engine.models.plan import CHAT, MAX_CHAT_TOOLS
from engine.web.agent import Choices, Question, Seed

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Tokens = Annotated[int, Field(ge=1, le=1 << 20)]
NO_ANSWER = "I could not find an answer."


class Function(Lenient):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatTool(Lenient):
    type: Literal["function"]
    function: Function


class StreamOptions(Lenient):
    include_usage: bool | None = None


class TextFormat(Lenient):
    type: Literal["text"]


class Switches(Lenient):
    enable_thinking: bool | None = None


class Chat(Lenient):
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


class Exchange:
    """One completion by the bare model.

    The model gets the client's messages and tools, and nothing else. Only one that was taught to end with `Finish`
    gets that tool and its pack's wording too, unless the client brings a `Finish`. That call comes back as text.
    """

    def __init__(self, chat: Chat, plan: Plan) -> None:
        self._chat = chat
        self._must_call = chat.tool_choice == "required" or isinstance(chat.tool_choice, ChatTool)
        offered = _offered(chat)
        self._ends_by_call = all(tool.function.name != FINISH for tool in chat.tools or ())
        self._worded = bool(offered) and self._ends_by_call and plan.model.backbone != CHAT and not plan.pack.own
        messages = _read(chat)
        opening = next((index for index, message in enumerate(messages) if message.role == "user"), None)
        if opening is None or any(message.role != "system" for message in messages[:opening]):
            raise InputError("messages: the first message after the system text must be the user's")
        rules = plan.rules()
        asked = chat.max_completion_tokens or chat.max_tokens
        # A client's limit covers the reasoning too.
        spare = rules.reasoning_tokens if asked is None else min(asked - rules.max_tokens, rules.reasoning_tokens or 0)
        shown = _worded(messages, opening, plan.pack) if self._worded else tuple(messages)
        self.request = Request(
            messages=shown,
            turn_starts=user_places(shown),
            tools=(*offered, plan.pack.finish_tool()) if self._worded and not self._must_call else offered,
            examples=plan.pack.exchanges() if self._worded else (),
            temperature=rules.temperature if chat.temperature is None else chat.temperature,
            max_tokens=min(asked or rules.max_tokens, rules.max_tokens),
            seed=random.getrandbits(31) if chat.seed is None else derive_seed(chat.seed),
            session=f"chat-{derive_seed(messages[: opening + 1])}",
            calls="required" if self._must_call else "optional",
            reasoning=rules.reasoning if chat.reasoning is None else chat.reasoning,
            reasoning_tokens=spare if asked is None or asked > rules.max_tokens else None,
        )

    def reply(self, completion: Completion) -> tuple[Message, str]:
        """The message for the client, and its `finish_reason`."""
        content, calls = completion.message.content, completion.message.calls if self.request.tools else ()
        message = Message("assistant", reasoning=completion.message.reasoning)
        finish = next((call for call in calls if call.name == FINISH), None) if self._ends_by_call else None
        calls = tuple(call for call in calls if not (finish and call.name == FINISH))
        if self._must_call:
            calls = tuple(call for call in calls if any(tool.name == call.name for tool in self.request.tools))
            if not calls and not completion.cut:
                raise Outage("tool_choice asks for a call, and the model made none; only a grammar can force one")
        if finish and not calls:
            content = final_answer(finish) if partial_answer(finish) else NO_ANSWER
        if calls:
            calls = calls[:1] if self._chat.parallel_tool_calls is False else calls
            return replace(message, content=content, calls=calls), "length" if completion.cut else "tool_calls"
        text = until_stop(content or "", self._chat)
        return replace(message, content=text), "length" if completion.cut and text == (content or "") else "stop"


def until_stop(text: str, chat: Chat) -> str:
    for stop in filter(None, [chat.stop] if isinstance(chat.stop, str) else chat.stop or ()):
        text = text.partition(stop)[0]
    return text


def _offered(chat: Chat) -> tuple[ToolSpec, ...]:
    specs = {tool.function.name: _spec(tool.function) for tool in chat.tools or ()}
    if len(specs) < len(chat.tools or ()):
        raise InputError("tools: two functions have the same name")
    if isinstance(chat.tool_choice, ChatTool):
        if (name := chat.tool_choice.function.name) not in specs:
            raise InputError(f"tool_choice: {name} is not among the tools")
        return (specs[name],)
    if chat.tool_choice == "required" and not specs:
        raise InputError("tool_choice: `required` needs tools")
    return () if chat.tool_choice == "none" else tuple(specs.values())


def _spec(function: Function) -> ToolSpec:
    given = function.parameters or {}
    implied: dict[str, Any] = {"type": "object", "properties": {}}
    schema = {key: value for key, value in implied.items() if key not in given} | given
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        raise InputError(f"tools: {function.name}: parameters is not a JSON Schema: {error.message[:200]}") from None
    if schema["type"] != "object":
        raise InputError(f"tools: {function.name}: parameters must be of type object")
    return ToolSpec(function.name, function.description or "", schema)


def _read(chat: Chat) -> list[Message]:
    try:
        return read_messages(chat.messages)
    except ValueError as error:
        raise InputError(str(error)) from None


def _worded(messages: list[Message], opening: int, pack: Pack) -> tuple[Message, ...]:
    system = "\n".join([fill(pack.system, tools=""), *(message.content or "" for message in messages[:opening])])
    return Message("system", system), *pack.worded(messages[opening:])


def agent_question(chat: Chat) -> Question:
    """The last message is the task. The turns before it are its history, with any calls and results that they hold."""
    if chat.tools or chat.tool_choice not in (None, "auto"):
        raise InputError("the agent calls its own tools; to bring yours, ask the other model of /v1/models")
    instructions, history, asked, steps = [], [], [], list[Json]()
    for message in _read(chat):
        if message.role == "system":
            instructions.append(message.content or "")
        elif message.role == "user":
            asked.append(message.content or "")
        elif call := message.answers:
            steps.append({"name": call.name, "arguments": call.arguments, "observation": message.content})
        elif asked and not message.calls:
            history.append({"text": "\n".join(asked), "steps": steps, "answer": message.content or ""})
            asked, steps = [], []
    if not asked or steps:
        raise InputError("messages: the last turn must be the user's")
    fields = {"seed": chat.seed, "temperature": chat.temperature}
    fields |= chat.search.model_dump(exclude_none=True) if chat.search else {}
    texts = {"text": "\n".join(asked), "history": history, "instructions": "\n".join(instructions)}
    return validated(Question, fields | texts, "messages")
