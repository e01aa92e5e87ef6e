"""Turn an OpenAI conversation into one request to the model, or into a question for the agent."""

import random
from dataclasses import replace
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError

from engine.core.errors import InputError, Outage, validated
from engine.core.finish import answering, final_answer, partial_answer
from engine.core.literals import dump
from engine.core.messages import Call, Message, assistant
from engine.core.model import Completion, Request
from engine.core.task import derive_seed
from engine.core.tools import FINISH, ToolSpec
from engine.formats.pack import Pack, fill
from engine.runs.assembly import build_rules
from engine.runs.plan import CHAT, Plan
from engine.web.chat_bodies import Chat, ChatTool, Function
from engine.web.questions import MAX_TURNS, Question

NO_ANSWER = "I could not find an answer."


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
        self._worded = bool(offered) and self._ends_by_call and plan.backbone != CHAT and not plan.pack.own
        messages = _messages(chat)
        opening = next((index for index, message in enumerate(messages) if message.role == "user"), None)
        if opening is None or any(message.role != "system" for message in messages[:opening]):
            raise InputError("messages: the first message after the system text must be the user's")
        rules = build_rules(plan)
        asked = chat.max_completion_tokens or chat.max_tokens
        # A client's limit covers the reasoning too.
        spare = rules.reasoning_tokens if asked is None else min(asked - rules.max_tokens, rules.reasoning_tokens or 0)
        self.request = Request(
            messages=_worded(messages, opening, plan.pack) if self._worded else tuple(messages),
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
        reasoning = completion.message.reasoning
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
            return Message(
                "assistant", content, calls, reasoning=reasoning
            ), "length" if completion.cut else "tool_calls"
        text = until_stop(content or "", self._chat)
        return Message("assistant", text, reasoning=reasoning), "length" if completion.cut and text == (
            content or ""
        ) else "stop"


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


def _messages(chat: Chat) -> list[Message]:
    """Calls get new ids, of the one shape that every chat template takes."""
    messages: list[Message] = []
    latest: dict[str, Call] = {}
    made = 0
    for index, message in enumerate(chat.messages):
        if message.role == "assistant":
            calls = []
            for entry in message.tool_calls or ():
                made, given = made + 1, entry.function.arguments
                calls.append(
                    Call(entry.function.name, given if isinstance(given, str) else dump(given), f"call{made:05}")
                )
                latest[entry.id] = calls[-1]
            content = message.text or (None if calls else "")
            messages.append(Message("assistant", content, tuple(calls), reasoning=message.reasoning_content))
        elif message.role == "tool":
            if message.tool_call_id not in latest:
                raise InputError(f"messages.{index}: its tool_call_id is that of no earlier call")
            messages.append(Message("tool", message.text or "", answers=latest[message.tool_call_id]))
        else:
            messages.append(Message("user" if message.role == "user" else "system", message.text or ""))
    return messages


def _worded(messages: list[Message], opening: int, pack: Pack) -> tuple[Message, ...]:
    def worded(index: int, message: Message) -> Message:
        if message.role == "user":
            return replace(message, content=fill(pack.user, query=message.content))
        if message.role == "assistant" and not message.calls:
            return assistant(None, replace(answering(message.content or ""), id=f"done{index:05}"))
        return message

    system = "\n".join([fill(pack.system, tools=""), *(message.content or "" for message in messages[:opening])])
    return (Message("system", system), *(worded(*each) for each in enumerate(messages[opening:])))


def agent_question(chat: Chat) -> Question:
    """The last message is the task, and the latest turns before it are its history."""
    if chat.tools or chat.tool_choice not in (None, "auto") or any(m.role == "tool" for m in chat.messages):
        raise InputError("the agent calls its own tools; to bring yours, ask the other model of /v1/models")
    instructions, history, asked = [], [], []
    for message in chat.messages:
        if message.role == "user":
            asked.append(message.text or "")
        elif message.role != "assistant":
            instructions.append(message.text or "")
        elif asked:
            history.append({"text": "\n".join(asked), "answer": message.text or ""})
            asked = []
    if not asked:
        raise InputError("messages: the last turn must be the user's")
    fields = {"seed": chat.seed, "temperature": chat.temperature}
    fields |= chat.search.model_dump(exclude_none=True) if chat.search else {}
    texts = {"text": "\n".join(asked), "history": history[-MAX_TURNS:], "instructions": "\n".join(instructions)}
    return validated(Question, fields | texts, "messages")
