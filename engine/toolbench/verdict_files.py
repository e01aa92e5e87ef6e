"""The result files of ToolEval and StableToolBench: pass rate, preference and FAC.

Ours hold the same fields, and beside them the judge's identity and every round's vote.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, expecting
from engine.core.literals import Json, read_literal
from engine.core.tables import read_sheet, write_sheet
from engine.toolbench.converted import Answer, read_keyed
from engine.toolbench.subsets import query_id

FORMAT_VERSION = 1
SOLVED, UNSURE, UNSOLVED = STATUSES = ("Solved", "Unsure", "Unsolved")
SOLVABLE, UNSOLVABLE = "Solvable", "Unsolvable"
TASK_STATUSES = (SOLVABLE, UNSURE, UNSOLVABLE)
JUDGE_ERROR = "JudgeError"

_OURS = "toolgrove"
_ROUND = re.compile(r"round_\d+")
_LABELS = {"1": (1, 0), "2": (0, 1), "3": (0, 0)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Votes:
    """One answer's status in each round, which is `JUDGE_ERROR` where the judge gave none.

    `solvable` is the task's, in the same rounds, if that was asked. `passed` is ToolEval's own tally, coins and
    all. `judge` is None in upstream's files. With `outage`, the run itself met one, and there was no answer.
    """

    statuses: tuple[str, ...]
    solvable: tuple[str, ...] = ()
    passed: bool | None = None
    reason: str = ""
    judge: str | None = None
    final_step: str | None = None
    outage: bool = False


OUTAGE = Votes(statuses=(JUDGE_ERROR,), outage=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ballot:
    """The rounds of one comparison: the candidate's share of each vote, or None where the judge gave none."""

    shares: tuple[float | None, ...]
    judged: int = 0
    flipped: int = 0
    judge: str | None = None


