"""Pass-rate and preference files: take statuses from them, and write an evaluation's as such files."""

from collections.abc import Iterator

from engine.core.errors import InputError
from engine.core.folder import Folder, below
from engine.evaluation.field import Field
from engine.evaluation.grading import Grades, Key
from engine.evaluation.votes import preference, tooleval_chance
from engine.toolbench.converted import Answer, expecting
from engine.toolbench.verdict_files import (
    OUTAGE,
    Votes,
    pass_rate_files,
    preference_files,
    read_results,
    read_votes,
    step_texts,
)

_NO_ANSWER = Answer(query="", tools=[], method="", finish="", turns=())


def stem(subset: str, *runs: str, repeat: int = 0) -> str:
    return "_".join((subset, *runs, *([f"repeat{repeat}"] if repeat else [])))


def read_stored(folder: str, field: Field) -> tuple[dict[Key, Votes], list[str]]:
    """The votes in `<folder>/<run>/<subset>_<run>.json`, or directly in the folder, and warnings."""
    stored: dict[Key, Votes] = {}
    warnings, found = [], False
    for run, subsets in field.runs.items():
        for subset, repeat, part in ((s, i, part) for s, parts in subsets.items() for i, part in enumerate(parts)):
            name = f"{stem(subset, run, repeat=repeat)}.json"
            places = (below(folder, run), folder)
            path = next((below(place, name) for place in places if name in Folder(place).sizes()), None)
            if path is None:
                warnings.append(f"{folder}: there is no {name}, so those answers go to the judge.")
                continue
            found, stale = True, 0
            for key, entry in read_results(path).items():
                with expecting(f"{path}: query {key}", "a pass-rate result"):
                    votes = read_votes(entry)
                if not votes.outage and key in part.attempts and (answer := part.attempts[key].answer):
                    if answer.calls and votes.final_step not in (None, step_texts(answer)[1]):
                        stale += 1
                    else:
                        stored[run, subset, repeat, key] = votes
            if stale:
                warnings.append(f"{path}: {stale} verdicts are about other answers than the run's, and are not used.")
    if field.runs and not found:
        raise InputError(f"{folder}: it holds no <subset>_<run>.json for {', '.join(field.runs)}")
    return stored, warnings


def pass_rates(field: Field, grades: Grades, run: str, *, compat: bool) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content."""
    for subset, parts in field.runs[run].items():
        for repeat in range(len(parts)):
            marks = {key: grades[subset, key][run][repeat] for key in field.test_ids[subset]}
            graded: dict[str, tuple[Answer, Votes]] = {}
            for key, mark in marks.items():
                if mark.attempt.answer and mark.votes:
                    graded[key] = mark.attempt.answer, mark.votes
                elif mark.outcome == "failed":
                    graded[key] = _NO_ANSWER, OUTAGE
            chances = {key: tooleval_chance(votes) for key, (_, votes) in graded.items()} if compat else None
            yield from _both(stem(subset, run, repeat=repeat), pass_rate_files(run, graded, chances))


def preferences(field: Field, grades: Grades, reference: str, run: str) -> Iterator[tuple[str, bytes]]:
    for subset, parts in field.runs[run].items():
        for repeat in range(len(parts)):
            compared = {}
            for key in field.test_ids[subset]:
                runs = grades[subset, key]
                if ballot := runs[run][repeat].ballot:
                    theirs = runs[reference][repeat % len(runs[reference])]
                    compared[key] = (
                        theirs.attempt.answer,
                        runs[run][repeat].attempt.answer,
                        ballot,
                        preference(ballot),
                    )
            if compared:
                yield from _both(
                    stem(subset, reference, run, repeat=repeat), preference_files(reference, run, compared)
                )


def _both(name: str, files: tuple[bytes, bytes]) -> Iterator[tuple[str, bytes]]:
    return zip((f"{name}.json", f"{name}.csv"), files, strict=True)
