"""From searched trees, a suite's reference solutions or a data set to a training file, one conversation at a time."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from engine.core.errors import InputError, expecting
from engine.core.literals import dump, encodable
from engine.core.plugins import require_plugin
from engine.core.stores import sync
from engine.core.tables import write_lists
from engine.core.tools import FINISH, GIVE_UP_TOOL
from engine.data.examples import Branches, Examples, Item
from engine.data.exports import Exports, columns
from engine.data.imports import DataSet
from engine.data.plan import plan_rows, run_settings
from engine.data.rows import file_lines
from engine.data.settings import PreprocessSettings
from engine.data.solutions import Dropped, Solution, TreeFolder, reference_solutions
from engine.data.summary import Summary
from engine.inference.sources import named_bindings, plan_tools
from engine.models.settings import ModelSettings
from engine.toolbench.conversations import array_text

_OF_SEARCHES = ("method", "only_passed", "keep_failed", "pass_rate_file", "scorer", "drop_hints", "compat")


def preprocess(
    *, config: str | os.PathLike[str] | None = None, watch: Callable[[Item], None] | None = None, **given: Any
) -> Summary:
    """The keywords are the flags of `toolgrove preprocess`. `watch` sees everything that is written or dropped.

    Raises `InputError`, also if nothing is left to write, and then leaves an earlier file as it was.
    """
    settings = PreprocessSettings.load(given, config)
    _check(settings)
    verdicts = settings.pass_rate_file or [""] * len(settings.tool_data_dir)
    scorer = require_plugin("scorers", settings.scorer).make("score") if settings.scorer else None
    places = zip(settings.tool_data_dir, verdicts, strict=True)
    folders = [TreeFolder(place, settings.method, file, scorer) for place, file in places]
    kind = "pairs" if settings.pairs else "rows"
    solutions: Iterable[Solution | Dropped]
    if settings.data_path:
        run = run_settings(settings)
        tools = [binding.spec for binding in named_bindings(plan_tools(run))]
        data = DataSet(settings.data_path, tools, kind if settings.pairs else None, settings.limit)
        kind, model = data.kind, data.plan(run.part(ModelSettings), own_wording=bool(settings.prompt_pack))
        solutions = data.solutions(model.pack)
    else:
        plan = plan_rows(settings, folders)
        trees = (f.solutions(None if settings.compat and f.protocol == "finish" else plan.pack) for f in folders)
        model, solutions = plan.model, reference_solutions(plan) if plan.suite else chain.from_iterable(trees)
    writer = Examples(model, kind) if settings.layout == "rows" else Exports(model.pack)
    format = writer.header.format if isinstance(writer, Examples) else settings.layout
    summary = Summary(kind, format, "conversations" if settings.data_path else "trees")
    items = (_items(solution, kind, settings, writer, folders) for solution in islice(solutions, settings.limit))
    kept = summary.kept(items, watch)
    with _saving(None if settings.dry_run else settings.output_file) as stream:
        if _is_parquet(settings):
            write_lists(stream, columns(settings.layout, kind), kept)
            return summary
        if isinstance(writer, Exports):
            pieces: Iterable[str] = (f"{dump(record)}\n" for record in kept)
        else:
            pieces = array_text(kept) if settings.compat else file_lines(writer.header, kept)
        stream.writelines(encodable(piece).encode() for piece in pieces)
    return summary


def _is_parquet(settings: PreprocessSettings) -> bool:
    return (settings.output_file or "").lower().endswith(".parquet")


def _check(settings: PreprocessSettings) -> None:
    task, folders, data = settings.task, settings.tool_data_dir, settings.data_path
    if not (task or folders or data):
        raise InputError("give --runs for searched trees, --task for a suite's reference solutions, or --data")
    if data and (task or folders):
        raise InputError("--data cannot be given with --runs or --task; to join them, write those with --layout steps")
    if data and (unused := next((name for name in _OF_SEARCHES if getattr(settings, name)), None)):
        raise InputError(f"--{unused} is for searched trees, and not for --data")
    if task and bool(folders) != settings.pairs:
        raise InputError("with --task, --pairs and --runs go together: the runs give the failed steps")
    if not (settings.output_file or settings.dry_run):
        raise InputError("--output is needed, or else --dry_run")
    if "://" in (settings.output_file or ""):
        raise InputError("--output must be a path, not a URI")
    if _is_parquet(settings) and settings.layout == "rows":
        raise InputError("only --layout messages and --layout steps can be written as Parquet")
    if settings.layout != "rows" and (settings.compat or settings.format != "auto"):
        raise InputError(
            f"--layout {settings.layout} leaves the format to the trainer; leave out --format and --compat"
        )
    if len(settings.pass_rate_file) not in (0, len(folders)):
        raise InputError("--pass_rate_file needs one file for each folder of --runs, in the same order")
    if settings.scorer and (settings.pass_rate_file or not folders):
        raise InputError("--scorer needs --runs, and stands in for --pass_rate_file")
    if settings.with_examples and (not task or settings.prompt_pack):
        raise InputError("--with_examples needs --task; a --prompt_pack brings its own examples")
    own = settings.pairs or settings.drop_hints or task or settings.format not in ("auto", "toolllama")
    if settings.compat and own:
        raise InputError("ToolBench's file has no place for --pairs, --drop_hints, --task or another --format")


def _items(
    solution: Solution | Dropped,
    kind: str,
    settings: PreprocessSettings,
    writer: Examples | Exports,
    folders: Sequence[TreeFolder],
) -> Iterator[Item]:
    if isinstance(solution, Dropped):
        yield solution
        return
    if not settings.data_path and (reason := _unwanted(solution, settings)):
        yield Dropped(solution.place, reason, tree=True)
        return
    with expecting(solution.place, "a conversation" if settings.data_path else "an answer file"):
        if kind == "pairs":
            pairs = list(writer.pairs(solution, list(_rivals(solution, folders))))
            yield from pairs or [Dropped(solution.place, "no step has a failed sibling", tree=True)]
        elif isinstance(writer, Exports) and settings.layout == "messages":
            yield from writer.whole(solution)
        elif isinstance(writer, Examples) and settings.compat:
            yield from writer.conversations(solution)
        else:
            yield from writer.rows(solution, hints=not settings.drop_hints)


def _unwanted(solution: Solution, settings: PreprocessSettings) -> str | None:
    strict = settings.only_passed or bool(settings.pass_rate_file)
    if not solution.turns:
        return "the search neither answered nor gave up"
    if (strict or settings.pairs) and not solution.answered:
        return "the path gives up"
    lenient = (settings.keep_failed or settings.compat or not solution.answered) and not (strict or settings.pairs)
    if solution.passed is False and not lenient:
        return "the answer did not pass"
    return "the answer has no score or verdict" if strict and solution.passed is None else None


def _rivals(solution: Solution, folders: Sequence[TreeFolder]) -> Iterator[Branches]:
    """The solution's own tree, and each other tree of the same query that ended without a right answer."""
    if solution.tree:
        yield Branches(solution.tree, wrong=False)
    for folder in folders:
        if solution.place.rpartition("/")[0] == folder.name:
            continue
        for other in folder.solutions(None, solution.query_id):
            if isinstance(other, Solution) and other.tree and other.query == solution.query:
                failed = other.passed is False or not other.answered
                if failed and _names(other) == _names(solution):
                    yield Branches(other.tree, wrong=True)


def _names(solution: Solution) -> list[str]:
    return [tool.name for tool in solution.tools if tool.name not in (FINISH, GIVE_UP_TOOL)]


@contextmanager
def _saving(output: str | None) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one. Without an `output`, what is written goes nowhere."""
    if output is None:
        with open(os.devnull, "wb") as stream:
            yield stream
        return
    path = Path(output).expanduser()
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: --output must name a file")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
