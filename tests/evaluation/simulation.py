"""How often the 95% intervals hold the true rate. `python -m tests.evaluation.simulation` prints it."""

from collections.abc import Callable

import numpy as np

from engine.evaluation import stats
from engine.evaluation.results import Rate

Trial = Callable[[np.random.Generator], tuple[Rate | None, float]]
SIZES = (163, 153, 158, 106, 124, 61)


def plain(size: int) -> Trial:
    def trial(random: np.random.Generator) -> tuple[Rate | None, float]:
        truth = random.uniform(0.03, 0.97)
        return stats.rate([(random.random(size) < truth).tolist()]), truth

    return trial


def six_subsets(random: np.random.Generator) -> tuple[Rate | None, float]:
    truths = random.uniform(0.1, 0.9, len(SIZES))
    return stats.rate((random.random(n) < p).tolist() for n, p in zip(SIZES, truths, strict=True)), truths.mean()


def repeats(random: np.random.Generator) -> tuple[Rate | None, float]:
    """Queries differ in how hard they are, so a query's four repeats go together."""
    truth = random.uniform(0.1, 0.9)
    chances = random.beta(truth, 1 - truth, 100)
    return stats.rate([(random.binomial(4, chances) / 4).tolist()]), truth


def wins_and_ties(random: np.random.Generator) -> tuple[Rate | None, float]:
    shares = random.dirichlet([3, 3, 3])
    return stats.rate([random.choice([1, 0.5, 0], 100, p=shares).tolist()]), shares[0] + shares[1] / 2


def paired(random: np.random.Generator) -> tuple[Rate | None, float]:
    shares = random.dirichlet([3, 12, 2])
    return stats.difference([random.choice([1, 0, -1], 150, p=shares).tolist()]), shares[0] - shares[2]


SCENARIOS: dict[str, Trial] = {
    "30 queries": plain(30),
    "163 queries": plain(163),
    "mean of six subsets": six_subsets,
    "four repeats": repeats,
    "win rate with ties": wins_and_ties,
    "paired difference": paired,
}


def coverage(name: str, trials: int) -> float:
    random, held = np.random.default_rng(0), 0
    for _ in range(trials):
        rate, truth = SCENARIOS[name](random)
        held += rate.low <= 100 * truth <= rate.high
    return 100 * held / trials


if __name__ == "__main__":
    for name in SCENARIOS:
        print(f"{name}: {coverage(name, 20_000):.1f}%")
