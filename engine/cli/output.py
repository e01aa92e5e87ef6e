"""Results for a terminal. Model and tool text is printed as text: never as markup or escape codes."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.text import Text
from rich.tree import Tree

from engine.core.terminal import note, printable
from engine.core.tools import FINISH
from engine.core.trajectory import Trajectory
from engine.inference.reading import Run

_MAX_LABEL = 160
_FAULTS = ["invented_calls", "invalid_calls", "cut_replies", "tool_errors", "trimmed_prompts", "overflows"]
_FAULTS += ["repaired_replies", "loops", "dropped_turns"]
_TRUNCATED = (
    "The server truncated {} prompts: its token count stopped growing while the conversation grew. "
    "These answers may be wrong: raise its context"
)


def label(text: str, style: str = "") -> Text:
    text = " ".join(printable(text).split())
    return Text(text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…", style)


@contextmanager
def while_read() -> Iterator[None]:
    """End the block quietly once the reader of stdout, such as `head`, has seen enough."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # The flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def setup_line(format: str | None, protocol: str, runner: str | None = None) -> str:
    parts = [f"{format} format" if format else "", "its own protocol" if protocol == "own" else "the Finish protocol"]
    return "Model: " + ", ".join(filter(None, [*parts, runner and f"runner: {runner}"]))


def solved_share(summary: dict[str, Any]) -> str:
    """Only a query that expects something can be solved or not."""
    solved, checked = summary["solved"], summary["checked"]
    return f"{solved} of {checked} solved" + (" (the others expect nothing)" if checked < summary["queries"] else "")


def print_summary(run: Run, *, as_json: bool) -> None:
    """For people on stderr, and with `as_json` for programs on stdout."""
    s = run.summary
    outcomes = [f"{s[name]} {name}" for name in ("answered", "unanswered", "failed", "missing") if s[name]]
    outcomes += [solved_share(s)] if s["checked"] else []
    outcomes += [f"{s['resumed']} from an earlier run"] if s["resumed"] else []
    noted = [f"{s['malformed']} malformed", *(f"{s[n]} {n.replace('_', ' ')}" for n in _FAULTS if s[n])]
    noted += [f"{s['irreversible_calls']} irreversible"] if s["irreversible_calls"] else []
    noted += [f"{s['simulated_replies']} simulated replies"] if s["simulated_replies"] else []
    scores = [
        f"{name.replace('_', ' ')} " + format(mean, ".2f" if name in ("step_ratio", "value") else ".0%")
        for name, mean in (s["scores"] or {}).items()
        if mean is not None
    ]
    lines = [
        f"{s['queries']} queries in {s['seconds']:.0f} s: {', '.join(outcomes)}",
        *(["The search saw each task's check, so these are data to train on and no test score"] * s["sees_check"]),
        setup_line(s["format"], s["protocol"], s["runner"]),
        *([f"Scores: {', '.join(scores)}"] if scores else []),
        f"{s['model_calls']} model calls, {s['tool_calls']} tool calls: {', '.join(noted)}",
        f"{s['prompt_tokens']:,} prompt tokens ({s['cached_share']:.0%} from cache), "
        f"{s['completion_tokens']:,} generated",
        *([_TRUNCATED.format(s["truncated_prompts"])] if s["truncated_prompts"] else []),
        *(f"{count} failed: {cause}" for cause, count in s["errors"].items()),
        *(
            f"In doubt, so check whether it took effect: query {call['query_id']} called {call['name']} "
            f"{json.dumps(call['arguments'], ensure_ascii=False)[:_MAX_LABEL]}"
            for call in s["in_doubt"]
        ),
        *(["The run stopped early, since no query succeeded"] if s["missing"] and s["failed"] else []),
        f"Results: {run.folder}" + ("" if run.ok else " (the same command retries the rest)"),
    ]
    note(*lines)
    if as_json:
        print(json.dumps(s))


def answer_tree(trajectory: Trajectory) -> Tree:
    """A search's tree, with one branch for each thought and each call."""
    branches: dict[int | None, Tree] = {None: Tree(label(trajectory.query, "bold"))}
    for row in trajectory.rows(None):
        branch = branches[row.parent]
        if row.thought is not None:
            branch = branch.add(label(row.thought, "italic"))
        if row.name is not None:
            text = label(f"{row.name} {row.arguments}", "red" if row.pruned else "cyan")
            seen = Text("\n") + label(f"→ {'(simulated) ' * row.simulated}{row.observation}", "dim")
            branch = branch.add(text if row.name == FINISH else text + seen)
        branches[row.id] = branch if row.user is None else branch.add(label(row.user, "bold"))
    return branches[None]
