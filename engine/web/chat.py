"""Turn a request to `/v1/chat/completions` into requests to the model, or into a question for the agent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from engine.core.calls import final_answer, flaw, partial_answer
from engine.core.chat import MAX_MESSAGES, ChatMessage, read_messages
from engine.core.errors import InputError, Outage, validated
from engine.core.literals import Json, dump
from engine.core.model import Completion, Message, Request, user_places
from engine.core.streams import Listener
from engine.core.tools import FINISH, ToolSpec, derive_seed
from engine.formats.pack import Pack, fill
from engine.formats.turns import with_system
from engine.inference.plan import Plan
from engine.models.plan import CHAT, HUGGING_FACE, MAX_CHAT_TOOLS
from engine.web.agent import Choices, Question
from engine.web.choices import Ending, Outlet
from engine.web.parameters import Alternatives, Closed, Function, Labelled, Sampled, Shape, Tokens, check_scores

NO_ANSWER = "I could not find an answer."
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Turn(ChatMessage):
    """A client sends a reply back with all the fields that it came with, so only these others are refused."""

    audio: None = None
    refusal: None = None
    function_call: None = Field(None, description="Use `tool_calls`")


class ChatTool(Closed):
    type: Literal["function"]
    function: Function


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Shape | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("a schema goes with the type json_schema, and with no other")
        return self


class Switches(Closed):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class Chat(Sampled, Labelled):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ChatTool] = Field([], max_length=MAX_CHAT_TOOLS, description="Not for the agent, which has its own")
    tool_choice: Literal["auto", "none", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Tokens | None = Field(None, description="Lowered to the service's --max_new_tokens")
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = Field(None, description="`none` switches reasoning off, and any other value on")
    chat_template_kwargs: Switches = Switches()
    search: Choices | None = Field(None, description="For the agent: its method, top_k and depth")
    modalities: tuple[Literal["text"], ...] = ()
    verbosity: Literal["medium"] = "medium"

    @property
    def reasoning(self) -> bool | None:
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        switches = self.chat_template_kwargs
        return switches.thinking if switches.enable_thinking is None else switches.enable_thinking


class Exchange:
    """A completion by the bare model, with a request for each choice.

    The model gets the client's messages, tools and format, and nothing else. Only one that was taught to end with
    `Finish` gets that tool and its pack's wording too, unless the client brings a `Finish`. Its answer is then text.
    """

    def __init__(self, chat: Chat, plan: Plan, *, shorten: bool = True) -> None:
        _check(chat, plan)
        self._chat = chat
        self._must_call = chat.tool_choice == "required" or isinstance(chat.tool_choice, ChatTool)
        self._offered = offered = _offered(chat)
        schema, told = _answer_format(chat.response_format)
        self._ends_by_call = all(tool.function.name != FINISH for tool in chat.tools)
        taught = plan.model.backbone != CHAT and not plan.pack.own
        self._worded = bool(offered) and self._ends_by_call and taught and schema is None
        messages = _read(chat)
        opening = next((index for index, message in enumerate(messages) if message.role == "user"), None)
        if opening is None or any(message.role != "system" for message in messages[:opening]):
            raise InputError("messages: the first message after the system text must be the user's")
        rules = plan.rules()
        asked = chat.max_completion_tokens or chat.max_tokens
        # A client's limit covers the reasoning too.
        spare = rules.reasoning_tokens if asked is None else min(asked - rules.max_tokens, rules.reasoning_tokens or 0)
        shown: Sequence[Message] = with_system(messages, told) if told else messages
        shown = _worded(messages, opening, plan.pack) if self._worded else shown
        request = Request(
            messages=tuple(shown),
            turn_starts=user_places(shown),
            tools=(*offered, plan.pack.finish_tool()) if self._worded and not self._must_call else offered,
            examples=plan.pack.exchanges() if self._worded else (),
            max_tokens=min(asked or rules.max_tokens, rules.max_tokens),
            session=f"chat-{derive_seed(messages[: opening + 1])}",
            calls="required" if self._must_call else "optional",
            reasoning=rules.reasoning if chat.reasoning is None else chat.reasoning,
            reasoning_tokens=spare if asked is None or asked > rules.max_tokens else None,
            json_schema=schema,
            alternatives=chat.top_logprobs if chat.logprobs else None,
            # An endpoint takes only four, and the format has its own.
            stop=() if plan.model.remote else chat.stops,
            shorten=shorten,
            streamable=True,
            **chat.sampling(rules.temperature),
        )
        self.requests = [replace(request, seed=seed) for seed in chat.seeds()]

    def outlet(self, send: Listener) -> Outlet:
        return Outlet(send, self._chat.stops, one_call=not self._chat.parallel_tool_calls, thought_waits=self._worded)

    def ending(self, completion: Completion) -> Ending:
        content, calls = completion.message.content, completion.message.calls if self._offered else ()
        finish = next((call for call in calls if call.name == FINISH), None) if self._ends_by_call else None
        calls = tuple(call for call in calls if not (finish and call.name == FINISH))
        if self._must_call:
            calls = tuple(call for call in calls if any(tool.name == call.name for tool in self._offered))
            if not calls and not completion.cut:
                raise Outage("tool_choice asks for a call, and the model made none; only a grammar can force one")
        if finish and not calls:
            answer = final_answer(finish) if partial_answer(finish) else NO_ANSWER
            content = answer if self._worded or not content else f"{content}\n{answer}"
        calls = calls if self._chat.parallel_tool_calls else calls[:1]
        strict = {tool.function.name for tool in self._chat.tools if tool.function.strict}
        if not completion.cut and flaw([call for call in calls if call.name in strict], self._offered):
            raise Outage("the model's call of a strict function does not fit its schema; only a grammar can force that")
        message = Message("assistant", content, calls, reasoning=completion.message.reasoning)
        return Ending.of(replace(completion, message=message), self._chat.stops)


def _check(chat: Chat, plan: Plan) -> None:
    """Refuse what this model cannot honour."""
    if chat.search:
        raise InputError("search: it is for the agent, the other model of /v1/models")
    if chat.top_logprobs and not chat.logprobs:
        raise InputError("top_logprobs: it needs `logprobs`")
    if chat.logprobs:
        check_scores(plan.model)
    if chat.response_format.type != "text":
        if plan.model.backbone != HUGGING_FACE:
            raise InputError("response_format: only a local model can be held to JSON")
        if chat.reasoning:
            raise InputError("reasoning_effort: a reply that is held to JSON has no room for reasoning")
        if chat.stops:
            raise InputError("stop: it would break a reply that is held to JSON")


def _answer_format(asked: ResponseFormat) -> tuple[Json | None, str]:
    """The answer's schema, and what the model is told of it."""
    if shape := asked.json_schema:
        told = f"Give your answer as JSON that fits the schema {shape.name}: {dump(shape.fields)}\n{shape.description}"
        return shape.checked(), told.strip()
    return (None, "") if asked.type == "text" else ({"type": "object"}, "Give your answer as a JSON object.")


def _offered(chat: Chat) -> tuple[ToolSpec, ...]:
    specs = {tool.function.name: tool.function.spec() for tool in chat.tools}
    if len(specs) < len(chat.tools):
        raise InputError("tools: two functions have the same name")
    if isinstance(chat.tool_choice, ChatTool):
        if (name := chat.tool_choice.function.name) not in specs:
            raise InputError(f"tool_choice: {name} is not among the tools")
        return (specs[name],)
    if chat.tool_choice == "required" and not specs:
        raise InputError("tool_choice: `required` needs tools")
    return () if chat.tool_choice == "none" else tuple(specs.values())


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
    unfit = {
        "tools": chat.tools,
        "tool_choice": chat.tool_choice != "auto",
        "parallel_tool_calls": not chat.parallel_tool_calls,
        "n": chat.n > 1,
        "top_p": chat.top_p not in (None, 1),
        "logprobs": chat.logprobs,
        "top_logprobs": chat.top_logprobs,
        "response_format": chat.response_format.type != "text",
    }
    if name := next(filter(unfit.get, unfit), None):
        raise InputError(f"{name}: the agent searches in its own way, with its own tools; ask the bare model")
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
