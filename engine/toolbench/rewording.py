"""Put a recorded request into a prompt pack's words, so that a row is the prompt that inference would write."""

import re
from collections.abc import Sequence
from dataclasses import replace

from engine.core.messages import Message
from engine.core.tools import FINISH, GIVE_UP_TOOL, ToolSpec
from engine.formats.pack import Pack, fill

_TOOL_LIST = re.compile(r"^1\.[^\s:]+(?:: .*)?\n(?:\d+\.[^\s:]+(?:: .*)?\n)*", re.MULTILINE)
_FUNCTION = re.compile(r'[^"]*"(?P<tool>[^"]*)"[^".]*\.(?: (?P<ours>.*)|[^\s"][^"]*"(?P<theirs>.*)")?', re.DOTALL)
_CANDIDATES = re.compile(r'^\[\n  \{\n    "name": .*?\n\]$', re.DOTALL | re.MULTILINE)


def reword_opening(system: str, query: str, pack: Pack) -> tuple[Message, ...]:
    """Of the recorded system text, only its list of tools is kept."""
    return pack.opening(query, next(reversed(_TOOL_LIST.findall(system + "\n")), ""))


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
