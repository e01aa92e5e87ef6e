"""From graded attempts to the leaderboard's rows, their comparisons, and the judge's agreement with labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.core.tables import plain_cell, read_sheet
from engine.evaluation import stats
from engine.evaluation.grading import EXACT, Graded, Grades, Key, cause
from engine.evaluation.results import Agreement, Comparison, Preference, Rate, Row, Score, Spend
from engine.evaluation.run_set import Attempt, RunSet
from engine.evaluation.settings import Price
from engine.evaluation.stats import PASSED, WON, WON_OUTRIGHT, WORTH, floor_rate, preference, tally, tooleval_chance
from engine.toolbench.subsets import OVERALL, Standing, query_id
from engine.toolbench.verdict_files import Votes

#: One run on one subset: for each test query, its repeats.
Sheet = list[list[Graded]]
UNRECORDED = "not recorded"
_Z = 1.96
_LABELS = {
    **dict.fromkeys(("solved", "true", "1", "1.0", "yes", "passed"), "solved"),
    **dict.fromkeys(("unsolved", "false", "0", "0.0", "no", "failed"), "unsolved"),
    "unsure": "unsure",
}
#: In the order of a `Key`.
_PLACES = ("run", "subset", "repeat")


def sheets_of(run: str, grades: Grades) -> dict[str, Sheet]:
    sheets: dict[str, Sheet] = {}
    for (subset, _), runs in grades.items():
        if run in runs:
            sheets.setdefault(subset, []).append(runs[run])
    return sheets


def flat(sheets: Iterable[Sheet]) -> list[Graded]:
    return [graded for sheet in sheets for repeats in sheet for graded in repeats]


def judges_of(sheets: Iterable[Sheet]) -> set[str]:
    """Who decided the outcomes. An attempt without an answer needs no judge."""
    return {g.votes.judge or UNRECORDED for g in flat(sheets) if g.votes and (g.opinion or g.votes.judge == EXACT)}


def row(name: str, grades: Grades, price: Price | None, *, compat: bool) -> Row:
    sheets = sheets_of(name, grades)
    everything = flat(sheets.values())
    return Row(
        name=name,
        judge=", ".join(sorted(judges_of(sheets.values()))) or "none needed",
        overall=_score(list(sheets.values()), compat),
        subsets={subset: _score([sheet], compat) for subset, sheet in sheets.items()},
        repeats=min(len(sheet[0]) for sheet in sheets.values()),
        spend=_spend([graded.attempt for graded in everything], price),
        failures=dict(Counter(filter(None, map(cause, everything))).most_common()),
    )


def _score(sheets: list[Sheet], compat: bool) -> Score:
    def rate(
        value: Callable[[Graded], float | None], applies: Callable[[Graded], object] = lambda _: True
    ) -> Rate | None:
        """Over the subsets in which the measure applies to some attempt."""
        kept = [sheet for sheet in sheets if any(map(applies, flat([sheet])))]
        return floor_rate([[list(map(value, repeats)) for repeats in sheet] for sheet in kept])

    def voted(value: Callable[[Votes], float | None]) -> Callable[[Graded], float | None]:
        return lambda g: value(g.votes) if g.votes else PASSED[g.outcome]

    def won(worth: Mapping[Preference, float | None]) -> Rate | None:
        """Over the attempts that the reference made too."""
        ballots = [[[g.ballot for g in repeats if g.ballot] for repeats in sheet] for sheet in sheets]
        scores = [[[worth[preference(each)] for each in own] for own in sheet if own] for sheet in ballots]
        return floor_rate(list(filter(None, scores)))

    def checked(name: str) -> Rate | None:
        """Over the queries that expect this, and those of which that is not known since no attempt was scored."""

        def applies(repeats: list[Graded]) -> bool:
            return any(name in g.attempt.checks for g in repeats) or not any(g.attempt.checks for g in repeats)

        def value(g: Graded) -> float | None:
            return None if g.outcome == "failed" else float(g.attempt.checks.get(name, False))

        kept = [sheet for sheet in sheets if any(name in g.attempt.checks for g in flat([sheet]))]
        return floor_rate([[list(map(value, repeats)) for repeats in filter(applies, sheet)] for sheet in kept])

    everything = flat(sheets)
    checks = [(name, value) for graded in everything for name, value in graded.attempt.checks.items()]
    rates = {
        "sopr": rate(voted(stats.soft_score), lambda g: g.votes and g.votes.judge != EXACT),
        "sowr": won(WON_OUTRIGHT),
        "fac": rate(lambda g: WORTH.get(g.fac) if g.fac else PASSED[g.outcome], lambda g: g.fac),
        "tooleval_pass_rate": rate(voted(tooleval_chance), lambda g: g.votes and g.votes.solvable),
        **{f"exact_{name}": checked(name) for name in sorted({n for n, value in checks if isinstance(value, bool)})},
    }
    counts = tally(graded.outcome for graded in everything)
    repeats = min(len(sheet[0]) for sheet in sheets)
    if repeats > 1 and not counts.undecided:
        solved = [[(sum(g.outcome == "solved" for g in query), len(query)) for query in sheet] for sheet in sheets]
        for sign, chance in (("@", stats.pass_at), ("^", stats.pass_all)):
            for k in range(2, repeats + 1):
                rates[f"pass{sign}{k}"] = stats.rate([chance(k, *query) for query in sheet] for sheet in solved)
    measured = sorted({name for name, value in checks if isinstance(value, float)})
    return Score(
        pass_rate=rate(voted(tooleval_chance) if compat else lambda g: PASSED[g.outcome]),
        win_rate=rates["sowr"] if compat else won(WON),
        tally=counts,
        rates={name: value for name, value in rates.items() if value},
        means={name: fmean(value for other, value in checks if other == name) for name in measured},
    )


def cost(attempt: Attempt, price: Price | None) -> float | None:
    counts = attempt.counts
    if price is None or "prompt_tokens" not in counts:
        return None
    return price.of(counts["prompt_tokens"], counts["completion_tokens"], counts.get("cached_tokens", 0))


def _spend(attempts: list[Attempt], price: Price | None) -> Spend:
    """Over the attempts that ran to their end."""
    attempts = [attempt for attempt in attempts if attempt.answer]

    def mean(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    def count(name: str) -> float | None:
        return mean(attempt.counts.get(name) for attempt in attempts)

    def share(part: float | None, whole: float | None) -> float | None:
        return 100 * part / whole if part is not None and whole else None

    return Spend(
        **{name: count(name) for name in ("tokens", "prompt_tokens", "completion_tokens", "model_calls", "tool_calls")},
        seconds=mean(attempt.seconds for attempt in attempts),
        cost=mean(cost(attempt, price) for attempt in attempts),
        invented_rate=share(count("invented_calls"), count("calls")),
        malformed_rate=share(count("malformed"), count("model_calls")),
    )


def comparison(run: str, reference: str, grades: Grades, *, compat: bool) -> Comparison:
    def attempted(repeats: list[Graded]) -> list[Graded]:
        return [graded for graded in repeats if graded.outcome != "missing"]

    def passed(repeats: list[Graded]) -> float | None:
        scores = [tooleval_chance(g.votes) if compat and g.votes else PASSED[g.outcome] for g in attempted(repeats)]
        known = [score for score in scores if score is not None]
        return fmean(known) if known else None

    def texts(repeats: list[Graded]) -> set[str]:
        return {graded.attempt.query.strip() for graded in repeats if graded.attempt.answer}

    changes: dict[str, list[float]] = {}
    for (subset, _), runs in grades.items():
        ours, theirs = passed(runs.get(run, [])), passed(runs.get(reference, []))
        if ours is not None and theirs is not None:
            changes.setdefault(subset, []).append(ours - theirs)
    ballots = [graded.ballot for graded in flat(sheets_of(run, grades).values()) if graded.ballot]
    preferences = Counter(map(preference, ballots))
    judged = sum(ballot.judged for ballot in ballots)
    # Were most queries open, the rest would be those that needed no judge, and no fair sample.
    both = [runs for runs in grades.values() if run in runs and reference in runs]
    shared = sum(bool(attempted(runs[run]) and attempted(runs[reference])) for runs in both)
    queries = sum(map(len, changes.values()))
    fair = queries > shared / 2 and any(g.outcome != "judge_error" for g in _judged(run, reference, grades))
    return Comparison(
        run=run,
        reference=reference,
        queries=queries,
        left_out=len(both) - queries,
        mismatched=sum(bool(a and b and a != b) for a, b in ((texts(r[run]), texts(r[reference])) for r in both)),
        difference=stats.difference(changes.values()) if fair else None,
        p_value=stats.paired_p_value(changes.values()) if fair else None,
        wins=preferences["win"],
        ties=preferences["tie"],
        losses=preferences["loss"],
        undecided=preferences["undecided"],
        judged_pairs=judged,
        flip_rate=100 * sum(ballot.flipped for ballot in ballots) / judged if judged else None,
    )


def _judged(run: str, reference: str, grades: Grades) -> list[Graded]:
    """The attempts of either run that a judge saw, or all if it saw none."""
    everything = flat([*sheets_of(run, grades).values(), *sheets_of(reference, grades).values()])
    return [graded for graded in everything if graded.opinion] or everything


def imported_row(standing: Standing) -> Row:
    def score(value: float, error: float | None) -> Score:
        reach = (max(value - _Z * error, 0), min(value + _Z * error, 100)) if error else (None, None)
        return Score(win_rate=Rate(value, *reach))

    scores = {subset: score(*rate) for subset, rate in standing.rates.items()}
    overall = scores.pop(OVERALL, Score())
    return Row(name=standing.method, judge=UNRECORDED, overall=overall, subsets=scores, imported=True)


def read_labels(path: str, run_set: RunSet) -> dict[Key, str]:
    """Each label needs as much of `run`, `subset` and `repeat` as it takes to name one attempt."""
    by_id: dict[str, list[Key]] = {}
    for subset, key in run_set.queries():
        for run, repeats in run_set.attempts(subset, key).items():
            by_id.setdefault(key, []).extend((run, subset, repeat, key) for repeat in range(len(repeats)))
    labels: dict[Key, str] = {}
    for place, record in _records(path):
        if not isinstance(record, dict) or "query_id" not in record or "label" not in record:
            raise InputError(f"{place}: expected a query_id and a label")
        label = _LABELS.get(str(record["label"]).strip().lower().removeprefix("answerstatus."))
        if label is None:
            raise InputError(f"{place}: the label is Solved, Unsolved or Unsure, not {repr(record['label'])[:80]}")
        wanted = {name: plain_cell(str(record[name])) for name in _PLACES if record.get(name) not in (None, "")}
        key = query_id(record["query_id"], place)
        found = [
            attempt
            for attempt in by_id.get(key, ())
            if all(str(attempt[_PLACES.index(name)]) == given for name, given in wanted.items())
        ]
        if not found:
            where = "".join(f", {name} {given[:80]}" for name, given in wanted.items())
            raise InputError(f"{place}: this evaluation has no such attempt (query {key}{where})")
        if len(found) > 1:
            raise InputError(f"{place}: there are {len(found)} attempts at query {key}; add run, subset or repeat")
        if labels.setdefault(found[0], label) != label:
            raise InputError(f"{place}: query {key} is labelled twice, in different ways")
    if not labels:
        raise InputError(f"{path}: there are no labels")
    return labels


def _records(path: str) -> Iterator[tuple[str, Any]]:
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        return read_sheet(path, "query_id")
    return ((f"{path}: entry {number}", record) for number, record in enumerate(read_records(path), 1))


def exact_labels(grades: Grades) -> dict[Key, str]:
    return {
        (run, subset, repeat, key): graded.outcome
        for (subset, key), runs in grades.items()
        for run, repeats in runs.items()
        for repeat, graded in enumerate(repeats)
        if graded.attempt.solved is not None
    }


def agreements(against: str, labels: Mapping[Key, str], grades: Grades) -> list[Agreement]:
    """One for each judge. What it was not shown is left out, since a rule settled that, and so are its errors."""
    judged: dict[str, dict[tuple[str, str], list[tuple[str, str]]]] = {}
    for (run, subset, repeat, key), label in labels.items():
        opinion = grades[subset, key][run][repeat].opinion
        if opinion and (verdict := stats.outcome(opinion)) != "judge_error":
            judged.setdefault(opinion.judge or UNRECORDED, {}).setdefault((subset, key), []).append((label, verdict))
    return [_agreement(judge, against, list(queries.values())) for judge, queries in judged.items()]


def _agreement(judge: str, against: str, queries: list[list[tuple[str, str]]]) -> Agreement:
    pairs = [pair for query in queries for pair in query]
    confusion: dict[str, dict[str, int]] = {}
    for (label, verdict), count in sorted(Counter(pairs).items()):
        confusion.setdefault(label, {})[verdict] = count
    return Agreement(
        judge=judge,
        against=against,
        answers=len(pairs),
        rate=stats.pooled_rate([[float(label == verdict) for label, verdict in query] for query in queries]),
        baseline=100 * max(sum(verdicts.values()) for verdicts in confusion.values()) / len(pairs),
        kappa=stats.kappa(pairs),
        confusion=confusion,
    )
