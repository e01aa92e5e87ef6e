"""From searched trees or a suite's reference solutions to a training file, with one tree in memory at a time."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.literals import encodable
from engine.core.stores.disk import sync
from engine.core.tools import FINISH, GIVE_UP_TOOL
from engine.runs.assembly import build_format, build_tokenizer
from engine.runs.plan import Plan
from engine.toolbench.conversations import array_text
from engine.toolbench.converted import expecting
from engine.training.data.examples import Examples
from engine.training.data.plan import plan_rows
from engine.training.data.references import reference_solutions
from engine.training.data.rows import Header, Pair, Row, digest
from engine.training.data.settings import PreprocessSettings
from engine.training.data.siblings import Branches
from engine.training.data.solutions import Dropped, Solution
from engine.training.data.trees import TreeFolder

Item = Row | Pair | dict[str, Any] | Dropped


@dataclass(slots=True)
class Summary:
    """The counts of what was dropped are by reason, and `first` names one place for each reason."""

    kind: str
    format: str
    trees: int = 0
    written: int = 0
    dropped_trees: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def count(self, item: Item) -> None:
        if isinstance(item, Dropped):
            (self.dropped_trees if item.tree else self.dropped)[item.reason] += 1
            self.first.setdefault(item.reason, ": ".join(filter(None, (item.place, item.detail))))
        else:
            self.written += 1


def preprocess(
    *, config: str | os.PathLike[str] | None = None, watch: Callable[[Item], None] | None = None, **given: Any
) -> Summary:
    """The keywords are the flags of `toolgrove preprocess`. `watch` sees everything that is written or dropped.

    Raises `InputError`, also if nothing is left to write, and then leaves an earlier file as it was.
    """
    settings = PreprocessSettings.load(given, config)
    _check(settings)
    verdicts = settings.pass_rate_file or [""] * len(settings.tool_data_dir)
    folders = [TreeFolder(d, settings.method, file) for d, file in zip(settings.tool_data_dir, verdicts, strict=True)]
    plan = plan_rows(settings, folders)
    header, examples = _writer(plan, "pairs" if settings.pairs else "rows")
    summary = Summary(header.kind, header.format)
    trees = (f.solutions(None if settings.compat and f.protocol == "finish" else plan.pack) for f in folders)
    solutions = reference_solutions(plan) if plan.suite else chain.from_iterable(trees)

    def kept() -> Iterator[Any]:
        for solution in islice(solutions, settings.limit):
            summary.trees += 1
            for item in _items(solution, settings, examples, folders):
                summary.count(item)
                if watch:
                    watch(item)
                if not isinstance(item, Dropped):
                    yield item
        if not summary.written:
            reasons = (summary.dropped_trees + summary.dropped).most_common(3)
            causes = "; ".join(f"{count} dropped: {reason}, as in {summary.first[reason]}" for reason, count in reasons)
            raise InputError(f"no {header.kind} are left of {summary.trees} trees ({causes})")

    if settings.compat:
        pieces: Iterable[str] = array_text(kept())
    else:
        pieces = (f"{line}\n" for line in chain([header.line()], (item.model_dump_json() for item in kept())))
    if settings.dry_run:
        for _ in pieces:
            pass
    else:
        _save(Path(str(settings.output_file)).expanduser(), pieces)
    return summary


def _check(settings: PreprocessSettings) -> None:
    task, folders = settings.shared.task, settings.tool_data_dir
    if not (task or folders):
        raise InputError("give --tool_data_dir for searched trees, or --task for a suite's reference solutions")
    if task and bool(folders) != settings.pairs:
        raise InputError("with --task, --pairs and --tool_data_dir go together: the runs give the failed steps")
    if not (settings.output_file or settings.dry_run):
        raise InputError("--output_file is needed, or else --dry_run")
    if "://" in (settings.output_file or ""):
        raise InputError("--output_file must be a path, not a URI")
    if len(settings.pass_rate_file) not in (0, len(folders)):
        raise InputError("--pass_rate_file needs one file for each folder of --tool_data_dir, in the same order")
    if settings.with_examples and (not task or settings.shared.prompt_pack):
        raise InputError("--with_examples needs --task; a --prompt_pack brings its own examples")
    own = settings.pairs or settings.drop_hints or task or settings.shared.format not in ("auto", "toolllama")
    if settings.compat and own:
        raise InputError("ToolBench's file has no place for --pairs, --drop_hints, --task or another --format")


def _writer(plan: Plan, kind: str) -> tuple[Header, Examples]:
    path = plan.settings.model_path
    tokenizer = build_tokenizer(path) if path else None
    template = tokenizer.hf.chat_template if tokenizer and plan.format in ("xlam", "native") else None
    fields = {"kind": kind, "format": plan.format, "pack": plan.pack, "today": plan.settings.today}
    header = Header.model_validate(fields | {"template": digest(str(template)) if template else None})
    return header, Examples(build_format(plan, tokenizer), plan.pack, tokenizer.special_tokens if tokenizer else ())


def _items(
    solution: Solution | Dropped, settings: PreprocessSettings, examples: Examples, folders: Sequence[TreeFolder]
) -> list[Item]:
    if isinstance(solution, Dropped):
        return [solution]
    if reason := _unwanted(solution, settings):
        return [Dropped(solution.place, reason, tree=True)]
    with expecting(solution.place, "an answer file"):
        if settings.compat:
            return list(examples.conversations(solution))
        if not settings.pairs:
            return list(examples.rows(solution, hints=not settings.drop_hints))
        pairs: list[Item] = list(examples.pairs(solution, list(_rivals(solution, folders))))
    return pairs or [Dropped(solution.place, "no step has a failed sibling", tree=True)]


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
    if solution.file:
        yield Branches(solution.file, wrong=False)
    for folder in folders:
        if solution.place.rpartition("/")[0] == folder.name:
            continue
        for other in folder.solutions(None, solution.query_id):
            if isinstance(other, Solution) and other.file and other.query == solution.query:
                failed = other.passed is False or not other.answered
                if failed and _names(other) == _names(solution):
                    yield Branches(other.file, wrong=True)


def _names(solution: Solution) -> list[str]:
    return [tool.name for tool in solution.tools if tool.name not in (FINISH, GIVE_UP_TOOL)]


def _save(path: Path, pieces: Iterable[str]) -> None:
    """A reader sees the old file or the whole new one."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: --output_file must name a file")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", newline="") as stream:
                stream.writelines(map(encodable, pieces))
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
