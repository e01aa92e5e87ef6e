"""Read the attempts of runs, from trajectories or ToolBench's files, and lay them over the test set of each subset."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from engine.core.concurrency import for_each, run_to_end
from engine.core.errors import InputError, one_line
from engine.core.files import read_records
from engine.core.folder import Folder, below
from engine.core.literals import Json
from engine.core.plugins import require_plugin
from engine.core.stores import Entry
from engine.core.tools import FINISH, Code, ToolSpec
from engine.core.trajectory import Score, Trajectory, TreeRow
from engine.execution import DEFAULT_IN_FLIGHT
from engine.inference.plan import SEES_CHECK
from engine.inference.reading import StoredRun, find_runs
from engine.inference.run_folder import CUT_SHORT, QUERIES, RECORDS, TRAJECTORIES, RunFolder
from engine.tasks.scorers import apply_scorer
from engine.tasks.scoring import CHECKS
from engine.toolbench.converted import Answer, convert, import_converted, read_converted
from engine.toolbench.subsets import SUBSETS, id_order, in_order, listed_ids

WHOLE = "all"
_NAMED = re.compile(r"([^=/\\]+)=(.+)", re.DOTALL)
_NAME = re.compile(r'[^./\\<>:"|?*][^/\\<>:"|?*]{0,99}')


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """Only one that is `present` has an `answer`.

    `solved` and `checks` are the scores from the run, and `reason` is its scorer's. `counts` has whichever of a
    record's counts are known, and beside them `tokens`, and `calls` for all that the model made,
    refused ones and Finish included. `about` is what the tree view shows around the `tree`.
    """

    status: Literal["present", "missing", "failed"] = "present"
    query: str = ""
    answer: Answer | None = None
    stop: str | None = None
    error: str | None = None
    reason: str | None = None
    solved: bool | None = None
    checks: Mapping[str, bool | float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    seconds: float | None = None
    tree: tuple[TreeRow, ...] = ()
    about: Json = field(default_factory=dict)
    gave_up: bool = False


MISSING = Attempt(status="missing")
_UNREACHED = Attempt(status="failed", error="outages stopped the run before this query")
#: By folder and query id, an attempt with the files that it was read from.
Known = dict[tuple[str, str], tuple[list[Entry | None], Attempt]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """One subset of a run, once. `owner` is the name that the run takes if it is given none.

    `listed` says that `attempts` has every query that was meant to run, and not only those with a file.
    `trajectory` reads the whole tree of an attempt that is present.
    """

    place: str
    owner: str
    subset: str
    attempts: dict[str, Attempt]
    trajectory: Callable[[str], Trajectory]
    listed: bool = False
    method: str | None = None
    model: str | None = None
    guide: str | None = None


def _names(path: Path, name: str, alone: bool) -> tuple[str, str]:
    """The owner and the subset."""
    return (name, WHOLE) if alone and name not in SUBSETS else (path.parent.name, name)


def attempt_of(trajectory: Trajectory, answer: Answer | None = None) -> Attempt:
    """`answer` is the path to judge, where a file of converted answers has given it."""
    answer, path = answer or convert(trajectory), trajectory.main_path()
    calls = [call.name for node in trajectory.nodes for call, _ in node.calls]
    counts = {"calls": len(calls), "tool_calls": len(calls) - calls.count(FINISH)} | _with_tokens(trajectory.counts)
    score = trajectory.score or Score()
    # A scorer may keep all that it expects in the setup.
    expected = {name: value for name, value in trajectory.expected.items() if name != "setup"} or trajectory.expected
    about = {"stop": trajectory.stop, "expected": expected, "tools": list(map(_outline, trajectory.tools))}
    about |= {"state": trajectory.state} if "state" in expected or score.value is not None else {}
    return Attempt(
        query=answer.query,
        answer=answer,
        stop=trajectory.stop,
        reason=score.reason,
        solved=trajectory.solved,
        checks={name: value for name in (*CHECKS, "value") if (value := getattr(score, name)) is not None},
        counts=counts,
        seconds=trajectory.seconds,
        tree=tuple(trajectory.rows(path[-1] if path else None)),
        # A browser reads no NaN.
        about=json.loads(json.dumps(about), parse_constant=str),
        gave_up=answer.gave_up or any(node.code == Code.GAVE_UP for node in path),
    )


def _outline(tool: ToolSpec) -> Json:
    """The view shows only the names of the parameters, and each attempt has its own copy."""
    return tool.schema() | {"parameters": {"properties": dict.fromkeys(tool.parameters.get("properties") or ())}}


def _with_tokens(counts: dict[str, int]) -> dict[str, int]:
    """A model that reports no usage leaves zeros, which are not known counts."""
    if total := counts.get("tokens") or counts.get("prompt_tokens", 0) + counts.get("completion_tokens", 0):
        return counts | {"tokens": total}
    return {name: count for name, count in counts.items() if not name.endswith("tokens")}


def read_parts(location: str, method: str | None = None, known: Known | None = None) -> list[Part]:
    """`location` is one subset, as a folder or a file, or a folder of either.

    An attempt that is `known` is read again only if its files have changed, and the others are added.
    """
    if "://" not in location and not (path := Path(location).expanduser()).is_dir():
        if not path.exists():
            raise InputError(f"{location}: no such file or folder")
        return [_file(path.absolute(), alone=True)]
    if part := read_run(location, method, known=known):
        return [part]
    folder = Folder(location)
    entries = sorted((each.base_name, each.is_file) for each in folder.entries() if not each.base_name.startswith("."))
    runs = (read_run(below(location, n), method, alone=False, known=known) for n, is_file in entries if not is_file)
    if not (parts := list(filter(None, runs))) and folder.local:
        parts = [_file(Path(folder.name, n), alone=False) for n, is_file in entries if is_file and n.endswith(".json")]
    if not parts:
        raise InputError(f"{folder.name}: it holds no run, no answer files and no converted answers")
    return parts


def _file(path: Path, *, alone: bool) -> Part:
    """Converted answers, or one answer file."""
    owner, subset = _names(path, path.stem, alone)
    if isinstance(first := next(read_records(path), None), dict) and "answer_generation" in first:
        key, _, method = path.stem.partition("_")
        run = StoredRun(RunFolder(str(path.parent)), method, {key: path.name})
        return replace(_part(run, path.parent.name, WHOLE, {}), place=str(path))
    answers = read_converted(path)
    trajectories = {key: import_converted(answer) for key, answer in answers.items()}
    attempts = {key: attempt_of(trajectories[key], answer) for key, answer in answers.items()}
    return Part(place=str(path), owner=owner, subset=subset, attempts=attempts, trajectory=trajectories.__getitem__)


def read_run(location: str, wanted: str | None, *, alone: bool = True, known: Known | None = None) -> Part | None:
    """None if the folder holds no run. `wanted` may be part of a method, but `CoT@1` is not `CoT@10`."""
    if not (runs := find_runs(location, wanted)):
        return None
    chosen = [run for run in runs if run.settings or run.method == wanted]
    if len(chosen := chosen or [run for run in runs if (wanted or "") in run.method]) != 1:
        methods = ", ".join(run.method for run in runs)
        raise InputError(f"{runs[0].folder.name}: it holds answers of {methods}; choose one with --method")
    path, task = Path(chosen[0].folder.name), chosen[0].settings.get("task")
    owner, subset = _names(path, path.name, alone)
    subset = re.sub(r"[^\w.-]+", "_", str(task)) if task else subset
    return _part(chosen[0], owner, subset, {} if known is None else known)


def _part(run: StoredRun, owner: str, subset: str, known: Known) -> Part:
    folder, queries = run.folder, run.folder.load(QUERIES) if run.settings else {}
    places = ("", TRAJECTORIES, RECORDS) if run.settings else ("",)
    files = {os.path.join(place, each.base_name): each for place in places for each in folder.entries(place)}

    def attempt(key: str) -> Attempt:
        stamps = [files.get(run.files.get(key, "")), files.get(f"{RECORDS}/{key}.json")]
        if (kept := known.get((folder.name, key))) is None or kept[0] != stamps:
            fresh = attempt_of(run.trajectory(key)) if key in run.files else _unanswered(folder, key)
            kept = known[folder.name, key] = stamps, fresh
        return kept[1]

    attempts = dict.fromkeys(queries.get("query_ids", ()), _UNREACHED if queries.get(CUT_SHORT) else MISSING)
    tried = [*run.files, *(folder.ids_in(RECORDS) - run.files.keys() if run.settings else ())]
    attempts |= zip(tried, folder.each(attempt, tried), strict=True)
    return Part(
        place=folder.name,
        owner=owner,
        subset=subset,
        attempts={key: attempts[key] for key in sorted(attempts, key=id_order)},
        trajectory=run.trajectory,
        listed=bool(queries),
        method=run.method,
        model=run.settings.get("model"),
        guide=run.settings.get("guide"),
    )


def _unanswered(folder: RunFolder, key: str) -> Attempt:
    if not (record := folder.record(key)):
        raise InputError(f"{folder.name}/{RECORDS}/{key}.json: not a record")
    if record.status != "failed":
        return MISSING
    counts, about = _with_tokens(asdict(record.counts)), {"in_doubt": record.in_doubt}
    return Attempt(status="failed", query=record.query, error=record.error, counts=counts, about=about)


@dataclass(frozen=True, slots=True)
class RunSet:
    """`runs` maps a name to its subsets, and each of those to its repeats."""

    runs: dict[str, dict[str, list[Part]]]
    test_ids: dict[str, list[str]]
    warnings: list[str]

    def attempts(self, subset: str, query_id: str) -> dict[str, list[Attempt]]:
        """For each run that has the subset, one attempt for each repeat."""
        parts = {name: subsets[subset] for name, subsets in self.runs.items() if subset in subsets}
        return {name: [part.attempts.get(query_id, MISSING) for part in repeats] for name, repeats in parts.items()}

    def queries(self) -> list[tuple[str, str]]:
        return [(subset, query_id) for subset, ids in self.test_ids.items() for query_id in ids]


def rescored(run_set: RunSet, name: str) -> RunSet:
    """The runs with each trajectory scored anew. Their folders stay as they are. A scorer's error is no verdict."""
    scorer = require_plugin("scorers", name).make("score")

    async def again(part: Part) -> Part:
        attempts = dict(refuse_guided(part, name).attempts)

        async def one(key: str) -> None:
            try:
                await apply_scorer(scorer, trajectory := await asyncio.to_thread(part.trajectory, key))
                attempts[key] = attempt_of(trajectory, attempts[key].answer)
            except Exception as error:
                cause = f"the scorer failed: {one_line(error)}"
                attempts[key] = Attempt(status="failed", query=attempts[key].query, error=cause)

        await for_each(one, [key for key, attempt in attempts.items() if attempt.answer], DEFAULT_IN_FLIGHT)
        return replace(part, attempts=attempts)

    runs = {
        run: {subset: [run_to_end(again(part)) for part in parts] for subset, parts in subsets.items()}
        for run, subsets in run_set.runs.items()
    }
    return replace(run_set, runs=runs)


