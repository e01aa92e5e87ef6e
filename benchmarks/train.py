"""Supervised tokens a second on ToolLLaMA's rows: merged, one unpadded row a pass, and padded as upstream pads.

    python benchmarks/train.py DATA/toolbench/train/*.json

Each way runs the forward and backward pass of the same model on the same tokens. The optimiser's step is left
out, since it costs the same for equal batches. The ways take turns tree by tree, so they share any noise.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

from benchmarks.measuring import report
from engine.training.samples import Samples, Tokenising, read_blocks
from engine.training.scoring import Example, LabelScorer, merge, pad


def measure(given: argparse.Namespace) -> dict:
    tokenising = Tokenising(path=given.model, identity="", format="toolllama", limit=given.context)
    samples = Samples([tokenising.table(block) for path in given.files for block in read_blocks(path, "rows")])
    trees = [samples.examples([index]) for index in samples.rows.nonzero()[0]]
    stock, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype).train() for _ in range(2)
    )
    score = LabelScorer(ours, ours, ours.device, given.context)

    def merged(rows: list[Example]) -> float:
        loss = -score(rows).sum()
        loss.backward()
        return loss.item()

    def separate(row: Example, length: int = 0) -> float:
        tokens, labels = map(torch.tensor, pad([row], length))
        mask = (torch.arange(tokens.shape[1]) < len(row.tokens))[None]
        loss = stock(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss * len(row.labels)
        loss.backward()
        return loss.item()

    seconds, busy, losses = Counter(), Counter(), Counter()

    def timed(way: str, work, *arguments) -> None:
        started, worked = time.perf_counter(), time.process_time()
        losses[way] += work(*arguments)
        seconds[way] += time.perf_counter() - started
        busy[way] += time.process_time() - worked

    warm_up = Example(trees[0][0].tokens[:256], 200)
    merged([warm_up])
    separate(warm_up)
    for tree in trees:
        timed("merged", merged, tree)
        for row in tree:
            timed("unpadded", separate, row)
    rows = [row for tree in trees for row in tree]
    # Every padded row has one shape, and so one cost.
    for row in rows[: given.padded_rows]:
        timed("padded", separate, row, given.context)
    for clock in (seconds, busy):
        clock["padded"] *= len(rows) / len(rows[: given.padded_rows])
    labels = sum(len(row.labels) for row in rows)
    return {
        "rows": len(rows),
        "dropped_rows": samples.dropped,
        "supervised_tokens": labels,
        "tokens": {
            "merged": sum(len(merge(tree).tokens) for tree in trees),
            "unpadded": sum(len(row.tokens) for row in rows),
            "padded": len(rows) * given.context,
        },
        "loss": {way: round(losses[way] / labels, 4) for way in ("merged", "unpadded")},
        "supervised_tokens_per_second": {way: round(labels / spent, 2) for way, spent in seconds.items()},
        "merged_over": {way: round(seconds[way] / seconds["merged"], 2) for way in ("unpadded", "padded")},
        "merged_over_by_cpu_time": {way: round(busy[way] / busy["merged"], 2) for way in ("unpadded", "padded")},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", help="ToolLLaMA's training files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--padded_rows", type=int, default=1, help="how many padded rows to time")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    report(measure(arguments), arguments.json)
