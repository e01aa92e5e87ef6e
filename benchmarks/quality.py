"""What the options cost and gain on real text: perplexity under int8, and the demo with each option."""

import sys
from pathlib import Path

# In place of this file's folder, where `engine.py` would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import math
import tempfile

import torch

from benchmarks.measuring import report, run_watched
from benchmarks.workload import MODEL, Workload, add_data_flag, load_workload
from engine.models.checkpoint import Checkpoint
from engine.models.local.choice import choose_runner
from engine.models.local.loading import load_model
from engine.models.local.runner import Feed, State

DEMOS = {"exact": [], "exact_without_speculation": ["--no_speculate"], "int8": ["--dtype", "int8"]}


@torch.inference_mode()
def perplexity(workload: Workload, *, int8: bool) -> dict:
    """Over every token of each search's last prompt and reply."""
    runner = choose_runner(*load_model(Checkpoint(path=workload.model, device="cpu")), int8=int8)
    loss, count = 0.0, 0
    for search in workload.searches:
        tokens = search[-1].prompt + search[-1].reply
        pages = math.ceil(len(tokens) / runner.page_tokens)
        runner.allocate(pages)
        state = State(list(range(pages)))
        for start in range(0, len(tokens) - 1, runner.step_tokens):
            targets = tokens[start + 1 : start + 1 + runner.step_tokens]
            logits = runner.forward([Feed(state, tokens[start : start + len(targets)], len(targets))])
            loss += float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum"))
            count += len(targets)
    return {"perplexity": round(math.exp(loss / count), 4), "tokens": count}


def demo(flags: list[str]) -> tuple[dict, list[bytes]]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "engine", "demo", "--local", "--json", "--output_answer_file", folder, *flags]
        summary = run_watched(command, lambda processes: None)
        trees = [path.read_bytes() for path in sorted(Path(folder).glob("*_CoT*.json"))]
    return {name: summary[name] for name in ("solved", "queries", "seconds", "completion_tokens")}, trees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    runs = {name: demo(flags) for name, flags in DEMOS.items()}
    demos = {
        name: figures | {"trees_equal_to_exact": sum(a == b for a, b in zip(trees, runs["exact"][1], strict=True))}
        for name, (figures, trees) in runs.items()
    }
    workload = load_workload(arguments.data, MODEL, 6)
    text = {"exact": perplexity(workload, int8=False), "int8": perplexity(workload, int8=True)}
    report({"text": text, "demo": demos}, arguments.json)


if __name__ == "__main__":
    main()
