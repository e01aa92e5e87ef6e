"""`infer` with its defaults against a plain loop, on the demo and the built-in suites.

    python benchmarks/agent.py FOLDER [--ray_jobs http://127.0.0.1:8265] [--method DFS_woFilter_w2]

The loop is scored by `score_agent`. With `--ray_jobs`, each of our runs is a `ray job submit` of `jobs/infer.py`.
Results are kept in FOLDER, so a rerun makes only those that are missing.
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(ROOT := Path(__file__).resolve().parents[1])

import argparse
import functools
import json
import subprocess

from benchmarks.contenders.loop import Loop
from engine import Case, MultiTool, Suite, score_agent, tool_from_function
from engine.tasks import demo as suite
from engine.tasks.demo import depot
from engine.tasks.suite import BUILT_IN
from engine.toolbench.queries import read_queries

QUERIES = suite.SETTINGS["input_query_file"]
DEPOT = (depot.get_price, depot.get_stock, depot.get_order_item, depot.multiply)
DEMO = Suite(
    draw=lambda dice, split: (Case(query.query, query.expected) for query in read_queries(QUERIES)),
    environment=lambda case: MultiTool(tool_from_function(function)() for function in DEPOT),
)


def looped(task: str, folder: Path, model_path: str) -> tuple[int, int, int]:
    """How many cases there are, how many are solved, and the model calls."""
    if not (file := folder / f"loop-{task}.json").exists():
        loop = _loop(model_path)
        loop.model_calls = 0
        trials = score_agent(DEMO if task == "demo" else task, loop.agent, in_flight=10).trials
        cases = [{"solved": t.score.solved, "calls": t.calls, "answer": t.answer, "error": t.error} for t in trials]
        file.write_text(json.dumps({"model_calls": loop.model_calls, "cases": cases}, indent=1))
    stored = json.loads(file.read_text())
    return len(stored["cases"]), sum(case["solved"] for case in stored["cases"]), stored["model_calls"]


_loop = functools.cache(Loop)


def searched(task: str, folder: Path, model_path: str, method: str | None, address: str | None) -> tuple[int, int, int]:
    output = folder / (method or "default") / task
    flags = ["--input_query_file", QUERIES, "--tools", depot.__name__] if task == "demo" else ["--task", task]
    flags += [
        "--model_path",
        model_path,
        "--output_answer_file",
        str(output),
        *(["--method", method] if method else []),
    ]
    command = [sys.executable, "jobs/infer.py", *flags]
    submit = [
        str(Path(sys.executable).with_name("ray")),
        "job",
        "submit",
        "--address",
        str(address),
        "--working-dir",
        ".",
    ]
    subprocess.run(
        [*submit, "--", *command] if address else [*command, "--local"], cwd=ROOT, check=True, stdout=sys.stderr
    )
    records = [json.loads(file.read_text()) for file in (output / "records").glob("*.json")]
    return len(records), sum(r["solved"] for r in records), sum(r["counts"]["model_calls"] for r in records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--method", help="in place of the default")
    parser.add_argument("--ray_jobs", help="the address of a cluster's job server (default: run with --local)")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for task in ("demo", *BUILT_IN):
        results = {
            "loop": looped(task, arguments.folder, arguments.model_path),
            "toolgrove": searched(task, arguments.folder, arguments.model_path, arguments.method, arguments.ray_jobs),
        }
        for name, (cases, solved, calls) in results.items():
            print(f"{task}, {name}: {solved} of {cases} solved in {calls} model calls", flush=True)