def read_results(path: str | Path) -> dict[str, Json]:
    """The entries of any of these files, by query id. FAC's rows have no ids, and are keyed by their place."""
    if Path(str(path).partition("?")[0]).suffix.lower() not in (".csv", ".tsv"):
        entries = read_keyed(path)
    else:
        entries = {}
        for place, cells in read_sheet(path, "query_id", "evaluation"):
            key = query_id(cells["query_id"], place) if "query_id" in cells else place
            if entries.setdefault(key, cells) != cells:
                raise InputError(f"{place}: query {key} appears twice, with different values")
    for key, entry in entries.items():
        with expecting(f"{path}: query {key}", "a result"):
            if (version := entry.get(_OURS, {}).get("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise InputError(f"{path}: result format {version} needs a later release")
    return entries


def judge_of(entry: Json) -> str | None:
    return entry.get(_OURS, {}).get("judge")


def read_votes(entry: Json) -> Votes:
    ours = entry.get(_OURS, {})
    stated = ours.get("statuses") or entry["is_solved"]
    if isinstance(stated, str) and stated.startswith("{"):
        stated = read_literal(stated)
    if isinstance(stated, dict):
        stated = [stated[number] for number in sorted(stated, key=int)]
    statuses = tuple(_status(s, STATUSES) for s in (stated if isinstance(stated, list) else [stated]))
    task = entry.get("task_solvable", entry.get("solvable"))
    solvable = ours.get("solvable", [task] * len(statuses) if task else ())
    passed = None
    if "passed" in entry and not ours:
        passed = float(entry["passed"]) >= float(entry["failed"])
    elif "pass_rate_label" in entry:
        passed = entry["pass_rate_label"] == "passed"
    return Votes(
        statuses=statuses or (JUDGE_ERROR,),
        solvable=tuple(_status(status, TASK_STATUSES) for status in solvable),
        passed=passed,
        reason=str(ours.get("reason") or entry.get("reason") or ""),
        judge=judge_of(entry),
        final_step=entry.get("final_step"),
        outage=bool(ours.get("outage")),
    )


def _status(value: Any, known: Sequence[str]) -> str:
    word = str(value).strip().lower().removeprefix("answerstatus.").removeprefix("taskstatus.").capitalize()
    return word if word in known else JUDGE_ERROR


def is_preference(entry: Json) -> bool:
    return "preference_label" in entry or any(map(_ROUND.fullmatch, entry))


def contestants(path: str | Path, entry: Json) -> tuple[str, str]:
    """The reference and the candidate, in the order of the file's name, or else of its keys."""
    if "preference_label" in entry:
        return entry["ref_model"], entry["output_model"]
    first, second = (key for key in entry if key not in (_OURS, "query_id") and not _ROUND.fullmatch(key))
    stem = Path(path).stem
    swapped = stem.endswith(f"_{second}_{first}") and not stem.endswith(f"_{first}_{second}")
    return (second, first) if swapped else (first, second)


def read_ballot(entry: Json, reference: str, candidate: str) -> Ballot:
    if ours := entry.get(_OURS):
        shares = tuple(None if share is None else float(share) for share in ours["shares"])
        return Ballot(shares=shares, judged=int(ours["judged"]), flipped=int(ours["flipped"]), judge=ours["judge"])
    if "preference_label" in entry:
        if not entry["preference_label"]:
            return Ballot(shares=(None,))
        against, favour = _LABELS[entry["preference_label"]]
        return Ballot(shares=((1 + favour - against) / 2,))
    against, favour = entry[reference], entry[candidate]
    total = float(against) + float(favour)
    if not (0 <= float(favour) <= total <= 10_000):
        raise ValueError("votes are counts")
    rounds = [value for key, value in entry.items() if _ROUND.fullmatch(key)]
    cast = (float(favour) / total,) * math.ceil(total) if total else (0.5,) * rounds.count("complete")
    return Ballot(shares=cast + (None,) * sum(value != "complete" for value in rounds))


def read_fac(entry: Json) -> str:
    if "final_answer" in entry and not str(entry["final_answer"]).strip():
        return UNSOLVED
    reply = str(entry["evaluation"]).lower()
    return UNSOLVED if "unsolved" in reply else SOLVED if "solved" in reply else JUDGE_ERROR


def step_texts(answer: Answer | None) -> tuple[str, str]:
    """`answer_steps` and `final_step`."""
    messages = [call.message for call in answer.calls] if answer else []
    steps = "\n".join(f"Step {number}: {message}" for number, message in enumerate(messages, 1))
    return steps, f"Final step: {messages[-1]}" if messages else ""


def pass_rate_files(
    model: str, graded: Mapping[str, tuple[Answer, Votes]], chances: Mapping[str, float | None] | None = None
) -> tuple[bytes, bytes]:
    """The JSON and the CSV: StableToolBench's, or with each query's `chances` of passing, ToolEval's."""
    header = ["query", "available_tools", "model_intermediate_steps", "model_final_step", "model", "query_id"]
    header.append("is_solved")
    if chances is not None:
        header = [header[0], "solvable", *header[1:], "pass_rate_label", "reason", "not_hallucinate"]
    entries, rows = {}, []
    for key, (answer, votes) in graded.items():
        steps, last = step_texts(answer)
        entry: Json = {"query": answer.query, "tool_names": answer.tool_names}
        entry |= {"answer_steps": steps, "final_step": last}
        row = [answer.query, answer.tool_names, steps, last, model, key]
        if chances is None:
            entry["is_solved"] = {number: f"AnswerStatus.{status}" for number, status in enumerate(votes.statuses)}
            row.append(entry["is_solved"])
        else:
            chance, rounds = chances[key], len(votes.statuses)
            entry |= {
                "is_solved": f"AnswerStatus.{max(votes.statuses, key=votes.statuses.count)}",
                "task_solvable": f"TaskStatus.{max(votes.solvable, key=votes.solvable.count, default=UNSURE)}",
                "passed": 0 if chance is None else _count(rounds * chance),
                "failed": 0 if chance is None else _count(rounds * (1 - chance)),
                "reason": votes.reason,
                "not_hallucinate": not answer.invented_calls,
            }
            label = "" if chance is None else "passed" if chance >= 0.5 else "failed"
            row.insert(1, entry["task_solvable"])
            row += [entry["is_solved"], label, votes.reason, entry["not_hallucinate"]]
        ours = {"judge": votes.judge, "statuses": votes.statuses, "solvable": votes.solvable, "reason": votes.reason}
        entries[key] = entry | {
            _OURS: {"version": FORMAT_VERSION, **ours, **({"outage": True} if votes.outage else {})}
        }
        rows.append(row)
    return _encode(entries), write_sheet(header, rows, "\t")


def preference_files(
    reference: str, candidate: str, compared: Mapping[str, tuple[Answer | None, Answer | None, Ballot, str]]
) -> tuple[bytes, bytes]:
    """`compared` holds the reference's answer, the candidate's, the ballot, and win, tie, loss or undecided."""
    header = ["query", "available_tools"]
    header += [f"{side}_model_{part}" for side in ("ref", "output") for part in ("intermediate_steps", "final_step")]
    header += ["preference_label", "query_id", "ref_model", "output_model"]
    entries, rows = {}, []
    for key, (theirs, ours, ballot, preference) in compared.items():
        cast = [share for share in ballot.shares if share is not None]
        details = {"judge": ballot.judge, "shares": ballot.shares, "judged": ballot.judged, "flipped": ballot.flipped}
        entries[key] = {
            reference: _count(len(cast) - sum(cast)),
            candidate: _count(sum(cast)),
            **{f"round_{i}": "incomplete" if share is None else "complete" for i, share in enumerate(ballot.shares)},
            _OURS: {"version": FORMAT_VERSION, **details},
        }
        either = theirs or ours
        task = (either.query, either.tool_names) if either else ("", [])
        label = {"loss": 1, "win": 2, "tie": 3}.get(preference)
        rows.append([*task, *step_texts(theirs), *step_texts(ours), label, key, reference, candidate])
    return _encode(entries), write_sheet(header, rows, "\t")


def _count(votes: float) -> float:
    return int(votes) if float(votes).is_integer() else votes


def _encode(entries: Json) -> bytes:
    return json.dumps(entries, indent=4).encode()
