"""Pass-rate and preference files: write an evaluation's, take statuses from them, and score them offline."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from engine.core.errors import InputError, expecting
from engine.core.folder import Folder, below
from engine.core.literals import Json
from engine.evaluation import stats
from engine.evaluation.board import UNRECORDED
from engine.evaluation.grading import Grades, Key
from engine.evaluation.results import FORMAT_VERSION
from engine.evaluation.run_set import RunSet
from engine.evaluation.stats import PASSED, WON, WON_OUTRIGHT, preference, soft_spread, tally, tooleval_chance
from engine.toolbench import verdict_files
from engine.toolbench.converted import Answer
from engine.toolbench.subsets import read_test_ids
from engine.toolbench.verdict_files import Ballot, Votes

_NO_ANSWER = Answer(query="", tools=[], method="", finish="", turns=())
T = TypeVar("T")


def stem(subset: str, *runs: str, repeat: int = 0) -> str:
    return "_".join((subset, *runs, *([f"repeat{repeat}"] if repeat else [])))


def read_stored(folder: str, run_set: RunSet) -> tuple[dict[Key, Votes], list[str]]:
    """The votes in `<folder>/<run>/<subset>_<run>.json`, or directly in the folder, and warnings."""
    stored: dict[Key, Votes] = {}
    warnings, found = [], False
    for run, subsets in run_set.runs.items():
        for subset, repeat, part in ((s, i, part) for s, parts in subsets.items() for i, part in enumerate(parts)):
            name = f"{stem(subset, run, repeat=repeat)}.json"
            places = (below(folder, run), folder)
            path = next((below(place, name) for place in places if name in Folder(place).sizes()), None)
            if path is None:
                warnings.append(f"{folder}: there is no {name}, so those answers go to the judge.")
                continue
            found, stale = True, 0
            for key, entry in verdict_files.read_results(path).items():
                with expecting(f"{path}: query {key}", "a pass-rate result"):
                    votes = verdict_files.read_votes(entry)
                if not votes.outage and key in part.attempts and (answer := part.attempts[key].answer):
                    if answer.calls and votes.final_step not in (None, verdict_files.step_texts(answer)[1]):
                        stale += 1
                    else:
                        stored[run, subset, repeat, key] = votes
            if stale:
                warnings.append(f"{path}: {stale} verdicts are about other answers than the run's, and are not used.")
    if run_set.runs and not found:
        raise InputError(f"{folder}: it holds no <subset>_<run>.json for {', '.join(run_set.runs)}")
    return stored, warnings


def pass_rates(run_set: RunSet, grades: Grades, run: str, *, compat: bool) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content."""
    for subset, parts in run_set.runs[run].items():
        for repeat in range(len(parts)):
            marks = {key: grades[subset, key][run][repeat] for key in run_set.test_ids[subset]}
            graded: dict[str, tuple[Answer, Votes]] = {}
            for key, mark in marks.items():
                if mark.attempt.answer and mark.votes:
                    graded[key] = mark.attempt.answer, mark.votes
                elif mark.outcome == "failed":
                    graded[key] = _NO_ANSWER, verdict_files.OUTAGE
            chances = {key: tooleval_chance(votes) for key, (_, votes) in graded.items()} if compat else None
            yield from _both(stem(subset, run, repeat=repeat), verdict_files.pass_rate_files(run, graded, chances))


def preferences(run_set: RunSet, grades: Grades, reference: str, run: str) -> Iterator[tuple[str, bytes]]:
    for subset, parts in run_set.runs[run].items():
        for repeat in range(len(parts)):
            compared = {}
            for key in run_set.test_ids[subset]:
                runs = grades[subset, key]
                if ballot := runs[run][repeat].ballot:
                    theirs, ours = runs[reference][repeat % len(runs[reference])], runs[run][repeat]
                    compared[key] = theirs.attempt.answer, ours.attempt.answer, ballot, preference(ballot)
            if compared:
                yield from _both(
                    stem(subset, reference, run, repeat=repeat),
                    verdict_files.preference_files(reference, run, compared),
                )


def _both(name: str, files: tuple[bytes, bytes]) -> Iterator[tuple[str, bytes]]:
    return zip((f"{name}.json", f"{name}.csv"), files, strict=True)


