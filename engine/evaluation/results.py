"""What a report shows, as plain data. Every rate is a percentage, and None is unknown, never zero.

Names, queries, answers, reasons and trees are the text of users, models and tools: show them as text.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from engine.core.tables import write_csv, write_parquet
from engine.core.trajectory import TreeRow

FORMAT_VERSION = 1
Outcome = Literal["solved", "unsolved", "unsure", "missing", "failed", "judge_error"]
Preference = Literal["win", "tie", "loss", "undecided"]
MEAN = "mean"
_TEXTS = {"run", "subset", "judge", "query_id", "query", "outcome", "cause", "reason", "final_answer", "votes"}
_WHOLE = {"repeat", "repeats", "solved", "unsolved", "unsure", "missing", "failed", "judge_errors"}


@dataclass(frozen=True, slots=True)
class Rate:
    """A value with its 95% interval over queries. An imported row may have no interval."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    """Each attempt at a test query is in one count. `failed` is an outage during the run."""

    solved: int = 0
    unsolved: int = 0
    unsure: int = 0
    missing: int = 0
    failed: int = 0
    judge_errors: int = 0

    @property
    def total(self) -> int:
        return sum(asdict(self).values())

    @property
    def undecided(self) -> int:
        return self.failed + self.judge_errors


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """One run on one subset, or the mean of its subsets.

    While `tally.undecided` is not zero, `pass_rate.value` is a floor, and `pass_rate.high` allows for all of those
    being solved. `win_rate` is against the reference, with a tie as half. `rates` holds the others that apply:
    `sopr`, `sowr`, `fac`, `tooleval_pass_rate`, `pass@k`, `pass^k` and a suite's exact checks. `means` holds what
    is no percentage, such as a step ratio.
    """

    pass_rate: Rate | None = None
    win_rate: Rate | None = None
    tally: Tally = field(default_factory=Tally)
    rates: dict[str, Rate] = field(default_factory=dict)
    means: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    """Means for one attempt. `invented_rate` is a share of all calls, and `malformed_rate` of all replies."""

    tokens: float | None = None
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    model_calls: float | None = None
    tool_calls: float | None = None
    seconds: float | None = None
    cost: float | None = None
    invented_rate: float | None = None
    malformed_rate: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """A line of the leaderboard. One that is `imported` from a CSV file has rates and nothing else.

    `judge` says who decided the pass rate. `failures` counts the attempts that were not solved, by cause.
    """

    name: str
    judge: str
    overall: Score
    subsets: dict[str, Score]
    repeats: int = 1
    imported: bool = False
    spend: Spend = field(default_factory=Spend)
    failures: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    """A run against the reference, query by query.

    `difference` is the run's pass rate less the reference's, in points, over the `queries` decided for both, and
    `p_value` its two-sided paired test. `flip_rate` is the share of `judged_pairs` whose winner changed with their
    order. `left_out` counts the other queries, which one of the two did not attempt or has no verdict on.
    `mismatched` counts the ids that stand for different queries in the two.
    """

    run: str
    reference: str
    queries: int
    left_out: int = 0
    mismatched: int = 0
    difference: Rate | None
    p_value: float | None
    wins: int
    ties: int
    losses: int
    undecided: int
    judged_pairs: int
    flip_rate: float | None

    @property
    def sentence(self) -> str:
        """Which run is better, and how sure that is."""
        run, reference = f"“{self.run}”", f"“{self.reference}”"
        pair, gap, chance = f"{run} and {reference}", self.difference, self.p_value
        if self.mismatched:
            return f"{pair} cannot be compared, because they were given different queries."
        if gap is None or chance is None:
            return f"{pair} cannot be compared, because too few queries have a verdict in both."
        shared = f"{self.queries:,} shared {'query' if self.queries == 1 else 'queries'}"
        if abs(gap.value) < 0.05:
            return f"Neither run is shown to be better: {pair} have the same pass rate on {shared}."
        ahead, behind = (run, reference) if gap.value > 0 else (reference, run)
        lead = f"is {abs(gap.value):.1f} points higher on {shared}"
        often = "less than 0.1%" if chance < 0.001 else f"{chance:.1%}" if chance < 0.1 else f"{chance:.0%}"
        luck = f"chance alone would give a gap that large {often} of the time"
        if chance < 0.05:
            return f"{ahead} is better than {behind}: its pass rate {lead}, and {luck}."
        return f"{ahead} is not shown to be better than {behind}: its pass rate {lead}, but {luck}."


@dataclass(frozen=True, slots=True, kw_only=True)
class Agreement:
    """The judge `against` the exact scorers or a file of labels, over the `answers` that it was shown.

    `baseline` is what always giving the commonest label would score. `confusion` is label, then verdict, then count.
    """

    judge: str
    against: str
    answers: int
    rate: Rate
    baseline: float
    kappa: float | None
    confusion: dict[str, dict[str, int]]


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryResult:
    """One attempt at one query. `cause` is its key in `Row.failures`; `reason` is the judge's, or an error.

    In its `tree`, `chosen` marks the path that was judged. `about` is what the page shows around the tree.
    """

    run: str
    subset: str
    query_id: str
    repeat: int = 0
    query: str = ""
    outcome: Outcome
    cause: str | None = None
    reason: str | None = None
    final_answer: str | None = None
    votes: tuple[str, ...] = ()
    preference: Preference | None = None
    tokens: int | None = None
    model_calls: int | None = None
    tool_calls: int | None = None
    seconds: float | None = None
    cost: float | None = None
    tree: tuple[TreeRow, ...] = ()
    about: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Judging:
    """The judge's work. Tokens and cost cover all the verdicts used, `asked` now or `reused` from the store."""

    judge: str
    asked: int = 0
    reused: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Results:
    """`rows` are in the order given, with imported ones last. A row may lack some of the `subsets`."""

    rows: tuple[Row, ...]
    subsets: tuple[str, ...]
    reference: str | None = None
    comparisons: tuple[Comparison, ...] = ()
    agreements: tuple[Agreement, ...] = ()
    warnings: tuple[str, ...] = ()
    judging: Judging | None = None
    queries: tuple[QueryResult, ...] = field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        """Whether the judge gave every verdict that it was asked for."""
        return not (self.judging and self.judging.errors)

    def row(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def summary(self) -> dict[str, Any]:
        """All but the queries, as JSON data."""
        return {
            "toolgrove_evaluation": FORMAT_VERSION,
            "subsets": list(self.subsets),
            "reference": self.reference,
            "rows": [asdict(row) for row in self.rows],
            "comparisons": [asdict(comparison) for comparison in self.comparisons],
            "agreements": [asdict(agreement) for agreement in self.agreements],
            "judging": asdict(self.judging) if self.judging else None,
            "warnings": list(self.warnings),
        }


_TEXTS |= {"preference"}


def table_files(results: Results) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content. Parquet holds text as it is, and CSV guards it against spreadsheets."""
    for name, rows in (("leaderboard", list(_leaderboard(results))), ("queries", list(map(_query, results.queries)))):
        columns = {c: "string" if c in _TEXTS else "int64" if c in _WHOLE else "float64" for row in rows for c in row}
        yield f"{name}.parquet", write_parquet(columns, rows, "toolgrove_evaluation", FORMAT_VERSION)
        yield f"{name}.csv", write_csv(list(columns), rows)


def _leaderboard(results: Results) -> Iterator[dict[str, Any]]:
    for row in results.rows:
        for subset, score in ((MEAN, row.overall), *row.subsets.items()):
            cells: dict[str, Any] = {"run": row.name, "subset": subset, "judge": row.judge, "repeats": row.repeats}
            for name, rate in {"pass_rate": score.pass_rate, "win_rate": score.win_rate, **score.rates}.items():
                ends = (rate.value, rate.low, rate.high) if rate else (None, None, None)
                cells |= zip((name, f"{name}_low", f"{name}_high"), ends, strict=True)
            if not row.imported:
                cells |= asdict(score.tally) | score.means | (asdict(row.spend) if score is row.overall else {})
            yield cells


def _query(query: QueryResult) -> dict[str, Any]:
    cells = {field.name: getattr(query, field.name) for field in fields(query) if field.name not in ("tree", "about")}
    return cells | {"votes": " ".join(query.votes)}
