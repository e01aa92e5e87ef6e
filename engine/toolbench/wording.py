"""Read ToolBench's prompt wording out of its data, and put a recorded request into the words of a prompt pack.

The wording is found by the shape of what surrounds it; none of it is shipped.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.files import stream_records
from engine.core.literals import read_literal
from engine.core.model import Message
from engine.core.tools import FINISH, GIVE_UP_TOOL, ToolSpec
from engine.formats.pack import VERSION, Pack, fill

#: Enough rows to meet every piece of wording; the training file itself is gigabytes.
MAX_ROWS = 2000
OUTPUT_FORMAT = "\nThought:\nAction\nAction Input:\n"
Fields = dict[str, Any]
_FIRST_TOOL = re.compile(r"^1\.[^\s:]*: ", re.MULTILINE)
_TRIED = re.compile(r'\[\n  \{\n    "name": .*\n\]\n', re.DOTALL)
_TOOL_LIST = re.compile(r"^1\.[^\s:]+(?:: .*)?\n(?:\d+\.[^\s:]+(?:: .*)?\n)*", re.MULTILINE)
_FUNCTION = re.compile(r'[^"]*"(?P<tool>[^"]*)"[^".]*\.(?: (?P<ours>.*)|[^\s"][^"]*"(?P<theirs>.*)")?', re.DOTALL)
_CANDIDATES = re.compile(r'^\[\n  \{\n    "name": .*?\n\]$', re.DOTALL | re.MULTILINE)


def import_wording(path: str) -> Fields:
    """From a ToolLLaMA training file or an answer file. Where rows disagree, the commonest wording wins."""
    votes: dict[str, Counter[Any]] = {}
    for number, row in enumerate(islice(stream_records(path), MAX_ROWS), 1):
        try:
            found = _from_answer(row["answer_generation"]) if "answer_generation" in row else _from_training(row)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            cause = f"not a ToolLLaMA training row or a ToolBench answer ({one_line(error)})"
            raise InputError(f"{path}: entry {number}: {cause}") from None
        for name, value in found.items():
            votes.setdefault(name, Counter())[value] += 1
    if not votes:
        raise InputError(f"{path}: the file holds no conversation")
    return {"version": VERSION} | {name: counter.most_common(1)[0][0] for name, counter in votes.items()}


def _from_training(row: dict[str, Any]) -> Fields:
    turns = [(turn["from"], turn["value"]) for turn in row["conversations"]]
    system, _, listed = turns[0][1].partition("[{'name': ")
    system, _, introduction = system.rpartition("\n")
    before, found, after = system.partition(OUTPUT_FORMAT)
    if not (found and listed):
        raise ValueError("the system text lacks the output format or the function list")
    cut = before.rindex(". ") + 1
    query = row["id"].partition(": ")[2]
    return _common(before[:cut] + after, turns[1:], query, read_literal("[{'name': " + listed)) | {
        "toolllama_note": before[cut:] + OUTPUT_FORMAT,
        "toolllama_note_line": before.count("\n") + 1,
        "toolllama_functions": introduction,
        "toolllama_indented": True,
    }


def _from_answer(generation: dict[str, Any]) -> Fields:
    fields: Fields = {}
    functions = [entry.get("function", entry) for entry in generation["function"]]
    for history in generation.get("train_messages", []):
        turns = [(message["role"], message.get("content") or "") for message in history]
        fields |= _common(turns[0][1], turns[1:], generation["query"], functions)
    return fields


def _common(system: str, turns: Sequence[tuple[str, str]], query: str, functions: list[Any]) -> Fields:
    tool_list = list(_FIRST_TOOL.finditer(system))[-1]
    finish = {function["name"]: function for function in functions}[FINISH]
    fields = {
        "system": _template(system, system[tool_list.start() :], "tools"),
        "user": _template(turns[0][1], query, "query"),
        "finish": finish["description"],
        "final_answer": finish["parameters"]["properties"]["final_answer"]["description"],
    }
    for function in functions:
        fields |= _function_wording(function["description"])
    observation = ""
    for role, text in turns[1:]:
        if role == "user" and (candidates := _TRIED.search(text)):
            fields |= _retry_wording(text[: candidates.start()], text[candidates.end() :], observation)
        observation = text if role in ("function", "tool") else ""
    return fields


def _function_wording(description: str) -> Fields:
    match = re.fullmatch(r'([^"]*")[^"]*("[^".]*\.)(?:([^"]*").*")?', description, re.DOTALL)
    if not match:
        return {}
    fields = {"function": f"{_escape(match[1])}${{tool}}{_escape(match[2])}"}
    return fields | ({"function_detail": f'{_escape(match[3])}${{description}}"'} if match[3] else {})


def _retry_wording(before: str, after: str, observation: str) -> Fields:
    fields = {}
    if observation:
        label, found, after = after.partition(observation + "\n")
        if not found:
            return {}
        fields["retry_observation"] = _escape(label) + "${observation}\n"
    return fields | {"retry": f"{_escape(before)}${{calls}}\n${{observation}}{_escape(after)}"}


def _template(text: str, value: str, slot: str) -> str:
    before, found, after = text.rpartition(value)
    if not found:
        raise ValueError(f"the {slot} is not in its message")
    return f"{_escape(before)}${{{slot}}}{_escape(after)}"


def _escape(text: str) -> str:
    return text.replace("$", "$$")


def reword_opening(
    system: str, query: str, pack: Pack, own: str = "", history: Sequence[Message] = ()
) -> tuple[Message, ...]:
    """Of the recorded system text, only its list of tools is kept. `own` is the task's own system text."""
    return pack.opening(query, next(reversed(_TOOL_LIST.findall(system + "\n")), ""), own, history)


def reword_tools(tools: Sequence[ToolSpec], pack: Pack) -> tuple[ToolSpec, ...]:
    """The tool that ended an attempt gives way to that of the pack's protocol."""
    recorded = {tool.name for tool in tools}
    ending = FINISH if FINISH in recorded else GIVE_UP_TOOL
    kept = [_reword_tool(tool, pack) for tool in tools if tool.name != ending]
    return pack.offer(kept, dead_ends=ending == GIVE_UP_TOOL and ending in recorded)


def own_words(description: str) -> str:
    """What an API's docs say in a function's description, without any pack's words around it."""
    found = _FUNCTION.fullmatch(description)
    return (found["ours"] or found["theirs"] or "") if found else ""


def _reword_tool(tool: ToolSpec, pack: Pack) -> ToolSpec:
    """Only a ToolBench API has the pack's words around its own, and only its schema lists `optional`."""
    found = _FUNCTION.fullmatch(tool.description) if "optional" in tool.parameters else None
    if not found or tool.description.startswith(lead := fill(pack.function, tool=found["tool"])):
        return tool
    detail = found["ours"] or found["theirs"]
    return replace(tool, description=lead + (fill(pack.function_detail, description=detail) if detail else ""))


def reword_hint(hint: Message, previous: Message, pack: Pack) -> Message:
    tried = _CANDIDATES.search(hint.content or "")
    if not tried:
        return hint
    observation = fill(pack.retry_observation, observation=previous.content) if previous.role == "tool" else ""
    return Message("user", fill(pack.retry, calls=tried[0], observation=observation))
