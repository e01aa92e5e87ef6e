"""What a model that `rl` trained on `desks` has gained on the 200 test cases, and on those with unseen tools apart.

python benchmarks/rl_gain.py MODEL FOLDER
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
from dataclasses import asdict

import engine
from benchmarks.measuring import report
from engine.evaluation.stats import difference
from engine.models.checkpoint import base_model
from engine.tasks.suites.desks import SUITE, UNSEEN


def solved(model: str, folder: Path) -> list[bool]:
    run = engine.infer(task="desks", model_path=model, output_answer_file=folder, local=True, disable_tqdm=True)
    if not run.ok:
        raise SystemExit(f"{folder}: {run.summary['errors']}")
    return [bool(record.solved) for record in run.records]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the output folder of `toolgrove rl --task desks --lora`")
    parser.add_argument("folder", type=Path, help="for the two runs")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    before = solved(base_model(arguments.model), arguments.folder / "before")
    after = solved(arguments.model, arguments.folder / "after")
    unseen = [case.setup["desk"] in {desk.__name__ for desk in UNSEEN} for case in SUITE.cases()]
    results = {}
    for name, kinds in {"all": (False, True), "seen_tools": (False,), "unseen_tools": (True,)}.items():
        pairs = [(old, new) for old, new, kind in zip(before, after, unseen, strict=True) if kind in kinds]
        gain = asdict(difference([[new - old for old, new in pairs]]))
        counts = dict(zip(("before", "after"), map(sum, zip(*pairs, strict=True)), strict=True))
        results[name] = {"cases": len(pairs), **counts, "gain": {key: round(value, 1) for key, value in gain.items()}}
    report(results, arguments.json)
