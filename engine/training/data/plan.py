"""The format, the protocol and the wording of a training file. Those of the runs stay, unless others are asked for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.core.errors import InputError
from engine.core.mirror import placed
from engine.formats.pack import Pack, names_finish
from engine.runs.assembly import settle
from engine.runs.plan import Plan, plan_tools
from engine.runs.settings import Settings
from engine.toolbench.rewording import reword_opening
from engine.training.data.settings import PreprocessSettings
from engine.training.data.solutions import Solution
from engine.training.data.trees import TreeFolder, opening_of, system_of


def plan_rows(settings: PreprocessSettings, folders: Sequence[TreeFolder]) -> Plan:
    chosen: dict[str, Any] = {"task_split": settings.task_split, "limit": settings.limit}
    if settings.compat:
        chosen |= {"format": "toolllama", "protocol": "finish"}
    shared = settings.shared.model_copy(update=chosen)
    shared = shared.model_copy(update=_format_of_runs(folders, shared))
    unsettled = replace(plan_tools(shared), format=shared.format)
    plan = settle(unsettled)
    if folders and shared.protocol == "auto" and unsettled.pack.protocol == "auto":
        protocols = {folder.protocol for folder in folders}
        if len(protocols) > 1 and plan.pack.own:
            raise InputError("--tool_data_dir: some runs end with Finish, and some do not; choose a --protocol")
        if "finish" in protocols:
            plan = replace(unsettled, format=plan.format, pack=unsettled.pack.settled(own=False))
    if shared.prompt_pack or settings.with_examples or settings.compat:
        return plan
    pack = plan.pack.model_copy(update={"examples": []})
    return replace(plan, pack=pack if plan.suite else _pack_of_runs(folders, pack))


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
    if format == "native" and not path:
        raise InputError("the native format needs --model_path, for the model's chat template")
    return {"format": format, "model_path": path if format in ("native", "xlam") else given.model_path}


def _pack_of_runs(folders: Sequence[TreeFolder], default: Pack) -> Pack:
    """A suite's system text may hold the rules of its job, so a run's wording is never replaced unasked."""
    packs = []
    for folder in folders:
        pack = default
        recorded = (s for s in folder.solutions(None) if isinstance(s, Solution) and s.turns)
        if folder.settings and (first := next(recorded, None)):
            opening = opening_of(first.turns[0].history)
            system = system_of(opening)
            # One protocol's text is of no use to the other.
            replaced = default.protocol != folder.protocol and (not system or names_finish(system))
            if folder.settings.get("task") and not replaced:
                pack = default.model_copy(update={"system": system.replace("$", "$$")})
            reworded = reword_opening(system, first.query, pack)
            if reworded[-1] != opening[-1] or (reworded != opening and not replaced):
                raise InputError(f"{folder.name}: give the run's --prompt_pack, or `--prompt_pack default` for ours")
        elif folder.settings:
            continue
        packs.append(pack)
        if pack != packs[0]:
            raise InputError(f"{folder.name}: its system text differs from the first run's; give one --prompt_pack")
    return packs[0] if packs else default
