"""Toolgrove against llama-server on real generations: BFCL's single turns, and an agent suite under DFSDT.

Both serve the same weights at a chat endpoint, with their grammars on, and one client asks them, 8 cases at a time.
docs/performance.md has the method.
"""

import sys
from pathlib import Path

# In place of this file's folder, where `engine.py` would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial

import httpx

from benchmarks import peer_work
from benchmarks.bfcl_cases import REQUIREMENT
from benchmarks.llama_build import download, model_cache, model_folder, prepare, slug, source
from benchmarks.llama_server import CHOICES, SPECULATION, Settings, best_settings, llama_server, version
from benchmarks.machine import cores, processor
from benchmarks.measuring import report
from benchmarks.peer_work import IN_FLIGHT, Marked, Verdict
from benchmarks.toolgrove_server import NAME, toolgrove_server
from engine.models.checkpoint import cache_folder, placed

PEER = "llama_server"
OURS = {"toolgrove_exact": "float32", "toolgrove_int8": "int8"}
CONTENDERS, WORKLOADS = (PEER, *OURS), ("bfcl", "agent")
TUNABLE = CHOICES | SPECULATION
#: Of llama.cpp's templates, one with ChatML's turns and Hermes's calls.
TOOL_TEMPLATE = "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
TEMPLATE = "chat_template.jinja"


def with_tools(model: str) -> Path | None:
    """None if the model's chat template takes tools. Otherwise a folder with its files, and a template that does."""
    original = model_folder(model)
    own = json.loads((original / "tokenizer_config.json").read_text()).get("chat_template")
    if "tools" in ((original / TEMPLATE).read_text() if (original / TEMPLATE).exists() else str(own)):
        return None
    (folder := model_cache(model) / "with-tools").mkdir(exist_ok=True)
    for file in original.iterdir():
        (link := folder / file.name).unlink(missing_ok=True)
        if file.name != TEMPLATE:
            link.symlink_to(file)
    (folder / TEMPLATE).write_text((source() / TOOL_TEMPLATE).read_text())
    return folder


def measure(server: AbstractContextManager, work: Callable[[str], Marked]) -> tuple[dict, dict[str, Verdict]]:
    with server as (url, startup):
        warming = {"model": NAME, "messages": [{"role": "user", "content": "Warm up."}], "max_tokens": 4}
        httpx.post(f"{url}/v1/chat/completions", json=warming, timeout=None, trust_env=False).raise_for_status()
        seconds, verdicts = work(url)
    summed = ("right", "model_calls", "prompt", "cached", "generated", "branched")
    totals = {name: sum(getattr(verdict, name) for verdict in verdicts.values()) for name in summed}
    figures = {"seconds": round(seconds, 2), "accuracy": round(100 * totals["right"] / len(verdicts), 1), **totals}
    failed = sum(verdict.error is not None for verdict in verdicts.values())
    return figures | {"failed": failed, "startup": round(startup, 2)}, verdicts


def measure_peer(
    model: str, template: Path | None, tuned: list[str], name: str, work: Callable, trial: Callable
) -> tuple[dict, dict]:
    flags = ["--jinja", *(["--chat-template-file", str(template / TEMPLATE)] if template else [])]

    def tried(settings: Settings, limit: float | None) -> dict:
        return measure(llama_server(model, settings, IN_FLIGHT, *flags), partial(trial, limit=limit))[0]

    choices = {setting: options if setting in tuned else options[:1] for setting, options in TUNABLE.items()}
    settings, tries = best_settings(model, name, choices, tried)
    figures, verdicts = measure(llama_server(model, settings, IN_FLIGHT, *flags), work)
    return figures | {"settings": " ".join(settings.values()), "trial_ms_a_token": tries}, verdicts


def compare(ours: tuple[dict, dict], theirs: tuple[dict, dict]) -> dict:
    """`times_as_fast` is for the same cases, and `times_as_fast_a_token` allows for replies of other lengths."""
    (figures, verdicts), (peer, marks) = ours, theirs
    times = peer["seconds"] / figures["seconds"]
    return {
        "times_as_fast": round(times, 2),
        "times_as_fast_a_token": round(times * figures["generated"] / max(peer["generated"], 1), 2),
        "accuracy_points": round(figures["accuracy"] - peer["accuracy"], 1),
        "prompts_of_equal_length": sum(verdicts[key].first_prompt == marks[key].first_prompt for key in marks),
        "only_ours_right": [key for key in marks if verdicts[key].right > marks[key].right],
        "only_theirs_right": [key for key in marks if verdicts[key].right < marks[key].right],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--bfcl_cases", type=int, default=100)
    parser.add_argument("--agent_cases", type=int, default=24)
    parser.add_argument("--bfcl_wheel", type=Path, help=f"BFCL's wheel (default: {REQUIREMENT}, fetched with pip)")
    about = "contenders and workloads; of a kind that is not named, all run"
    parser.add_argument("--only", nargs="+", choices=CONTENDERS + WORKLOADS, default=(), help=about)
    about = "the settings of llama-server that its trial varies (default: all)"
    parser.add_argument("--tune", nargs="*", choices=TUNABLE, default=list(TUNABLE), help=about)
    parser.add_argument("--on_ray", action="store_true", help="serve Toolgrove on an embedded Ray, not with --local")
    parser.add_argument("--output", type=Path, help="a folder for each case's verdict (default: in the cache folder)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if min(arguments.bfcl_cases, arguments.agent_cases) < 1:
        parser.error("a workload needs at least one case")
    contenders, workloads = ([n for n in kind if n in arguments.only] or kind for kind in (CONTENDERS, WORKLOADS))

    model = arguments.model_path
    output = arguments.output or cache_folder("peer") / slug(Path(model).name)
    output.mkdir(parents=True, exist_ok=True)
    template, works = with_tools(model), {"agent": (peer_work.agent, peer_work.agent_trial)}
    if "bfcl" in workloads:
        wheel = arguments.bfcl_wheel or download(REQUIREMENT)
        works["bfcl"] = partial(peer_work.bfcl, wheel), partial(peer_work.bfcl_trial, wheel)
    results = {"model": model, "processor": processor(), "threads": cores(), "verdicts": str(output)}
    if PEER in contenders:
        prepare(model)
        results["llama_server_version"] = version()
    flags = ["--device", "cpu", *(["--ray_address", "local"] if arguments.on_ray else ["--local"])]

    for workload in workloads:
        (whole, trial), size = works[workload], getattr(arguments, f"{workload}_cases")
        work, measured = partial(whole, size=size), {}
        for name in contenders:
            if name == PEER:
                measured[name] = measure_peer(model, template, arguments.tune, workload, work, trial)
            else:
                server = toolgrove_server(str(template or placed(model)), "--dtype", OURS[name], *flags)
                measured[name] = measure(server, work)
            figures, verdicts = measured[name]
            kept = {key: asdict(verdict) for key, verdict in verdicts.items()}
            (output / f"{workload}-{name}.json").write_text(json.dumps(kept, indent=1))
            print(f"{workload}, {name}: {figures}", file=sys.stderr)
            if name != PEER and PEER in measured:
                figures |= compare(measured[name], measured[PEER])
        results[workload] = {"cases": size} | {name: figures for name, (figures, _) in measured.items()}
    report(results, arguments.json)


if __name__ == "__main__":
    main()
