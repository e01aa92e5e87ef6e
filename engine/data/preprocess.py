"""From searched trees or a suite's reference solutions to a training file, with one tree in memory at a time."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, expecting
from engine.core.literals import encodable
from engine.core.plugins import require_plugin
from engine.core.stores import sync
from engine.core.tools import FINISH, GIVE_UP_TOOL
from engine.data.examples import Branches, Examples
from engine.data.rows import Header, Pair, Row, digest
from engine.data.settings import PreprocessSettings
from engine.data.solutions import Dropped, Solution, TreeFolder, reference_solutions, system_of
from engine.formats.pack import Pack, names_finish
from engine.inference.plan import Plan, Settings, plan_run
from engine.models.checkpoint import placed
from engine.models.plan import ModelPlan, plan_prompts
from engine.toolbench.conversations import array_text
from engine.toolbench.wording import reword_opening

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
    scorer = require_plugin("scorers", settings.scorer).make("score") if settings.scorer else None
    places = zip(settings.tool_data_dir, verdicts, strict=True)
    folders = [TreeFolder(place, settings.method, file, scorer) for place, file in places]
    plan = plan_rows(settings, folders)
    header, examples = _writer(plan.model, "pairs" if settings.pairs else "rows")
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
    task, folders = settings.task, settings.tool_data_dir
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
    if settings.scorer and (settings.pass_rate_file or not folders):
        raise InputError("--scorer needs --tool_data_dir, and stands in for --pass_rate_file")
    if settings.with_examples and (not task or settings.prompt_pack):
        raise InputError("--with_examples needs --task; a --prompt_pack brings its own examples")
    own = settings.pairs or settings.drop_hints or task or settings.format not in ("auto", "toolllama")
    if settings.compat and own:
        raise InputError("ToolBench's file has no place for --pairs, --drop_hints, --task or another --format")


def _writer(plan: ModelPlan, kind: str) -> tuple[Header, Examples]:
    tokenizer = plan.tokenizer()
    template = tokenizer.hf.chat_template if tokenizer and plan.format in ("xlam", "native") else None
    fields = {"kind": kind, "format": plan.format, "pack": plan.pack, "today": plan.settings.today}
    header = Header.model_validate(fields | {"template": digest(str(template)) if template else None})
    return header, Examples(plan.build_format(tokenizer), plan.pack, tokenizer.special_tokens if tokenizer else ())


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


def plan_rows(settings: PreprocessSettings, folders: Sequence[TreeFolder]) -> Plan:
    chosen = {
        name: value for name, value in settings.given(Settings).items() if name not in ("method", "compat", "scorer")
    }
    chosen |= {"task_split": settings.task_split} | (
        {"format": "toolllama", "protocol": "finish"} if settings.compat else {}
    )
    run = Settings.load(chosen)
    unsettled = plan_run(run.model_copy(update=_format_of_runs(folders, run)))
    plan = unsettled.with_model(plan_prompts)
    pack = plan.pack
    if run.protocol == unsettled.pack.protocol == "auto" and "finish" in (found := {f.protocol for f in folders}):
        if len(found) > 1 and pack.own:
            raise InputError("--tool_data_dir: some runs end with Finish, and some do not; choose a --protocol")
        plan, pack = replace(plan, settings=unsettled.settings), unsettled.pack.settled(own=False)
    if not (run.prompt_pack or settings.with_examples or settings.compat):
        pack = pack.model_copy(update={"examples": []})
        pack = pack if plan.suite else _pack_of_runs(folders, pack)
    return replace(plan, model=replace(plan.model, pack=pack))


def _format_of_runs(folders: Sequence[TreeFolder], given: Settings) -> dict[str, Any]:
    """The format and the model that the runs had. Another `--model_path` is a student, and has a format of its own."""
    paths = {folder.model_path for folder in folders}
    path = given.model_path or (next(iter(paths)) if len(paths) == 1 else None)
    formats = {name for folder in folders if (name := folder.settings.get("format"))}
    student = given.model_path and paths != {placed(given.model_path)} and not formats & {"hermes", "xlam"}
    if given.format != "auto" or student:
        format = given.format
    elif len(formats) > 1:
        raise InputError(f"--tool_data_dir: the runs have the formats {', '.join(sorted(formats))}; choose a --format")
    else:
        # An endpoint has no format that we know, and the Hermes format needs no template to keep its protocol.
        format = next(iter(formats), "hermes" if any(folder.protocol == "own" for folder in folders) else "auto")
    if ":" in format and given.format == "auto":
        raise InputError(f"the run's format, {format}, is code that is never run unasked; name it with --format")
    if format == "native" and not path:
        raise InputError("the native format needs --model_path, for the model's chat template")
    return {"format": format, "model_path": given.model_path if format in ("auto", "toolllama", "hermes") else path}


def _pack_of_runs(folders: Sequence[TreeFolder], default: Pack) -> Pack:
    """A suite's system text may hold the rules of its job, so a run's wording is never replaced unasked."""
    packs = []
    for folder in folders:
        pack = default
        recorded = (s for s in folder.solutions(None) if isinstance(s, Solution) and s.turns)
        if folder.settings and (first := next(recorded, None)) and (tree := first.tree):
            opening, system = tree.root.messages, system_of(tree)
            # One protocol's text is of no use to the other.
            replaced = default.protocol != folder.protocol and (not system or names_finish(system))
            if folder.settings.get("task") and not replaced:
                pack = default.model_copy(update={"system": system.replace("$", "$$")})
            reworded = reword_opening(system, first.query, pack, tree.system, tree.history)
            if reworded[-1] != opening[-1] or (reworded != opening and not replaced):
                raise InputError(f"{folder.name}: give the run's --prompt_pack, or `--prompt_pack default` for ours")
        elif folder.settings:
            continue
        packs.append(pack)
        if pack != packs[0]:
            raise InputError(f"{folder.name}: its system text differs from the first run's; give one --prompt_pack")
    return packs[0] if packs else default
