"""Read the solutions in a folder of answer files, one file at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.folder import Folder, StorageError
from engine.core.messages import Message
from engine.core.tools import ToolSpec, unwrapped
from engine.evaluation.folders import run_settings
from engine.evaluation.votes import outcome
from engine.formats.pack import Pack
from engine.runs.store import MANIFEST, RECORDS
from engine.toolbench.answers import answer_name
from engine.toolbench.converted import convert, expecting
from engine.toolbench.histories import read_history
from engine.toolbench.rewording import reword_hint, reword_opening, reword_tools
from engine.toolbench.subsets import id_order
from engine.toolbench.trees import read_tree
from engine.toolbench.verdict_files import Votes, read_results, read_votes, step_texts
from engine.training.data.solutions import Dropped, Solution, Turn, as_searched

DEFAULT_METHOD = "DFS_woFilter_w2"
Json = dict[str, Any]


class TreeFolder:
    """`settings` are the manifest's, and empty for a folder of ToolBench's."""

    def __init__(self, location: str, method: str | None = None, pass_rate_file: str | None = None) -> None:
        self._folder = Folder(location)
        self.name = self._folder.name
        manifest = self._load(MANIFEST)
        self.settings = run_settings(manifest, self.name)
        self.protocol: str = self.settings.get("protocol", "finish")
        # A model from the hub is known by its name and commit.
        hub_name, at, _ = str(self.settings.get("model")).partition("@")
        self.model_path: str | None = manifest.get("model_path") or (
            hub_name if at and self.settings["format"] else None
        )
        self._method = method or self.settings.get("method") or DEFAULT_METHOD
        # `CoT@1` is not `CoT@10`.
        named = re.compile(rf"(?!\.).*{re.escape(self._method)}(?!\d).*\.json")
        files = [name for name in self._folder.sizes() if named.fullmatch(name)]
        if not files:
            raise InputError(f"{self.name}: there is no answer file with {self._method} in its name; see --method")
        self._files: dict[str, list[str]] = {}
        for name in sorted(files, key=lambda name: (id_order(self._id(name)), name)):
            self._files.setdefault(self._id(name), []).append(name)
        self._votes = _read_verdicts(pass_rate_file) if pass_rate_file else {}
        if pass_rate_file and not self._votes.keys() & self._files.keys():
            raise InputError(f"{pass_rate_file}: none of its queries has an answer in {self.name}")

    def solutions(self, pack: Pack | None, query_id: str | None = None) -> Iterator[Solution | Dropped]:
        """Of every query or of one, in the `pack`'s words. Without a pack, all is exactly as recorded."""
        for key in self._files if query_id is None else self._files.keys() & {query_id}:
            for name in self._files[key]:
                place = f"{self.name}/{name}"
                try:
                    with expecting(place, "an answer file"):
                        solution = self._solution(place, key, self._load(name), pack)
                except StorageError:
                    raise
                except InputError as error:
                    cause = one_line(error).removeprefix(f"{place}: ")
                    yield Dropped(place, "the file cannot be read", cause, tree=True)
                else:
                    yield solution

    def _solution(self, place: str, key: str, file: Json, pack: Pack | None) -> Solution:
        generation = file["answer_generation"]
        functions = [entry.get("function", entry) for entry in generation["function"]]
        tools = tuple(ToolSpec(f["name"], f["description"], f["parameters"]) for f in functions)
        query, histories = str(generation["query"]), generation["train_messages"] if generation["valid_data"] else []
        # A history holds results as the run's model saw them, and the tree holds them in their envelopes.
        wrapped = (
            (entry.observation for entry in read_tree(file) if entry.observation) if self.protocol == "own" else ()
        )
        envelopes = {unwrapped(text): text for text in wrapped}
        return Solution(
            place=place,
            query_id=key,
            query=query,
            tools=reword_tools(tools, pack) if pack else tools,
            turns=tuple(_turns(histories, query, pack, envelopes) if pack else map(_recorded_turn, histories)),
            passed=self._passed(key, file),
            file=file,
        )

    def _passed(self, key: str, file: Json) -> bool | None:
        """A verdict counts only if it is about this answer, and not about that of another run."""
        if votes := self._votes.get(key):
            current = votes.final_step in (None, step_texts(convert(file, self._method))[1])
            return outcome(votes) == "solved" if current and outcome(votes) not in ("failed", "judge_error") else None
        return self._load(f"{RECORDS}/{key}.json").get("solved") if self.settings else None

    def _id(self, name: str) -> str:
        ours = self.settings.get("method")
        return name.removesuffix(answer_name("", ours)) if ours else name.partition("_")[0]

    def _load(self, name: str) -> Json:
        """Empty if there is no such file."""
        data = self._folder.read(name)
        with expecting(f"{self.name}/{name}", "a JSON object"):
            return {} if data is None else {**json.loads(data)}


def _read_verdicts(path: str) -> dict[str, Votes]:
    votes = {}
    for key, entry in read_results(path).items():
        with expecting(f"{path}: query {key}", "a pass-rate result"):
            votes[key] = read_votes(entry)
    return votes


def opening_of(history: tuple[Message, ...]) -> tuple[Message, ...]:
    """The system text, if there is one, and the query."""
    return history[: 1 + (history[0].role == "system")]


def system_of(opening: tuple[Message, ...]) -> str:
    return "".join(message.content or "" for message in opening[:-1])


def _recorded_turn(history: list[Json]) -> Turn:
    *before, reply = read_history(history)
    if before[0].role not in ("system", "user") or reply.role != "assistant":
        raise ValueError("a history must begin with the system text or the query, and end in a reply")
    return Turn(tuple(before), reply)


def _turns(histories: list[list[Json]], query: str, pack: Pack, envelopes: dict[str, str]) -> Iterator[Turn]:
    """A file keeps a hint in later histories too, though the model saw it for one reply only."""
    turns = []
    for history in histories:
        recorded = _recorded_turn(history)
        hints = {index for index, entry in enumerate(history) if entry.get("valid") is False}
        opening = opening_of(recorded.history)
        kept = [
            replace(m, content=pack.result(envelopes.get(m.content or "", m.content or ""))) if m.answers else m
            for index, m in enumerate(recorded.history)
            if index >= len(opening) and index not in hints
        ]
        *before, reply = as_searched((*reword_opening(system_of(opening), query, pack), *kept, recorded.reply))
        start = len(recorded.history)
        while _is_thought(recorded.history[start - 1]) or start - 1 in hints:
            start -= 1
        shown = next((recorded.history[index] for index in hints if index >= start), None)
        turns.append(Turn(tuple(before), reply, shown and reword_hint(shown, before[-1], pack)))
    for turn, following in zip(turns, [*turns[1:], None], strict=False):
        # A thought that the next reply went on from is part of that reply.
        if turn.reply.calls or not following or following.history != turn.history:
            yield turn


def _is_thought(message: Message) -> bool:
    return message.role == "assistant" and not message.calls
