"""ToolEval's converted answers: for each query, the one path that is judged."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.calls import final_answer
from engine.core.errors import InputError, expecting
from engine.core.files import read_records
from engine.core.literals import Json
from engine.core.model import Call, assistant
from engine.core.tools import FINISH, GIVE_UP, Code, Observation
from engine.core.trajectory import INVENTED_NAME, Node, Trajectory
from engine.toolbench.importer import import_tools
from engine.toolbench.subsets import query_id

_NAME = re.compile(r"""\s*\{\s*['"]name['"]:\s*['"]([^'"]*)""")


@dataclass(frozen=True, slots=True)
class Turn:
    """A text of the `assistant` or the `user`, or a `tool` call.

    A call is `{name, arguments, response}`, or in older files the start of its repr.
    """

    role: str
    message: str | Json

    @property
    def name(self) -> str | None:
        if self.role != "tool":
            return None
        if isinstance(self.message, dict):
            return str(self.message.get("name"))
        found = _NAME.match(self.message)
        return found[1] if found else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """`finish` is the raw arguments of the Finish call, or empty."""

    query: str
    tools: list[Json]
    method: str
    finish: str
    turns: tuple[Turn, ...]

    @property
    def calls(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.role == "tool"]

    @property
    def functions(self) -> list[Json]:
        return [tool.get("function", tool) for tool in self.tools]

    @property
    def tool_names(self) -> list[str]:
        return [str(function["name"]) for function in self.functions]

    @property
    def invented_calls(self) -> int:
        offered = {*self.tool_names, FINISH}
        return sum(call.name not in offered for call in self.calls)

    @property
    def gave_up(self) -> bool:
        fields = Call(FINISH, self.finish).values_or_empty()
        return fields.get("return_type") == GIVE_UP if fields else GIVE_UP in self.finish

    @property
    def text(self) -> str | None:
        """The final answer. None if it is blank, or the path does not end by giving one."""
        if self.gave_up or not self.calls or self.calls[-1].name != FINISH:
            return None
        call = Call(FINISH, self.finish)
        fields = call.values_or_empty()
        if "final_answer" in fields or "return_type" in fields:
            text = "" if fields.get("final_answer") is None else final_answer(call)
        else:
            text = final_answer(call) if not fields and '"final_answer"' in self.finish else self.finish
        return text if text.strip() else None

    def as_json(self) -> Json:
        details: list[Json] = []
        for turn in reversed((Turn("system", ""), Turn("user", ""), *self.turns)):
            details = [{"role": turn.role, "message": turn.message, "next": details}]
        body = {"method": self.method, "total_steps": len(self.turns) + 2, "final_answer": self.finish}
        return {"query": self.query, "available_tools": self.tools, "answer": body | {"answer_details": details}}


def convert(trajectory: Trajectory) -> Answer:
    """The path that is judged. Without a chosen one the longest stands in, where ToolEval draws one at random."""
    turns, chosen = [], trajectory.chosen
    for node in trajectory.main_path():
        results = {message.answers: message.content for message in node.messages}
        for reply in (message for message in node.messages if message.role == "assistant"):
            if not reply.calls or (not chosen and reply.content is not None):
                turns.append(Turn("assistant", reply.content or ""))
            turns += [_call(call.name, call.arguments, results.get(call)) for call in reply.calls]
        turns += [] if node.user is None else [Turn("user", node.user)]
    finish = chosen.finish.arguments if chosen and chosen.calls else ""
    if trajectory.answer and turns[-1].name not in (FINISH, INVENTED_NAME):
        turns.append(_call(FINISH, finish, None))
    tools = [tool.schema() for tool in trajectory.tools]
    return Answer(query=_asked(trajectory), tools=tools, method=trajectory.method, finish=finish, turns=tuple(turns))


def _asked(trajectory: Trajectory) -> str:
    """The query, after any system text and messages of the task's, without which no answer can be judged."""
    lines = [f"system: {trajectory.system}"] if trajectory.system else []
    for message in trajectory.history:
        parts = (message.content, *(f"{call.name} {call.arguments}" for call in message.calls))
        lines.append(f"{message.role}: {' '.join(filter(None, parts))}")
    return "\n".join([*lines, f"user: {trajectory.query}"]) if lines else trajectory.query


def import_converted(answer: Answer) -> Trajectory:
    """A converted answer holds one path, and of its results only their texts."""
    nodes = [Node()]
    for turn in answer.turns:
        if turn.role == "user":
            nodes[-1].user = str(turn.message)
            continue
        whole = turn.message if isinstance(turn.message, dict) else {"arguments": turn.message}
        text, result = str(whole.get("arguments", "")), Observation(str(whole.get("response") or ""))
        if turn.name == FINISH and turn is answer.turns[-1] and (answer.text or answer.gave_up):
            text, result = answer.finish, Observation("", Code.ANSWER if answer.text else Code.GAVE_UP)
        reply = assistant(text) if turn.name is None else assistant(None, Call(turn.name, text))
        nodes.append(nodes[-1].adopt(Node(reply=reply, results=(result,) * len(reply.calls))))
    tools, counts = import_tools(answer.tools), {"invented_calls": answer.invented_calls}
    return Trajectory(query=answer.query, tools=tools, nodes=nodes, chosen=nodes[-1], counts=counts)


def _call(name: str | None, arguments: str, response: str | None) -> Turn:
    return Turn("tool", {"name": name, "arguments": arguments, "response": "" if name == FINISH else response or ""})


def _checked(query: Any, tools: Any, method: Any, finish: Any, turns: list[Turn]) -> Answer:
    if not isinstance(query, str) or not isinstance(finish or "", str):
        raise ValueError("query and final_answer must be text")
    answer = Answer(query=query, tools=list(tools or ()), method=str(method), finish=finish or "", turns=tuple(turns))
    if not all(answer.tool_names):
        raise ValueError("a tool has no name")
    return answer


def read_keyed(path: str | Path) -> dict[str, Json]:
    """An object of objects keyed by query id, or records that each hold their `query_id`."""
    found: dict[str, Json] = {}
    for number, record in enumerate(read_records(path), 1):
        if not isinstance(record, dict):
            raise InputError(f"{path}: entry {number}: expected an object keyed by query id")
        for key, entry in [(record["query_id"], record)] if "query_id" in record else record.items():
            key = query_id(key, f"{path}: entry {number}")
            if not isinstance(entry, dict):
                raise InputError(f"{path}: expected an object for each query id, and {key[:80]} has none")
            if found.setdefault(key, entry) != entry:
                raise InputError(f"{path}: query {key} appears twice, with different values")
    return found


def read_converted(path: str | Path) -> dict[str, Answer]:
    answers = {}
    for key, entry in read_keyed(path).items():
        with expecting(f"{path}: query {key}", "a converted answer"):
            body, turns = entry["answer"], list[Turn]()
            nodes = body["answer_details"]
            while nodes:
                node, *others = [nodes] if isinstance(nodes, dict) else nodes
                if others:
                    raise ValueError("answer_details branches, and only one path can be judged")
                if node["role"] in ("assistant", "tool") or (node["role"] == "user" and turns):
                    message = node["message"]
                    turns.append(Turn(node["role"], message if isinstance(message, dict) else str(message or "")))
                nodes = node.get("next")
            method = body.get("method", "")
            answers[key] = _checked(entry["query"], entry["available_tools"], method, body["final_answer"], turns)
    return answers
