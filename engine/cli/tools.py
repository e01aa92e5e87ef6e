"""`toolgrove tools`: look at a source of tools before spending tokens on it."""

import argparse
import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from engine.cli.flags import add_command, add_settings, given_settings
from engine.cli.output import label, while_read
from engine.cli.recordings import add_commands
from engine.core.errors import InputError
from engine.core.loops import run_to_end
from engine.core.messages import Call
from engine.core.task import Binding
from engine.core.terminal import printable
from engine.core.tools import Code
from engine.runs.catalog import list_tools
from engine.runs.checkup import call_once, check_tools
from engine.runs.plan import Plan
from engine.runs.settings import load_settings
from engine.runs.sources import start_recording
from engine.runs.tasks import unknown_tool
from engine.runs.tool_settings import ToolSettings

_FOR_SEARCHES = ("simulate", "simulator", "max_observation_length")
_FLAGS = (
    *(name for name in ToolSettings.model_fields if name not in _FOR_SEARCHES),
    *("input_query_file", "task", "task_split", "task_seed", "compat"),
)


def register(commands: Any) -> None:
    parser = commands.add_parser("tools", help="list, call or check tools; import or serve recorded replies")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add(name: str, about: str, run: Any, usage: str = "") -> argparse.ArgumentParser:
        action = add_command(actions, name, about, run, f"{usage}[FLAG ...]")
        action.add_argument("--json", action="store_true", help="print the result as JSON")
        add_settings(action, _FLAGS)
        return action

    add("list", "list each tool with its effect and parameters", _list)
    call = add("call", "call one tool, for real, and print what a model would get", _call, "NAME [ARGUMENTS] ")
    call.add_argument("name", metavar="NAME", help="the tool, as `list` shows it")
    call.add_argument("arguments", metavar="ARGUMENTS", nargs="?", default="{}", help="a JSON object")
    check = add("check", "look for what would go wrong in a run", _check)
    check.add_argument("--probe", action="store_true", help="also call each read whose docs give example values")
    add_commands(actions)


def _load(arguments: argparse.Namespace) -> tuple[Plan, list[Binding]]:
    """A config file may be that of a simulated run; these commands have no model."""
    settings = load_settings(given_settings(arguments) | {"simulate": False}, arguments.config)
    with redirect_stdout(sys.stderr):
        plan, bindings = list_tools(settings)
    if not bindings:
        raise InputError("no tools are given: pass --tools, --openapi, --mcp, --tool_root_dir or --task")
    plan.overrides.check(binding.spec.name for binding in bindings)
    return plan, bindings


def _list(arguments: argparse.Namespace) -> int:
    _, bindings = _load(arguments)
    with while_read():
        if arguments.json:
            print(json.dumps([b.spec.schema() | {"effect": b.spec.effect, "source": b.source} for b in bindings]))
        else:
            for binding in bindings:
                _show(binding)
    return 0


def _show(binding: Binding) -> None:
    spec = binding.spec
    required = spec.parameters.get("required", ())
    parameters = [name + "?" * (name not in required) for name in spec.parameters.get("properties", {})]
    print(printable(f"{spec.name}({', '.join(parameters)})  [{binding.source}, {spec.effect}]"))
    if spec.description:
        print(f"    {label(spec.description)}")


def _call(arguments: argparse.Namespace) -> int:
    try:
        values = Call(arguments.name, arguments.arguments).values()
    except ValueError as error:
        raise InputError(f"""the arguments must be a JSON object, as '{{"port": "Brest"}}': {error}""") from None
    plan, bindings = _load(arguments)
    named = {binding.spec.name: binding for binding in bindings}
    if arguments.name not in named:
        raise InputError(unknown_tool(arguments.name, named))
    start_recording(plan)
    with redirect_stdout(sys.stderr):
        result = run_to_end(call_once(plan, named[arguments.name], values))
    print(json.dumps(asdict(result)) if arguments.json else printable(result.text))
    return 0 if result.code == Code.OK else 1


def _check(arguments: argparse.Namespace) -> int:
    plan, bindings = _load(arguments)
    start_recording(plan)
    with redirect_stdout(sys.stderr):
        findings = run_to_end(check_tools(plan, bindings, probe=arguments.probe))
    levels = Counter(finding.level for finding in findings)
    with while_read():
        if arguments.json:
            print(json.dumps({"tools": len(bindings), "findings": [asdict(finding) for finding in findings]}))
        else:
            for finding in findings:
                print(printable(f"{finding.level}: {finding.tool}: {finding.text}"))
            answered = f", {levels['ok']} answered a call" if arguments.probe else ""
            print(f"{len(bindings)} tools: {levels['error']} errors, {levels['warning']} warnings{answered}")
    return 1 if levels["error"] else 0
