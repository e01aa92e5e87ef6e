"""The engine's own overhead, with a scripted model behind Serve. docs/performance.md has the method."""

import sys
from pathlib import Path

# In place of this file's folder, where this file would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from itertools import cycle, islice, pairwise

import engine
from benchmarks import load_model
from benchmarks.measuring import report, run_watched
from benchmarks.workload import add_data_flag

SLOTS = 128
SEARCHES = 2400
LONG_SEARCH = 90


def slots(folder: Path) -> dict:
    """Steady state runs from when every slot has had a search until the last search starts."""
    dice = random.Random(0)
    lengths = [LONG_SEARCH, *(dice.choice([1, 2, 2, 3, 3, 4, 6, 12]) for _ in range(SEARCHES - 1))]
    run = engine.infer(
        [f"{length} calls" for length in lengths],
        backbone_model=partial(load_model.Slow, str(folder / "log")),
        tools=[load_model.look_up],
        output_answer_file=folder / "slots",
        num_thread=SLOTS,
        single_chain_max_step=200,
        ray_address="local",
        disable_tqdm=True,
    )
    if run.summary["answered"] != SEARCHES:
        raise SystemExit(f"not every search was answered: {run.summary}")
    calls = defaultdict(list)
    for line in (folder / "log").read_text().splitlines():
        session, start, end = line.split()
        calls[session].append((float(start), float(end)))
    starts = sorted(spans[0][0] for spans in calls.values())
    begin, finish = starts[SLOTS - 1], starts[-1]

    def busy(low: float, high: float) -> float:
        overlaps = (min(end, high) - max(start, low) for spans in calls.values() for start, end in spans)
        return round(sum(max(overlap, 0) for overlap in overlaps) / (SLOTS * (high - low)), 3)

    gaps = sorted(after[0] - before[1] for spans in calls.values() for before, after in pairwise(spans))
    return {
        "searches": SEARCHES,
        "steady_seconds": round(finish - begin, 1),
        "slots_busy": busy(begin, finish),
        "slots_busy_worst_10_seconds": min(busy(t, t + 10) for t in range(int(begin) + 1, int(finish) - 10)),
        "long_search_seconds": round(calls["0"][-1][1] - calls["0"][0][0], 1),
        "searches_finished_meanwhile": sum(spans[-1][1] < calls["0"][-1][1] for spans in calls.values()),
        "gap_between_calls_median_seconds": round(gaps[len(gaps) // 2], 3),
        "gap_between_calls_longest_seconds": round(gaps[-1], 3),
    }


def run_of(count: int, data: Path, folder: Path) -> dict:
    """Real queries with their API docs, repeated. The searches call a Python tool, never the service."""
    real = [
        q for path in sorted((data / "data/stabletoolbench/queries").iterdir()) for q in json.loads(path.read_text())
    ]
    with (folder / "queries.jsonl").open("w") as file:
        for number, query in enumerate(islice(cycle(real), count)):
            print(
                json.dumps(query | {"query_id": number, "query": f"2 {query['query']}", "tools": ["look_up"]}),
                file=file,
            )
    peaks = {"driver_mb": 0, "actor_mb": 0}

    def sample(processes: list) -> None:
        actors = [p for p in processes if "MapWorker" in "".join(p.cmdline())]
        for name, group in (("driver_mb", processes[:1]), ("actor_mb", actors)):
            peaks[name] = max([peaks[name], *(process.memory_info().rss >> 20 for process in group)])

    flags = {
        "input_query_file": folder / "queries.jsonl",
        "output_answer_file": folder / str(count),
        "backbone_model": "benchmarks.load_model:Instant",
        "tools": "benchmarks.load_model",
        "service_url": "http://127.0.0.1:9/unused",
        "num_thread": SLOTS,
        "ray_address": "local",
    }
    summary = run_watched(["-m", "engine", "infer", "--json", *(f"--{k}={v}" for k, v in flags.items())], sample, 0.5)
    return {"queries": summary["answered"], "seconds": summary["seconds"], **peaks}


def scale(data: Path, folder: Path) -> dict:
    small, large = run_of(1000, data, folder), run_of(10_000, data, folder)
    growth = {name: round(large[name] / small[name], 2) for name in ("seconds", "driver_mb", "actor_mb")}
    return {"growth": growth, "small": small, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--only", choices=("slots", "scale"))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts = {"slots": slots, "scale": partial(scale, arguments.data)}
        report(
            {name: part(Path(folder)) for name, part in parts.items() if arguments.only in (None, name)}, arguments.json
        )


if __name__ == "__main__":
    main()
