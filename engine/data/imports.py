"""Turn the conversations of a data set into solutions, in the words that `infer` will use with the trained model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from engine.core.calls import answering
from engine.core.errors import InputError
from engine.core.literals import dump, read_literal
from engine.core.model import Message
from engine.core.tables import stream_rows
from engine.core.tools import FINISH, ToolSpec
from engine.data.layouts import Chat, read_chat
from engine.data.rows import is_rendered
from engine.data.solutions import Dropped, Solution, Turn
from engine.data.turns import Unreadable
from engine.formats.pack import Pack, load_pack
from engine.models.plan import ModelPlan, plan_prompts
from engine.models.settings import ModelSettings


class DataSet:
    """Files of conversations, read one record at a time. The `tools` are for records that have none of their own.

    The first record that can be read says whether the `kind` is rows or pairs, unless that is given. No more
    than `limit` records are read.
    """

    def __init__(
        self, paths: Sequence[str], tools: Sequence[ToolSpec] = (), kind: str | None = None, limit: int | None = None
    ) -> None:
        self._limit = limit
        self._paths, self._named = [os.path.expanduser(path) for path in paths], {tool.name: tool for tool in tools}
        for path in filter(is_rendered, self._paths):
            raise InputError(f"{path}: its prompts are written out already; give it to `toolgrove train` as it is")
        self._first = next(self._readable(), None)
        self.kind = kind or ("pairs" if self._first and self._first.rejected else "rows")

    def _chats(self) -> Iterator[tuple[str, Chat | Unreadable]]:
        return islice(self._all_chats(), self._limit)

    def _all_chats(self) -> Iterator[tuple[str, Chat | Unreadable]]:
        for path in self._paths:
            number = 0
            for number, record in enumerate(stream_rows(path), 1):
                try:
                    chat: Chat | Unreadable = read_chat(record, self._named)
                except Unreadable as error:
                    chat = error
                yield f"{path}: entry {number}", chat
            if not number:
                raise InputError(f"{path}: the file holds no rows")

    def _readable(self) -> Iterator[Chat]:
        return (chat for _, chat in self._chats() if isinstance(chat, Chat))

    def plan(self, settings: ModelSettings, *, own_wording: bool) -> ModelPlan:
        """The model's format, and a pack with the system text that all the conversations share, if they do.

        The pack's system text and examples stay only with `own_wording`, or where they have to teach Finish.
        """
        pack, finishes = load_pack(settings.prompt_pack), bool(self._first and _finishes(self._first))
        if finishes and settings.protocol == pack.protocol == "auto":
            pack = pack.model_copy(update={"protocol": "finish"})
        plan = plan_prompts(settings, pack)
        if plan.format == "toolllama" and settings.format == "auto" and not (own_wording and pack.protocol == "finish"):
            # This model has no format of its own, and ToolLLaMA's could hold neither parallel calls nor plain answers.
            plan = plan_prompts(settings.model_copy(update={"format": "hermes"}), pack)
        pack, shared = plan.pack, self._first.system if self._first else ""
        if shared and any(chat.system != shared for chat in self._readable()):
            shared = ""
        if not own_wording:
            pack = pack.model_copy(update={"examples": []} | ({"system": ""} if pack.own else {}))
        if shared:
            text = (
                shared if finishes and not pack.own else "".join(m.content or "" for m in pack.system_turn("", shared))
            )
            pack = pack.model_copy(update={"system": text.replace("$", "$$")})
        return replace(plan, pack=pack)

    def solutions(self, pack: Pack) -> Iterator[Solution | Dropped]:
        for place, chat in self._chats():
            if isinstance(chat, Unreadable):
                yield Dropped(place, chat.reason, chat.detail, tree=True)
            elif bool(chat.rejected) != (self.kind == "pairs"):
                reason = "it is a preference among rows" if chat.rejected else "it has no rejected reply"
                yield Dropped(place, reason, tree=True)
            else:
                yield _solution(place, chat, pack)


def _finishes(chat: Chat) -> bool:
    return any(tool.name == FINISH for tool in chat.tools)


def _solution(place: str, chat: Chat, pack: Pack) -> Solution:
    """A conversation that offers Finish itself is in that protocol's words already."""
    finishes = _finishes(chat)
    system, messages = pack.system_turn("", chat.system), chat.messages
    if finishes and not pack.own:
        system = (Message("system", chat.system),)
    else:
        messages = pack.worded([_in_protocol(message, pack, finishes) for message in chat.messages])
    asked = next((index for index, message in enumerate(messages) if message.role == "user"), len(messages))
    turns, dropped = [], [Dropped(place, "a pair ends with the first replies that differ")] * chat.later
    for index in chat.learned:
        reply = chat.messages[index]
        if index < asked:
            dropped.append(Dropped(place, "the reply comes before the user's first turn"))
        elif not (reply.calls or (reply.content or "").strip()):
            dropped.append(Dropped(place, "the reply is empty"))
        else:
            # A rejected text may be a malformed call, and in a model's own protocol it can stay one.
            rejected = chat.rejected if pack.own else chat.rejected and _as_stored(chat.rejected, index)
            turns.append(Turn((*system, *messages[:index]), _as_stored(reply, index), rejected=rejected))
    query = "\n".join([chat.system, *(message.content or "" for message in chat.messages[asked : asked + 1])])
    tools = pack.offer([tool for tool in chat.tools if tool.name != FINISH])
    return Solution(
        place=place, query_id="", query=query, tools=tools, turns=tuple(turns), passed=None, left_out=tuple(dropped)
    )


def _as_stored(reply: Message, index: int) -> Message:
    """A tree stores every answer as a call of Finish."""
    if reply.calls:
        return reply
    return replace(reply, content=None, calls=(replace(answering(reply.content or ""), id=f"done{index:05}"),))


def _in_protocol(message: Message, pack: Pack, finishes: bool) -> Message:
    """A turn in the pack's protocol, where the conversation has the other."""
    if finishes:
        return (
            replace(message, content=pack.result(message.content or "")) if message.answers else pack.written(message)
        )
    if pack.own or not message.answers:
        return message
    value: Any = message.content or ""
    with suppress(ValueError):
        value = read_literal(value)
    return replace(message, content=dump({"error": "", "response": value}))
