"""Trees against flat GRPO on `desks`, at equal generated tokens. It draws a chart, and a rerun resumes.

python benchmarks/rl_curves.py FOLDER
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import math
from itertools import count, product
from statistics import fmean

import numpy as np

import engine
from benchmarks.chart import Chart
from benchmarks.measuring import report

TOKENS = 60_000
#: A flat step generates more tokens, so fewer of them lie between validations.
METHODS = {"trees": {"forks": 4, "eval_steps": 10}, "flat": {"forks": 0, "eval_steps": 7}}
COLOURS = {"trees": "#1f6fd1", "flat": "#c4501b"}
Curve = list[tuple[float, float]]


def chart(curves: dict[tuple[str, int], Curve]) -> str:
    most = 20_000 * math.ceil(max(curve[-1][0] for curve in curves.values()) / 20_000)
    plot = Chart(most, 0, 1, right=90)
    plot.axes("Validation cases solved", "Tokens generated", 20_000, {k / 4: f"{k / 4:.0%}" for k in range(5)})
    x, y, parts = plot.x, plot.y, plot.parts
    for place, ((method, seed), curve) in enumerate(curves.items()):
        points, colour = " ".join(f"{x(tokens)},{y(share)}" for tokens, share in curve), COLOURS[method]
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{6 * seed}"'
        parts += [f'<polyline points="{points}" {stroke}/>', f'<path d="M70 {48 + 16 * place}h30" {stroke}/>']
        parts += [f'<circle cx="{x(tokens)}" cy="{y(share)}" r="3" fill="{colour}"/>' for tokens, share in curve]
        plot.text(106, 52 + 16 * place, f"{method}, seed {seed}", "start", colour)
    return plot.svg()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the four models and the chart")
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    shared, histories = {"task": "desks", "model_path": arguments.model_path, "lora": True}, {}
    for seed, (method, own) in product((0, 1), METHODS.items()):
        for steps in count(2 * own["eval_steps"], own["eval_steps"]):
            done = engine.rl(
                **shared, **own, max_steps=steps, seed=seed, output_dir=arguments.folder / f"{method}-{seed}"
            )
            histories[method, seed] = done.history
            if done.summary["total_tokens"] >= TOKENS:
                break
    curves = {
        run: [(point["total_tokens"], point["eval_reward"]) for point in history if "eval_reward" in point]
        for run, history in histories.items()
    }
    (arguments.folder / "rl.svg").write_text(chart(curves))
    # Each step has new tasks, so the rollouts' own reward is a held-out score too.
    results = {}
    for (method, seed), history in histories.items():
        halves = [[p["reward"] for p in history[1:] if 0 < p["total_tokens"] / TOKENS - k / 2 <= 0.5] for k in (0, 1)]
        tokens, shares = zip(*curves[method, seed], strict=True)
        results[f"{method}-{seed}"] = {
            "validations": [[spent, round(100 * share, 1)] for spent, share in curves[method, seed]],
            "solved_at_half_and_all": [round(100 * float(np.interp(TOKENS * k, tokens, shares)), 1) for k in (0.5, 1)],
            "rollout_reward_by_half": [round(fmean(half), 2) for half in halves],
        }
    report({"tokens": TOKENS, **results}, arguments.json)
