"""One run's attempt at one query: the path to judge, what it cost, and its tree for the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from engine.core.literals import encodable
from engine.core.messages import Call
from engine.core.tools import FINISH, Code
from engine.evaluation.results import Step
from engine.toolbench.converted import Answer, convert
from engine.toolbench.trees import Entry, deepest, path_to, read_tree

MAX_STEP_TEXT = 600
MAX_STEPS = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """Only one that is `present` has an `answer`.

    `solved` and `checks` are a suite's exact scores. `counts` has whichever of a record's counts are known, and
    beside them `tokens`, and `calls` for all that the model made, refused ones and Finish included.
    """

    status: Literal["present", "missing", "failed"] = "present"
    answer: Answer | None = None
    stop: str | None = None
    error: str | None = None
    solved: bool | None = None
    checks: Mapping[str, bool | float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    seconds: float | None = None
    tree: tuple[Step, ...] = ()

    @property
    def gave_up(self) -> bool:
        """A chain that gave up keeps no final call in its answer file, so its steps are looked at too."""
        in_steps = any(step.chosen and step.code == Code.GAVE_UP for step in self.tree)
        return in_steps or bool(self.answer and self.answer.gave_up)


MISSING = Attempt(status="missing")


def from_answer_file(file: dict[str, Any], method: str) -> Attempt:
    answer, entries, generation = convert(file, method), read_tree(file), file["answer_generation"]
    calls = [entry for entry in entries if entry.name is not None]
    counts = _call_counts(calls) | {"invented_calls": sum(call.code == Code.UNKNOWN_TOOL for call in calls)}
    for name, key in (("model_calls", "query_count"), ("tokens", "total_tokens")):
        if generation.get(key) is not None:
            counts[name] = int(generation[key])
    counts["malformed"] = sum(not _is_object(call.text) for call in calls)
    ends = [i for i, entry in enumerate(entries) if entry.name == FINISH and entry.text == answer.finish]
    return Attempt(answer=answer, counts=counts, tree=_tree(entries, ends[-1] if ends else deepest(entries)))


def from_converted(answer: Answer) -> Attempt:
    """The file holds one path, so the calls are that path's alone."""
    entries = []
    for index, turn in enumerate(answer.turns):
        whole = turn.message if isinstance(turn.message, dict) else {"arguments": turn.message}
        seen = str(whole["response"]) if whole.get("response") else None
        entries.append(Entry(index - 1 if index else None, turn.name, str(whole.get("arguments", "")), seen))
    counts = _call_counts([e for e in entries if e.name is not None]) | {"invented_calls": answer.invented_calls}
    return Attempt(answer=answer, counts=counts, tree=_tree(entries, deepest(entries)))


def with_record(attempt: Attempt, record: dict[str, Any]) -> Attempt:
    """Add what the record of one of our runs knows. A failed query has a record and no answer file."""
    counts = {name: int(count) for name, count in record["counts"].items()}
    counts["tokens"] = counts["prompt_tokens"] + counts["completion_tokens"]
    if attempt.answer is None:
        failed = record["status"] == "failed"
        return Attempt(status="failed", error=record.get("error"), counts=counts) if failed else attempt
    checks = {name: value for name, value in (record.get("score") or {}).items() if value is not None}
    checks.pop("solved", None)
    return replace(
        attempt,
        stop=record.get("stop"),
        solved=record.get("solved"),
        checks=checks,
        counts={**attempt.counts, **counts},
        seconds=float(record["seconds"]),
    )


def _call_counts(calls: list[Entry]) -> dict[str, int]:
    return {"calls": len(calls), "tool_calls": sum(call.name != FINISH for call in calls)}


def _is_object(arguments: str) -> bool:
    try:
        Call("", arguments).values()
    except ValueError:
        return False
    return True


def _tree(entries: list[Entry], end: int | None) -> tuple[Step, ...]:
    """A tree over the limit keeps its first steps and the path that is judged."""
    chosen = set(path_to(entries, end))
    kept = {index: place for place, index in enumerate(sorted(chosen.union(range(min(len(entries), MAX_STEPS)))))}
    steps = []
    for index in kept:
        entry = entries[index]
        thought = entry.name is None
        steps.append(
            Step(
                parent=None if entry.parent is None else kept[entry.parent],
                thought=_short(entry.text) if thought else None,
                name=_short(entry.name),
                arguments=None if thought else _short(entry.text),
                observation=_short(entry.observation),
                code=entry.code if isinstance(entry.code, int) else None,
                chosen=index in chosen,
            )
        )
    return tuple(steps)


def _short(text: str | None) -> str | None:
    return text and encodable(text if len(text) <= MAX_STEP_TEXT else text[: MAX_STEP_TEXT - 1] + "…")
