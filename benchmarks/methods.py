"""CoT@1, CoT@3 and DFSDT with a real model on the built-in suites, at one token budget. A rerun resumes."""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse

from engine import infer
from engine.cli.main import main
from engine.tasks.suite import BUILT_IN

METHODS = {"CoT@1": "CoT@1", "CoT@3": "CoT@3", "DFSDT": "DFS_woFilter_w2"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and the report")
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m", help="solves, and judges")
    parser.add_argument("--cases", type=int, default=20, help="from each suite")
    parser.add_argument("--max_total_tokens", type=int, default=24_000, help="for one case")
    arguments = parser.parse_args()
    for task in BUILT_IN:
        for name, method in METHODS.items():
            run = infer(
                task=task,
                task_cases=100,
                limit=arguments.cases,
                method=method,
                model_path=arguments.model_path,
                max_total_tokens=arguments.max_total_tokens,
                output_answer_file=arguments.folder / name / task,
                local=True,
            )
            print(f"{task}, {name}: {run.summary['solved']} solved in {run.summary['seconds']:.0f} s", file=sys.stderr)
    runs = [str(arguments.folder / name) for name in METHODS]
    output = str(arguments.folder / "evaluation")
    sys.exit(main(["evaluate", *runs, "--judge_path", arguments.model_path, "--output", output, "--local"]))
