"""`toolgrove tools`: look at a source of tools before spending tokens on it, or fill and serve a recording."""

import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

from engine.cli.flags import Arguments, add_command, add_flag, flag_values, settings_from
from engine.cli.output import label, while_read
from engine.cli.serve import add_address, address_from, serve_here, serve_on_ray
from engine.core.concurrency import run_to_end
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.model import Call
from engine.core.options import LOCAL, REMOTE
from engine.core.terminal import note, printable
from engine.core.tools import Binding, Code
from engine.inference.plan import Plan, Settings
from engine.inference.sources import start_recording
from engine.inference.tasks import list_tools, unknown_tool
from engine.inference.tool_check import call_once, check_tools
from engine.toolbench.recorded_replies import ADDED, import_replies
from engine.tools.recording import Recording
from engine.tools.settings import ToolSettings

_FOR_SEARCHES = ("simulate", "simulator", "max_observation_length")
_FLAGS = (
    *(name for name in ToolSettings.model_fields if name not in _FOR_SEARCHES),
    *("input_query_file", "task", "task_split", "task_seed", "compat"),
)
_SERVE_SETTINGS = (
    *("tool_root_dir", "toolbench_key", "tool_timeout", "max_reply_bytes", "simulate", "backbone_model", "format"),
    *("prompt_pack", "seed", "local", "ray_address", "num_replicas", *Settings.names_in(LOCAL, REMOTE)),
)
_RECORDING = "the recording's folder: a path, or a URI such as s3://…"


def register(commands: Any) -> None:
    parser = commands.add_parser("tools", help="list, call or check tools; import or serve recorded replies")
    add = partial(add_command, parser.add_subparsers(required=True, metavar="ACTION"))
    add("list", "list each tool with its effect and parameters", _list, Settings, _FLAGS)
    about = "call one tool, for real, and print what a model would get"
    call = add("call", about, _call, Settings, _FLAGS, usage="NAME [ARGUMENTS] ")
    call.add_argument("name", metavar="NAME", help="the tool, as `list` shows it")
    call.add_argument("arguments", metavar="ARGUMENTS", nargs="?", default="{}", help="a JSON object")
    check = add("check", "look for what would go wrong in a run", _check, Settings, _FLAGS)
    check.add_argument("--probe", action="store_true", help="also call each read whose docs give example values")

    about = "fill a recording from StableToolBench's cache folder, or from answer files"
    fill = add("import", about, _import, usage="PATH [PATH ...] --output RECORDING ")
    fill.add_argument("paths", nargs="+", metavar="PATH", help="a cache folder, an answer file or a folder of them")
    fill.add_argument("--output", required=True, metavar="RECORDING", help=_RECORDING)
    about = "serve a recording as StableToolBench's POST /virtual"
    serve = add("serve", about, _serve, Settings, _SERVE_SETTINGS, usage="RECORDING ", json=False)
    serve.add_argument("recording", metavar="RECORDING", help=_RECORDING)
    serve.add_argument("--upstream", metavar="URL", help="a real tool service, asked for what is not recorded")
    serve.add_argument("--queries", nargs="+", action="extend", metavar="FILE", help="query files with the APIs' docs")
    add_flag(serve, "no_save", "leave the recording as it is", action="store_true")
    add_address(serve, 8080)


def _load(arguments: Arguments) -> tuple[Plan, list[Binding]]:
    """A config file may be that of a simulated run; these commands have no model."""
    settings = Settings.load(flag_values(arguments, Settings) | {"simulate": False}, arguments.config)
    with redirect_stdout(sys.stderr):
        plan, bindings = list_tools(settings)
    if not bindings:
        raise InputError("no tools are given: pass --tools, --openapi, --mcp, --tool_root_dir or --task")
    plan.overrides.check(binding.spec.name for binding in bindings)
    return plan, bindings


def _list(arguments: Arguments) -> int:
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


def _call(arguments: Arguments) -> int:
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


def _check(arguments: Arguments) -> int:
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


def _import(arguments: Arguments) -> int:
    recording = Recording(Folder(arguments.output))
    counts = {ADDED: 0, **import_replies(arguments.paths, recording)}
    note(f"{recording.name}: " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    if arguments.json:
        print(json.dumps(counts))
    return 0


def _serve(arguments: Arguments) -> int:
    from engine.toolbench.virtual import ROUTE
    from engine.web.guards import Guarded
    from engine.web.tool_service import plan_virtual

    address, settings = address_from(arguments), settings_from(arguments, Settings)
    virtual = plan_virtual(
        settings, arguments.recording, arguments.queries or [], arguments.upstream, not arguments.no_save
    )
    if settings.local:
        return serve_here(address, lambda: Guarded(ROUTE, virtual.build().handle, address.secret), ROUTE)
    from engine.cluster.services import served_tools

    return serve_on_ray(served_tools(virtual, address))
