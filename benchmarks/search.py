"""How fast each way of running a model does the work of real searches. docs/performance.md has the method."""

import sys
from pathlib import Path

# In place of this file's folder, where `engine.py` would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import pickle
import tempfile

from benchmarks.llama_build import prepare
from benchmarks.machine import limits
from benchmarks.measuring import report, run_watched
from benchmarks.workload import MODEL, add_data_flag, load_workload

# The module in `contenders`, and its options.
CONTENDERS = {
    "toolgrove_exact": ("toolgrove", "float32"),
    "toolgrove_int8": ("toolgrove", "int8"),
    "llama_cpp": ("llama",),
    "upstream": ("upstream",),
}
OURS = ("toolgrove_exact", "toolgrove_int8")


def measure(name: str, workload_file: str) -> dict:
    module, *options = CONTENDERS[name]
    peak = 0

    def sample(processes: list) -> None:
        nonlocal peak
        # Resident less shared, plus the shared once: exact shares are too slow to read during a timing.
        memory = [process.memory_info() for process in processes]
        peak = max(
            peak, sum(m.rss - getattr(m, "shared", 0) for m in memory) + max(getattr(m, "shared", 0) for m in memory)
        )

    result = run_watched(["-m", "benchmarks.contenders", module, workload_file, *options], sample)
    result["peak_memory_mb"] = peak >> 20
    print(f"{name}: {result}", file=sys.stderr)
    return result


def ratios(results: dict, distinct: int) -> dict:
    def ratio(slow: str, *ours: str) -> float | None:
        times = [results[name]["seconds"] for name in ours if name in results]
        return round(results[slow]["seconds"] / min(times), 2) if slow in results and times else None

    prefilled = results.get("toolgrove_exact", {}).get("prefilled")
    return {
        "speedup_exact": ratio("upstream", "toolgrove_exact"),
        "speedup_fastest": ratio("upstream", *OURS),
        "vs_llama_cpp": ratio("llama_cpp", *OURS),
        "vs_llama_cpp_exact": ratio("llama_cpp", "toolgrove_exact"),
        "prefilled_over_distinct": prefilled and round(prefilled / distinct, 4),
    }


def phases(name: str, workload_file: str, machine: dict) -> dict:
    command = ["-m", "benchmarks.phases", workload_file, CONTENDERS[name][1], json.dumps(machine)]
    return run_watched(command, lambda processes: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--model", default=MODEL, help="a model of the Llama architecture")
    parser.add_argument("--trees", type=int, default=6, help="how many of the smallest trees")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--phases", action="store_true", help="measure only the shares of the machine's limits")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "llama_cpp" in arguments.only and not arguments.phases:
        prepare(arguments.model)

    workload = load_workload(arguments.data, arguments.model, arguments.trees)
    steps, distinct = workload.steps(), workload.distinct_prompt_tokens()
    work = {
        "model": arguments.model,
        "searches": len(workload.searches),
        "calls": len(steps),
        "prompt_tokens": sum(len(step.prompt) for step in steps),
        "distinct_prompt_tokens": distinct,
        "reply_tokens": sum(len(step.reply) for step in steps),
        "longest_search_reply_tokens": max(sum(len(step.reply) for step in search) for search in workload.searches),
    }
    machine = limits()
    with tempfile.NamedTemporaryFile() as file:
        file.write(pickle.dumps(workload))
        file.flush()
        shares = {name: phases(name, file.name, machine) for name in OURS if name in arguments.only}
        results = {} if arguments.phases else {name: measure(name, file.name) for name in arguments.only}
    details = {"work": work, "machine": machine, "phases": shares, "contenders": results}
    report(ratios(results, distinct) | details, arguments.json)


if __name__ == "__main__":
    main()
