"""The reply of `/v1/responses`, whole and as events. Each item of its output is done before the next begins."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from engine.core.literals import Json
from engine.core.streams import Delta
from engine.web.choices import Ending, event, pieces
from engine.web.chunks import call_id, scored, told
from engine.web.replies import Refusal
from engine.web.responses import Inputs

_ECHOED = {
    *("model", "instructions", "tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"),
    *("max_output_tokens", "text", "reasoning", "truncation", "metadata", "user", "store", "background"),
}
#: The type of item that a piece belongs to.
_ITEMS = {"reasoning": "reasoning", "text": "message", "call": "function_call", "arguments": "function_call"}
#: For each type of item, how its id begins, and what its events call its text.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class ResponseWriter:
    def __init__(self, asked: Inputs) -> None:
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._head = head | asked.model_dump(include=_ECHOED, by_alias=True)
        self._items: list[Json] = []
        #: Those of the last item, which is not done.
        self._pieces: list[str] = []
        self._events: list[str] = []
        self._count = 0
        for name in ("created", "in_progress"):
            self._event(name, response=self._response("in_progress"))

    def whole(self, endings: Sequence[Ending]) -> Json:
        for delta in pieces(endings[0].message, endings[0].lead):
            self.delta(0, delta)
        self.end(0, endings[0])
        return self._ended(endings[0])

    def delta(self, index: int, delta: Delta) -> str:
        kind = _ITEMS[delta.kind]
        if delta.kind == "call" or not self._items or self._items[-1]["type"] != kind:
            self._close("completed", [])
            self._open(kind, delta.text)
        if delta.kind != "call":
            self._pieces.append(delta.text)
            self._about_text("delta", [], delta=delta.text)
        return self._flush()

    def end(self, index: int, ending: Ending) -> str:
        self._close(_status(ending), list(map(scored, ending.scores)))
        return self._flush()

    def closing(self, endings: Sequence[Ending]) -> str:
        self._event(_status(endings[0]), response=self._ended(endings[0]))
        return self._flush()

    def failed(self, refusal: Refusal) -> str:
        self._event(
            "failed", response=self._response("failed", error={"code": "server_error", "message": str(refusal)})
        )
        return self._flush()

    def _open(self, kind: str, name: str) -> None:
        fields: dict[str, Json] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {"call_id": call_id(), "name": name, "arguments": ""},
        }
        item = {"id": f"{_NAMES[kind][0]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields[kind]}
        self._items.append(item)
        self._pieces = []
        self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if kind != "function_call":
            self._event("content_part.added", **self._place(), part=_part(kind, "", []))

    def _close(self, status: str, logprobs: list[Json]) -> None:
        if not self._items:
            return
        item, text = self._items[-1], "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._about_text("done", logprobs, name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(item["type"], text, logprobs)]
            self._about_text("done", logprobs, text=text)
            self._event("content_part.done", **self._place(), part=part)
        item["status"] = status
        self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _about_text(self, stage: str, logprobs: list[Json], **fields: Any) -> None:
        kind = self._items[-1]["type"]
        fields |= {"logprobs": logprobs} if kind == "message" else {}
        self._event(f"{_NAMES[kind][1]}.{stage}", **self._place(), **fields)

    def _place(self) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return place if self._items[-1]["type"] == "function_call" else place | {"content_index": 0}

    def _event(self, name: str, /, **fields: Any) -> None:
        data = {"type": f"response.{name}", "sequence_number": self._count, **fields}
        self._events.append(f"event: {data['type']}\n{event(data)}")
        self._count += 1

    def _flush(self) -> str:
        text, self._events = "".join(self._events), []
        return text

    def _response(self, status: str, **fields: Any) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": self._items, **fields}

    def _ended(self, ending: Ending) -> Json:
        spent = ending.usage
        usage = {
            "input_tokens": spent.prompt,
            "input_tokens_details": {"cached_tokens": spent.cached, "cache_write_tokens": 0},
            "output_tokens": spent.completion,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": spent.prompt + spent.completion,
        }
        details = {"reason": "max_output_tokens"} if ending.reason == "length" else None
        return self._response(_status(ending), usage=usage, incomplete_details=details, **told([ending]))


def _status(ending: Ending) -> str:
    return "incomplete" if ending.reason == "length" else "completed"


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    part: Json = {"type": _NAMES[kind][1], "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part
