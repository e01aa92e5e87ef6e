"""Made-up results, for tests of the page."""

from collections import Counter

from engine.core.trajectory import TreeRow
from engine.evaluation import stats
from engine.evaluation.results import (
    Agreement,
    Comparison,
    Judging,
    QueryResult,
    Rate,
    Results,
    Row,
    Score,
    Spend,
    Tally,
)

#: The first call is given up, and the second leads to the answer.
TREE = (
    TreeRow(id=0, parent=None, thought="I look up the tide.", chosen=True),
    TreeRow(id=1, parent=0, name="tide", arguments='{"port": "Atlantis"}', observation="no such port", code=11),
    TreeRow(id=2, parent=1, name="Finish", arguments='{"return_type": "give_up_and_restart"}', code=4),
    TreeRow(
        id=3, parent=0, name="tide", arguments='{"port": "Brest"}', observation="high at noon", code=0, chosen=True
    ),
    TreeRow(id=4, parent=3, name="Finish", arguments='{"final_answer": "At noon."}', code=3, chosen=True),
)


def attempt(run, subset, number, solved, **changes):
    fields = {
        "query": f"When is high tide on day {number}?",
        "outcome": "solved" if solved else "unsolved",
        "cause": None if solved else ("wrong_answer", "gave_up")[number % 2],
        "final_answer": f"At noon, says {run} of {subset} {number}.",
        "tokens": 900 + number,
        "tree": TREE,
    }
    return QueryResult(run=run, subset=subset, query_id=str(number), **fields | changes)


def score(attempts):
    solved = [attempt.outcome == "solved" for attempt in attempts]
    return Score(
        pass_rate=stats.rate([solved]),
        win_rate=Rate(50, 40, 60),
        tally=Tally(solved=sum(solved), unsolved=len(solved) - sum(solved)),
    )


def results(runs=None, subsets=("near", "far", "deep"), size=10):
    """`runs` gives each name its tenths solved, on the first subset, and its tokens. Each subset solves one less."""
    runs = runs or {"chain": (4, 9000), "tree": (8, 21000), "retries": (6, 100000)}
    rows, queries = [], []
    for name, (tenths, tokens) in runs.items():
        made = {s: [attempt(name, s, n, n % 10 < tenths - i) for n in range(size)] for i, s in enumerate(subsets)}
        own = [one for listed in made.values() for one in listed]
        queries += own
        rows.append(
            Row(
                name=name,
                judge="exact",
                overall=score(own),
                subsets={subset: score(listed) for subset, listed in made.items()},
                spend=Spend(tokens=tokens, model_calls=4.5, malformed_rate=0),
                failures=dict(Counter(one.cause for one in own if one.cause)),
            )
        )
    reference, *others = runs
    counts = {"queries": 30, "wins": 12, "ties": 18, "losses": 0, "undecided": 0, "judged_pairs": 9, "flip_rate": 22.2}
    confusion = {"solved": {"solved": 40, "unsolved": 5}, "unsolved": {"solved": 15, "unsolved": 30}}
    return Results(
        rows=tuple(rows),
        subsets=tuple(subsets),
        reference=reference,
        comparisons=tuple(
            Comparison(run=name, reference=reference, difference=Rate(20, -4, 41), p_value=0.0004, **counts)
            for name in others
        ),
        agreements=(
            Agreement(
                judge="m",
                against="exact",
                answers=90,
                rate=Rate(77.8, 68, 85),
                baseline=50,
                kappa=0.56,
                confusion=confusion,
            ),
        ),
        judging=Judging(judge="m", asked=90, prompt_tokens=40000),
        queries=tuple(queries),
    )