def rescore(path: str, test_ids: str | None = None) -> Json:
    """Rates are percentages of the test set, to one decimal, and None where judge errors leave them unknown."""
    entries = verdict_files.read_results(path)
    ids = _test_ids(path, test_ids) if test_ids else list(entries)
    if not ids:
        raise InputError(f"{path}: there are no verdicts")
    first = next(iter(entries.values()), {})
    fac = "evaluation" in first
    if fac and "query_id" not in first:
        if len(entries) > len(ids):
            raise InputError(f"{path}: it has {len(entries)} rows without ids, and the test set {len(ids)} queries")
        entries = dict(zip(ids, entries.values(), strict=False))
    kept = {key: entries[key] for key in ids if key in entries}
    missing = len(ids) - len(kept)

    def each(read: Callable[[Json], T], kind: str) -> list[T]:
        values = []
        for key, entry in (kept or entries).items():
            with expecting(f"{path}: query {key}", kind):
                values.append(read(entry))
        return values if kept else []

    warnings = [] if test_ids else ["Only the file's queries are counted. Pass --test_ids to count the rest."]
    if verdict_files.is_preference(first):
        with expecting(path, "a preference result"):
            names = verdict_files.contestants(path, first)
        ballots = each(lambda entry: verdict_files.read_ballot(entry, *names), "a preference result")
        if "ref_model" not in first and not Path(path).stem.endswith("_".join(names)):
            warnings.append(f"The file's name does not show the reference, so its first key, {names[0]}, is taken.")
        body = {"reference": names[0], "run": names[1], **_preferences(ballots, missing)}
    elif fac:
        votes = each(lambda entry: Votes(statuses=(verdict_files.read_fac(entry),)), "a FAC result")
        body = _passes(votes, missing)
        body["fac"] = body["pass_rate"]
    else:
        votes = each(verdict_files.read_votes, "a pass-rate result")
        body = _passes(votes, missing) | _upstream_rates(votes, missing)

    judges = sorted({judge for entry in kept.values() if (judge := verdict_files.judge_of(entry))})
    if extra := len(entries) - len(kept):
        warnings.append(f"{extra} of the file's queries are not in the test set, and are left out.")
    if len(judges) > 1:
        warnings.append("The verdicts come from different judges.")
    head = {"toolgrove_score": FORMAT_VERSION, "queries": len(ids)}
    return head | body | {"judge": ", ".join(judges) or UNRECORDED, "warnings": warnings}


def _test_ids(path: str, location: str) -> list[str]:
    """In a folder, the file of the subset that the result file's name starts with."""
    if not Path(location).is_dir():
        return read_test_ids(location)
    files = [file for file in Path(location).glob("*.json") if f"{Path(path).stem}_".startswith(f"{file.stem}_")]
    if not files:
        raise InputError(f"{location}: it holds no <subset>.json for {Path(path).name}")
    return read_test_ids(max(files, key=lambda file: len(file.stem)))


def _rate(name: str, scores: Iterable[float | None], missing: int) -> Json:
    scores = list(scores)
    rate = stats.floor_rate([[[score] for score in (*scores, *[0.0] * missing)]]) if scores or missing else None
    value, low, high = (round(number, 1) for number in asdict(rate).values()) if rate else (None, None, None)
    return {name: value, f"{name}_interval": rate and [low, high], f"{name}_is_floor": bool(rate) and None in scores}


def _passes(votes: list[Votes], missing: int) -> Json:
    outcomes = list(map(stats.outcome, votes))
    counts = asdict(tally(outcomes)) | {"missing": missing}
    return _rate("pass_rate", (PASSED[result] for result in outcomes), missing) | counts


def _upstream_rates(votes: list[Votes], missing: int) -> Json:
    rates = _rate("sopr", map(stats.soft_score, votes), missing)
    rates["sopr_std"] = None if rates["sopr"] is None else round(soft_spread(votes, len(votes) + missing), 1)
    if any(vote.solvable or vote.passed is not None for vote in votes):
        rates |= _rate("tooleval_pass_rate", map(tooleval_chance, votes), missing)
    return rates


def _preferences(ballots: list[Ballot], missing: int) -> Json:
    """A query that only one run attempted is left out."""
    results = list(map(preference, ballots))
    counts, judged = Counter(results), sum(ballot.judged for ballot in ballots)
    rates = _rate("win_rate", (WON[result] for result in results), 0)
    return {
        **rates,
        **_rate("sowr", (WON_OUTRIGHT[result] for result in results), 0),
        "tie_rate": None if rates["win_rate"] is None else round(100 * counts["tie"] / len(results), 1),
        "flip_rate": round(100 * sum(ballot.flipped for ballot in ballots) / judged, 1) if judged else None,
        "wins": counts["win"],
        "ties": counts["tie"],
        "losses": counts["loss"],
        "undecided": counts["undecided"],
        "missing": missing,
    }
