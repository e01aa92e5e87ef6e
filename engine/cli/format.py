"""`toolgrove format`: make a prompt pack, print a prompt, or parse a reply."""

import json
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import yaml

from engine.cli.flags import Arguments, add_command, add_flag, flag_values
from engine.core.calls import without_finish
from engine.core.errors import InputError
from engine.core.files import write_file
from engine.core.literals import encodable
from engine.core.model import Request
from engine.core.terminal import note
from engine.core.tools import FINISH
from engine.formats.base import Format, read_reply
from engine.inference.plan import Plan, Settings
from engine.inference.sources import plan_tools
from engine.inference.tasks import resolve_tasks
from engine.models.plan import FORMATS, plan_prompts
from engine.models.settings import ModelSettings, PromptSettings
from engine.models.text import Prompter
from engine.toolbench.importer import read_steps
from engine.toolbench.queries import read_queries
from engine.toolbench.wording import import_wording
from engine.tools.settings import SourceSettings

MAX_REPLY_BYTES = 16 << 20


def register(commands: Any) -> None:
    parser = commands.add_parser("format", help="import a prompt pack, print a prompt, or parse a reply")
    add = partial(add_command, parser.add_subparsers(required=True, metavar="ACTION"), json=False)
    importer = add("import", "make a prompt pack from your ToolBench data", _import, usage="FILE ")
    importer.add_argument("file", help="a ToolLLaMA training file, or an answer file")
    importer.add_argument("--output", "-o", metavar="FILE", help="where to write the pack (default: stdout)")

    names = (*PromptSettings.model_fields, "input_query_file", "compat", *SourceSettings.model_fields, "tool_root_dir")
    about = "print the exact prompt for a query or a step of an answer"
    render = add("render", about, _render, Settings, names, usage="[FORMAT] ")
    render.add_argument("name", nargs="?", metavar="FORMAT", help="the same as --format")
    add_flag(render, "query_id", "which query of --queries (default: the first)")
    add_flag(render, "answer_file", "render a step of this answer instead", metavar="FILE")
    render.add_argument("--step", type=int, default=1, metavar="N", help="which step, from 1")
    add_flag(render, "with_reply", "add the step's reply, as in training", action="store_true")

    about = "read a reply on stdin, and print its calls as JSON"
    parse = add("parse", about, _parse, Settings, ["model_path"], usage="FORMAT ")
    parse.add_argument("name", metavar="FORMAT", help=f"{', '.join(FORMATS)} or file.py:name")


def _import(arguments: Arguments) -> int:
    fields = import_wording(arguments.file)
    text = yaml.safe_dump(fields, sort_keys=False, width=110)
    if absent := [name for name in ("toolllama_note", "retry", "retry_observation") if name not in fields]:
        note(f"{arguments.file} does not show {', '.join(absent)}; the defaults stand in")
    if not arguments.output:
        sys.stdout.write(text)
        return 0
    write_file(arguments.output, text.encode())
    return 0


def _load(arguments: Arguments, **changes: Any) -> tuple[Plan, Format, list[str]]:
    settings = Settings.load(
        flag_values(arguments, Settings) | ({"format": arguments.name} if arguments.name else {}), arguments.config
    )
    plan = plan_tools(settings).with_model(plan_prompts)
    tokenizer, model = plan.model.tokenizer(), replace(plan.model, settings=settings.part(ModelSettings, **changes))
    return plan, model.build_format(tokenizer), tokenizer.special_tokens if tokenizer else []


def _render(arguments: Arguments) -> int:
    # Training text has the space that ToolBench's inference leaves out.
    plan, format, special_tokens = _load(arguments, **({"compat": None} if arguments.with_reply else {}))
    reply = ""
    if arguments.answer_file:
        steps = read_steps(arguments.answer_file, compat=plan.compat)
        if not 1 <= arguments.step <= len(steps):
            raise InputError(f"{arguments.answer_file}: there is no step {arguments.step}; it has {len(steps)}")
        request, message = steps[arguments.step - 1]
        if arguments.with_reply:
            finishes = any(tool.name == FINISH for tool in request.tools)
            reply = format.supervise(message if finishes else without_finish(message), request.messages[-1])
    elif arguments.with_reply or arguments.step != 1:
        raise InputError("--step and --with_reply need --answer_file")
    else:
        request = _first_request(plan, arguments.query_id)
    prompt = Prompter(format, special_tokens).prompt(replace(request, examples=plan.pack.exchanges()))
    sys.stdout.buffer.write(encodable(prompt + reply).encode())
    return 0


def _first_request(plan: Plan, query_id: str | None) -> Request:
    path = plan.settings.input_query_file
    if not path:
        raise InputError("give --queries or --answer_file")
    chosen = [query for query in read_queries(path) if query_id in (None, query.query_id)]
    if not chosen:
        raise InputError(f"{path}: no query has the id {query_id}")
    (task,) = resolve_tasks(chosen[:1], plan, path)
    talk = task.conversation
    tools = plan.pack.offer([binding.spec for binding in task.bindings if binding.spec.name not in talk.withheld])
    return Request(plan.pack.opening(task.query, task.overview, talk.system, talk.history), tools)


def _parse(arguments: Arguments) -> int:
    _, format, _ = _load(arguments)
    data = sys.stdin.buffer.read(MAX_REPLY_BYTES + 1)
    if len(data) > MAX_REPLY_BYTES:
        raise InputError(f"stdin: the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
    try:
        completion = read_reply(format, data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"stdin: byte {error.start} is not UTF-8") from None
    if completion.problem:
        print(json.dumps({"calls": None, "reason": completion.problem}))
    else:
        calls = [{"name": call.name, "arguments": call.values()} for call in completion.message.calls]
        reasoning = {"reasoning": completion.message.reasoning} if completion.message.reasoning else {}
        print(json.dumps({"calls": calls, "text": completion.message.content, **reasoning}))
    return 0
