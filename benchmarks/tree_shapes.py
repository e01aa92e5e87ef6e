"""The sample trees as lengths alone, for a machine that has neither the data nor a tokenizer.

python -m benchmarks.tree_shapes --data DIR   # prints the table again
"""

import argparse
from itertools import accumulate, pairwise
from os.path import commonprefix

import numpy as np

#: For each model call of each tree: the earlier call, counted across the trees, whose prompt it shares most of, and
#: then in tokens the shared part, the prompt and the reply.
# fmt: off
TREES = [
    [(0, 0, 848, 22), (0, 847, 1423, 50), (1, 1422, 1588, 112)],
    [(0, 789, 848, 22), (3, 847, 1423, 35), (4, 1422, 1475, 63), (5, 1474, 2091, 342)],
    [(0, 366, 1675, 51), (7, 1674, 1789, 54), (8, 1788, 2071, 22), (9, 2070, 2646, 695)],
    [(0, 366, 2351, 32), (11, 2350, 2498, 35), (12, 2497, 2649, 43), (13, 2648, 2772, 40), (14, 2771, 2892, 82)],
    [(0, 366, 946, 36), (16, 945, 1076, 50), (17, 1075, 1181, 32), (17, 1072, 1404, 135), (18, 1080, 1305, 92),
     (16, 942, 1207, 263), (17, 950, 1264, 123)],
    [(11, 2291, 2350, 34), (23, 2349, 2814, 34), (24, 2813, 3032, 35), (25, 3031, 3183, 89), (26, 3182, 3273, 27),
     (26, 3179, 3479, 121), (27, 3187, 3384, 35), (29, 3383, 3534, 36), (29, 3380, 3744, 133), (25, 3028, 3497, 129),
     (26, 3036, 3241, 220), (33, 3240, 3462, 220)],
]
# fmt: on

Search = list[tuple[list[int], int]]


def searches(copies: int, vocabulary: int, shrink: int = 1) -> list[Search]:
    """Random prompts of these shapes, each with its reply's length. Copies share only what all the trees share."""
    random = np.random.default_rng(copies)
    calls = [call for tree in TREES for call in tree]
    opening = random.integers(vocabulary, size=min(call[1] for call in calls[1:]) // shrink).tolist()
    found = []
    for _ in range(copies):
        made: Search = []
        for earlier, shared, prompt, reply in calls:
            start = made[earlier][0][: shared // shrink] if made else opening
            rest = random.integers(vocabulary, size=prompt // shrink - len(start)).tolist()
            made.append((start + rest, max(reply // shrink, 1)))
        found += [made[first:last] for first, last in pairwise(accumulate(map(len, TREES), initial=0))]
    return found


def measure(trees: list[list]) -> list[list[tuple[int, int, int, int]]]:
    """The table for the steps of a `Workload`."""
    prompts: list[list[int]] = []
    table = []
    for tree in trees:
        table.append([])
        for step in tree:
            shared = [len(commonprefix([prompt, step.prompt])) for prompt in prompts] or [0]
            table[-1].append((shared.index(max(shared)), max(shared), len(step.prompt), len(step.reply)))
            prompts.append(step.prompt)
    return table


if __name__ == "__main__":
    from benchmarks.workload import MODEL, add_data_flag, load_workload

    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    print(*measure(load_workload(parser.parse_args().data, MODEL, len(TREES)).searches), sep="\n")