def refuse_guided(part: Part, scorer: str = "") -> Part:
    if (part.method or "").endswith(SEES_CHECK) or part.guide == os.path.basename(scorer):
        raise InputError(
            f"{part.place}: its search saw each task's check, so it is data to train on and has no test score"
        )
    return part


def split_name(run: str | os.PathLike[str]) -> tuple[str | None, str]:
    """`NAME=PATH` or `PATH`. A path that exists is taken whole, since sweeps put `=` in their folders' names."""
    text = os.fspath(run)
    named = None if os.path.exists(text) else _NAMED.fullmatch(text)
    return (named[1], named[2]) if named else (None, text)


def read_runs(
    runs: Sequence[tuple[str | None, str]], test_ids: str | None, method: str | None = None, *, by_stem: bool = False
) -> RunSet:
    """Paths of one name make one run: of several subsets, or where the subset is the same, of repeats.

    With `by_stem`, a file's name is its subset, whether or not it is one of the six.
    """
    grouped: dict[str, dict[str, list[Part]]] = {}
    places: set[tuple[str, str]] = set()
    for given, location in runs:
        for part in map(refuse_guided, read_parts(location, method)):
            name = given or part.owner
            part = replace(part, subset=Path(location).stem) if by_stem else part
            if not (_NAME.fullmatch(name) and name.isprintable()):
                raise InputError(f"{name!r} cannot name a run, as it cannot be part of a file name; give NAME=PATH")
            subsets = grouped.setdefault(name, {})
            for other in (other for repeats in subsets.values() for other in repeats):
                if (other.method, other.model) != (part.method, part.model):
                    raise InputError(
                        f"{other.place} and {part.place} differ in method or model, so they cannot both be "
                        f"{name}; give each as NAME=PATH"
                    )
                if not given and other.subset == part.subset and Path(other.place).parent != Path(part.place).parent:
                    raise InputError(
                        f"{other.place} and {part.place} would both be named {name}; give each as NAME=PATH, "
                        "with one name for repeats"
                    )
            if (name, part.place) in places:
                raise InputError(f"{part.place} is given twice")
            places.add((name, part.place))
            subsets.setdefault(part.subset, []).append(part)

    names = in_order(subset for subsets in grouped.values() for subset in subsets)
    ids: dict[str, list[str]] = {}
    warnings: list[str] = []
    for subset in names:
        parts = [part for subsets in grouped.values() for part in subsets.get(subset, ())]
        if test_ids:
            ids[subset] = listed_ids(test_ids, subset, only=len(names) == 1)
        else:
            ids[subset] = sorted({key for part in parts for key in part.attempts}, key=id_order)
        if not ids[subset]:
            raise InputError(f"{parts[0].place}: it holds no answers")
        warnings += _doubts(subset, parts, ids[subset], listed=bool(test_ids))
    for name, subsets in grouped.items():
        if lacking := [subset for subset in names if subset not in subsets]:
            warnings.append(f"{name} has no answers for {', '.join(lacking)}, so its mean is over fewer subsets.")
    return RunSet(grouped, ids, warnings)


def _doubts(subset: str, parts: list[Part], ids: list[str], *, listed: bool) -> Iterator[str]:
    if not listed and not any(part.listed for part in parts):
        yield f"{subset}: only the {len(ids)} queries with a file are counted. Pass --test_ids to count the rest."
    for part in parts:
        if extra := len(part.attempts.keys() - set(ids)):
            yield f"{part.place}: {extra} of its queries are not in the test set, and are left out."
    texts = [{a.answer.query.strip() for p in parts if (a := p.attempts.get(key, MISSING)).answer} for key in ids]
    if mixed := sum(len(versions) > 1 for versions in texts):
        yield f"{subset}: {mixed} ids stand for different queries in different runs, so the runs do not compare."
