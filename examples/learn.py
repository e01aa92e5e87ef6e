"""The whole loop on a built-in task: make data, fine-tune, search, train on preferences, and score each model.

    python examples/learn.py --output_dir runs/learn

Every stage resumes, so the same command continues after an interruption.
"""

import argparse
import sys
from pathlib import Path

from engine import InputError, Run, ToolgroveError, infer, train
from engine.data.preprocess import preprocess
from engine.evaluation.stats import difference
from engine.models.checkpoint import PACK

RECIPES = Path(__file__).parent / "recipes"


def learn(given: argparse.Namespace) -> dict[str, Run]:
    folder = Path(given.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    rows, pairs, sft, dpo = (folder / name for name in ("rows.jsonl", "pairs.jsonl", "sft", "dpo"))

    def tune(recipe: str, model: str | Path, data: Path, output: Path) -> None:
        train(config=RECIPES / recipe, model=model, data=data, output=output, local=given.local)

    def run(name: str, model: str | Path, **settings: object) -> Run:
        print(f"== {name}", file=sys.stderr)
        common = {"task": given.task, "task_cases": given.test_cases, "temperature": 0, "max_new_tokens": 64}
        return infer(model=model, output=folder / "runs" / name, local=True, **common | settings)

    print("== fine-tune on reference solutions", file=sys.stderr)
    preprocess(task=given.task, task_cases=given.train_cases, model=given.model, output=rows)
    tune("small_sft.yaml", given.model, rows, sft)
    runs = {
        "sft": run("sft", sft),
        "untrained": run("untrained", given.model, prompt_pack=sft / PACK),
        "examples": run("examples", given.model),
    }
    if given.search_cases:
        fresh = {"task_split": "train", "task_seed": 1, "task_cases": given.search_cases}
        search = {"method": "DFS_woFilter_w2", "max_model_calls": 12, "temperature": given.temperature}
        trees = [run(f"search-{seed}", sft, seed=seed, **fresh, **search).folder for seed in range(given.searches)]
        print("== train on the searches' preferences", file=sys.stderr)
        try:
            preprocess(runs=trees, only_passed=True, pairs=True, model=sft, output=pairs)
        except InputError as error:
            print(f"No round of DPO: {error}", file=sys.stderr)
            return runs
        tune("small_dpo.yaml", sft, pairs, dpo)
        runs["dpo"] = run("dpo", dpo)
    return runs


def report(runs: dict[str, Run]) -> None:
    passed = {name: [bool(record.solved) for record in run.records] for name, run in runs.items()}
    for name in ("untrained", "examples", "sft", "dpo"):
        if name in passed:
            print(f"{name:<10} solved {sum(passed[name])} of {len(passed[name])}")
    for new, old in (("sft", "untrained"), ("sft", "examples"), ("dpo", "sft")):
        if new in passed and (gain := difference([[a - b for a, b in zip(passed[new], passed[old], strict=True)]])):
            print(
                f"{new} over {old}: {gain.value:+.1f} points (paired 95% interval {gain.low:+.1f} to {gain.high:+.1f})"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="relational")
    parser.add_argument("--train_cases", type=int, default=300)
    parser.add_argument("--test_cases", type=int, default=100)
    parser.add_argument("--search_cases", type=int, default=60, help="0 leaves out search and DPO")
    parser.add_argument("--searches", type=int, default=2, help="of each case, with different seeds")
    parser.add_argument("--temperature", type=float, default=1.2, help="of the searches: pairs need some failures")
    parser.add_argument("--local", action="store_true", help="train without Ray, as the searches run")
    try:
        report(learn(parser.parse_args()))
    except ToolgroveError as error:
        sys.exit(f"learn: {error}")
