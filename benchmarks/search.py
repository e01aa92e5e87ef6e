"""How fast each way of running a model does the work of real searches. docs/performance.md has the method."""

import sys
from pathlib import Path

# In place of this file's folder, where `engine.py` would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import importlib.util
import pickle
import tempfile

from benchmarks.measuring import report, run_watched
from benchmarks.workload import MODEL, add_data_flag, load_workload

# The module in `contenders`, and its options.
CONTENDERS = {
    "toolgrove_exact": ("toolgrove", "float32"),
    "toolgrove_int8": ("toolgrove", "int8"),
    "toolgrove_exact_replayed_speculation": ("toolgrove", "float32", "speculate"),
    "toolgrove_int8_replayed_speculation": ("toolgrove", "int8", "speculate"),
    "llama_cpp": ("llama",),
    "upstream": ("upstream",),
    "transformers_batching": ("batching",),
}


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
    """The headline ratios leave speculation out: its gain depends on the text, and here the text is replayed."""

    def ratio(slow: str, *ours: str) -> float | None:
        times = [results[name]["seconds"] for name in ours if name in results]
        return round(results[slow]["seconds"] / min(times), 2) if slow in results and times else None

    plain = "toolgrove_exact", "toolgrove_int8"
    guessing = tuple(f"{name}_replayed_speculation" for name in plain)
    prefilled = results.get("toolgrove_exact", {}).get("prefilled")
    return {
        "speedup_exact": ratio("upstream", plain[0]),
        "speedup_fastest": ratio("upstream", *plain),
        "vs_llama_cpp": ratio("llama_cpp", *plain),
        "vs_llama_cpp_exact": ratio("llama_cpp", plain[0]),
        "vs_transformers_batching_exact": ratio("transformers_batching", plain[0]),
        "with_replayed_speculation": {
            "speedup_exact": ratio("upstream", guessing[0]),
            "speedup_fastest": ratio("upstream", *guessing),
            "vs_llama_cpp": ratio("llama_cpp", *guessing),
        },
        "prefilled_over_distinct": prefilled and round(prefilled / distinct, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--model", default=MODEL, help="a model of the Llama architecture")
    parser.add_argument("--trees", type=int, default=6, help="how many of the smallest trees")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "llama_cpp" in arguments.only and not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        parser.error("llama.cpp is missing: pip install -c constraints.txt -e '.[bench]', or choose others with --only")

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
    machine = run_watched(["-m", "benchmarks.machine"], lambda processes: None)
    with tempfile.NamedTemporaryFile() as file:
        file.write(pickle.dumps(workload))
        file.flush()
        results = {name: measure(name, file.name) for name in arguments.only}
    report(ratios(results, distinct) | {"work": work, "machine": machine, "contenders": results}, arguments.json)


if __name__ == "__main__":
    main()
