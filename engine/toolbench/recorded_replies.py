"""Fill a recording from StableToolBench's cache folder, and from the observations in answer files."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, expecting
from engine.core.files import read_records
from engine.core.literals import read_literal
from engine.core.model import Call
from engine.core.tools import FINISH, Code, Effect, Observation
from engine.core.trajectory import Node, Trajectory
from engine.toolbench.importer import import_answer
from engine.toolbench.schemas import SOURCE
from engine.toolbench.service import observe
from engine.toolbench.wording import own_words
from engine.tools.recording import Key, Recording
from engine.tools.replay import reply_in

ADDED, KNOWN, PASSING, UNREADABLE, FOREIGN, OTHER = (
    "replies added",
    "already there",
    "failures left out",
    "calls with unreadable arguments left out",
    "replies of tools that are no ToolBench APIs left out",
    "empty or other JSON files passed over",
)
_WRITERS = 16
_LASTING = (Code.OK, Code.TOOL_ERROR)
# These come with the code of a success, and say that the service failed, not what the API replies.
_SERVICE_FAULTS = ("Function executing", "Failed to generate fake response")

#: A reply with what its API's docs say, or the reason why there is none to keep.
Found = tuple[Key, Observation, str] | str


def import_replies(paths: Iterable[str], recording: Recording) -> Counter[str]:
    """Each path is a file or a folder of them. A call keeps its first reply, so importing again adds nothing."""
    counts: Counter[str] = Counter()
    seen: set[tuple[str, bool]] = set()
    writes: deque[Future[bool]] = deque()

    def settle(leave: int) -> None:
        while len(writes) > leave:
            counts[ADDED if writes.popleft().result() else KNOWN] += 1

    with ThreadPoolExecutor(_WRITERS) as pool:
        for found in (found for path in paths for found in _replies_under(path)):
            if isinstance(found, str) or (found[0].call, found[1].simulated) in seen:
                counts[found if isinstance(found, str) else KNOWN] += 1
                continue
            if not seen:
                recording.open(create=True)
            seen.add((found[0].call, found[1].simulated))
            writes.append(pool.submit(recording.add, found[0], found[1], (), found[2]))
            settle(4 * _WRITERS)
        settle(0)
    recording.open(create=True)
    return counts


def _replies_under(location: str) -> Iterator[Found]:
    if "://" in location:
        raise InputError(f"{location}: replies are imported from a path, not a URI")
    root = Path(os.path.abspath(location))
    files = sorted(root.rglob("*.json")) if root.is_dir() else [root]
    understood = False
    for path in (path for path in files if not path.name.startswith("._")):
        records = list(read_records(path))
        content = records[0] if len(records) == 1 and isinstance(records[0], dict) else None
        suffix = f"_for_{path.parent.parent.name}"
        if content and "answer_generation" in content:
            with expecting(str(path), "a ToolBench answer file"):
                if not content.keys() & {"tree", "trys"}:
                    raise ValueError("it has no tree")
                yield from _answer(import_answer(content))
        elif records and path.parent.name.endswith(suffix):
            if content is None:
                raise InputError(f"{path}: expected one object, of arguments and their replies")
            address = (path.parent.parent.name, path.parent.name.removesuffix(suffix), path.stem)
            yield from (_cached(address, text, reply, path) for text, reply in content.items())
        else:
            yield OTHER
            continue
        understood = True
    if not understood:
        raise InputError(
            f"{location}: found no answer file, and no cache of <Category>/<tool>_for_<Category>/<api>.json"
        )


def _cached(address: tuple[str, ...], text: str, reply: Any, path: Path) -> Found:
    """A key is the text of a Python dict. A reply may be stored as JSON text."""
    reply = reply_in(reply) if isinstance(reply, str) else reply
    if not isinstance(reply, dict) or not reply.keys() & {"error", "response"}:
        raise InputError(f"{path}: the reply to {text[:80]!r} is not an object with `error` and `response`")
    try:
        arguments = read_literal(text or "{}")
    except ValueError:
        return UNREADABLE
    if not isinstance(arguments, dict):
        return UNREADABLE
    return (Key(SOURCE, address, arguments), observe(reply, compat=False), "") if _lasts(reply) else PASSING


def _lasts(reply: dict[str, Any]) -> bool:
    return observe(reply, compat=False).code in _LASTING and not str(reply.get("error")).startswith(_SERVICE_FAULTS)


def _answer(trajectory: Trajectory) -> Iterator[Found]:
    """Our answer files say where each function leads. ToolBench's do not, so their replies go by name and docs."""
    abouts = {tool.name: own_words(tool.description) for tool in trajectory.tools}
    writes: dict[Node | None, list[Any]] = {None: []}
    for node in trajectory.nodes:
        writes[node] = writes[node.parent]
        for call, result in (pair for pair in node.calls if pair[0].name != FINISH and pair[1].text):
            before, text, place = writes[node], result.text, trajectory.sources.get(call.name)
            if place and place["effect"] != Effect.READ and not result.code.refused:
                writes[node] = [*before, (call.name, call.values_or_empty())]
            # An observation that was cut short is no JSON, but it begins with its error.
            reply = reply_in(text) or {"error": text.removeprefix('{"error": "') if text.startswith('{"e') else ""}
            if result.code not in _LASTING or not _lasts(reply):
                yield PASSING
            elif place and place["source"] != SOURCE:
                yield FOREIGN
            else:
                key = _key(call, place, before)
                yield (key, result, "" if place else abouts.get(call.name, "")) if key else UNREADABLE


def _key(call: Call, place: dict[str, Any] | None, writes: list[Any]) -> Key | None:
    try:
        arguments = call.values()
    except ValueError:
        return None
    if place is None:
        return Key(SOURCE, (), arguments).by_name(call.name)
    known = {place["renamed"].get(name, name): value for name, value in arguments.items()}
    return Key(SOURCE, tuple(place["address"]), known, writes)
