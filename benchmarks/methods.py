"""Accuracy against tokens for each search method, with a real model. It draws a chart, and a rerun resumes.

python benchmarks/methods.py BFCL_DATA FOLDER
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import math

import engine
from benchmarks.chart import Chart
from engine.cli.tables import print_results
from engine.execution import Executor
from engine.inference.job import check_job, run_job
from engine.inference.run_folder import RunFolder

METHODS = {
    "CoT@1": {},
    "CoT@3": {"method": "CoT@3"},
    "DFSDT": {"method": "DFS_woFilter_w2"},
    "Vote@5": {"method": "Vote@5"},
    "BestFirst_w3": {"method": "BestFirst_w3"},
}
CATEGORIES = ("live_simple", "parallel", "parallel_multiple", "irrelevance")


def chart(results: engine.Results) -> str:
    """Each method's points over the first, with the paired 95% interval, against its tokens."""
    gains = {each.run: each.difference for each in results.comparisons}
    low, high = min(-2, *(each.low for each in gains.values())), max(6, *(each.high for each in gains.values()))
    most = 1000 * math.ceil(max(row.spend.tokens for row in results.rows) * 1.2 / 1000)
    plot = Chart(most, low, high, right=16)
    title = "Points of accuracy over one attempt, with paired 95% intervals"
    levels = {points: f"{points:+}" for points in range(2 * math.ceil(low / 2), math.floor(high) + 1, 2)}
    plot.axes(title, "Prompt and reply tokens for one case", 1000, levels, dark=0)
    x, y, parts = plot.x, plot.y, plot.parts
    for place, row in enumerate(sorted(results.rows, key=lambda row: row.spend.tokens)):
        gain, across = gains.get(row.name), x(row.spend.tokens)
        value, ends = (gain.value, (gain.low, gain.high)) if gain else (0, (0, 0))
        parts.append(f'<path d="M{across} {y(ends[0])}V{y(ends[1])}" stroke="#1f6fd1" stroke-width="2"/>')
        parts.append(f'<circle cx="{across}" cy="{y(value)}" r="4" fill="#1f6fd1"/>')
        down = y(ends[1]) - 6 if place % 2 else y(ends[0]) + 16
        plot.text(across, down, f"{row.name}, {row.overall.pass_rate.value:.1f}%", "middle" if gain else "end")
    return plot.svg()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="your copy of BFCL")
    parser.add_argument("folder", type=Path, help="for the runs, the report and the chart")
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--cases", type=int, default=50, help="from each of four BFCL categories, and from `maths`")
    arguments = parser.parse_args()
    tasks = {name: engine.bfcl_suite(arguments.data, name) for name in CATEGORIES} | {"maths": "maths"}
    shared = {"model_path": arguments.model_path, "dtype": "int8", "task_cases": arguments.cases, "disable_tqdm": True}
    first = check_job(engine.Settings(task=tasks[CATEGORIES[0]], **shared))
    # The methods take turns on each task, so that its prompts are computed once.
    with Executor().sharing(first.work(RunFolder(str(arguments.folder)))) as executor:
        for name, task in tasks.items():
            for method, own in METHODS.items():
                place = arguments.folder / method / name
                run = run_job(engine.Settings(task=task, output_answer_file=place, **shared, **own), executor)
                print(
                    f"{name}, {method}: {run.summary['solved']} solved in {run.summary['seconds']:.0f} s",
                    file=sys.stderr,
                )
    results = engine.evaluate(
        [arguments.folder / method for method in METHODS], output=arguments.folder / "report", local=True
    )
    (arguments.folder / "methods.svg").write_text(chart(results))
    sys.exit(print_results(results, str(arguments.folder), as_json=False))
