"""Choose the format and the wording of rows that come from runs or from a suite."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.core.errors import InputError
from engine.data.settings import PreprocessSettings
from engine.data.solutions import Solution, TreeFolder, system_of
from engine.formats.pack import Pack, names_finish
from engine.inference.plan import Plan, Settings, plan_run
from engine.inference.sources import plan_tools
from engine.models.checkpoint import placed
from engine.models.plan import plan_prompts
from engine.toolbench.wording import reword_opening


def run_settings(settings: PreprocessSettings) -> Settings:
    """Those of a run that would see the same prompts."""
    chosen = {
        name: value for name, value in settings.given(Settings).items() if name not in ("method", "compat", "scorer")
    }
    if settings.compat:
        chosen |= {"format": "toolllama", "protocol": "finish"}
    if settings.layout != "rows":
        # Messages have no format. This one needs no template, and has the protocol that other trainers expect.
        chosen |= {"format": "hermes", "model_path": None}
    return Settings.load(chosen | {"task_split": settings.task_split})


def plan_rows(settings: PreprocessSettings, folders: Sequence[TreeFolder]) -> Plan:
    run = run_settings(settings)
    unsettled = (plan_tools if settings.task else plan_run)(run.model_copy(update=_format_of_runs(folders, run)))
    plan = unsettled.with_model(plan_prompts)
    pack, found = plan.pack, {folder.protocol for folder in folders if settings.layout == "rows"}
    if run.protocol == unsettled.pack.protocol == "auto" and "finish" in found:
        if len(found) > 1 and pack.own:
            raise InputError("--runs: some runs end with Finish, and some do not; choose a --protocol")
        plan, pack = replace(plan, settings=unsettled.settings), unsettled.pack.settled(own=False)
    if not (run.prompt_pack or settings.with_examples or settings.compat):
        pack = pack.model_copy(update={"examples": []})
        pack = pack if plan.suite else _pack_of_runs(folders, pack)
    return replace(plan, model=replace(plan.model, pack=pack))


def _format_of_runs(folders: Sequence[TreeFolder], given: Settings) -> dict[str, Any]:
    """The format and the model that the runs had. Another `--model` is a student, and has a format of its own."""
    paths = {folder.model_path for folder in folders}
    path = given.model_path or (next(iter(paths)) if len(paths) == 1 else None)
    formats = {name for folder in folders if (name := folder.settings.get("format"))}
    student = given.model_path and paths != {placed(given.model_path)} and not formats & {"hermes", "xlam"}
    if given.format != "auto" or student:
        format = given.format
    elif len(formats) > 1:
        raise InputError(f"--runs: the runs have the formats {', '.join(sorted(formats))}; choose a --format")
    else:
        # An endpoint has no format that we know, and the Hermes format needs no template to keep its protocol.
        format = next(iter(formats), "hermes" if any(folder.protocol == "own" for folder in folders) else "auto")
    if ":" in format and given.format == "auto":
        raise InputError(f"the run's format, {format}, is code that is never run unasked; name it with --format")
    if format == "native" and not path:
        raise InputError("the native format needs --model, for the model's chat template")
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
