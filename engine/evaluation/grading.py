"""Decide each attempt, and each pair of attempts, asking the judge only what no rule settles."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.evaluation.attempts import Attempt
from engine.evaluation.field import Field
from engine.evaluation.judges import Verdict
from engine.evaluation.panel import Panel
from engine.evaluation.questions import FIRST, SECOND, about_answer, about_pair, about_task
from engine.evaluation.results import Outcome
from engine.evaluation.settings import EvaluationSettings
from engine.evaluation.votes import outcome
from engine.toolbench.converted import Answer
from engine.toolbench.verdict_files import JUDGE_ERROR, SOLVABLE, SOLVED, UNSOLVED, UNSURE, Ballot, Votes

EXACT = "exact scorer"
_STANDING: dict[Outcome, int] = {"unsolved": 1, "unsure": 2, "solved": 3}

#: A run, a subset, a repeat and a query id.
Key = tuple[str, str, int, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Graded:
    """`votes` decide the `outcome`: the exact scorer's if there is one, else the judge's.

    `opinion` is the judge's in either case, if it was shown the answer. `ballot` is against the reference.
    """

    attempt: Attempt
    outcome: Outcome
    votes: Votes | None = None
    opinion: Votes | None = None
    fac: str | None = None
    ballot: Ballot | None = None


#: By subset and query id, then by run, one for each repeat.
Grades = dict[tuple[str, str], dict[str, list[Graded]]]


class Grader:
    """`stored` votes stand in for the judge's. Without a `panel`, answers of equal standing tie."""

    def __init__(
        self, panel: Panel | None, stored: Mapping[Key, Votes], reference: str | None, settings: EvaluationSettings
    ) -> None:
        self._panel = panel
        self._stored = stored
        self._reference = reference if settings.win_rate else None
        self._settings = settings
        self._rounds = range(settings.evaluate_times)
        self._solvability = panel is not None and (settings.solvability or settings.compat)

    async def grade_all(self, field: Field, report: Callable[[list[Graded]], None]) -> Grades:
        queries = field.queries()
        grades: Grades = {}
        queue = iter(queries)

        async def work() -> None:
            for query in queue:
                grades[query] = await self._query(field, *query)
                report([graded for repeats in grades[query].values() for graded in repeats])

        # Twice the slots, since queries that share a verdict wait on one call.
        await asyncio.gather(*(work() for _ in range(min(2 * self._settings.max_eval_threads, len(queries)))))
        return {query: grades[query] for query in queries}

    async def _query(self, field: Field, subset: str, query_id: str) -> dict[str, list[Graded]]:
        attempts = field.attempts(subset, query_id)
        places = [(run, repeat) for run, repeats in attempts.items() for repeat in range(len(repeats))]
        marks = await asyncio.gather(
            *(self._grade(attempts[run][i], self._stored.get((run, subset, i, query_id))) for run, i in places)
        )
        graded = dict(zip(places, marks, strict=True))
        if (reference := self._reference) and reference in attempts:
            pairs = {(run, i): (reference, i % len(attempts[reference])) for run, i in places if run != reference}
            pairs = {a: b for a, b in pairs.items() if "missing" not in (graded[a].outcome, graded[b].outcome)}
            ballots = await asyncio.gather(*(self._compare(graded[a], graded[b]) for a, b in pairs.items()))
            graded |= {place: replace(graded[place], ballot=b) for place, b in zip(pairs, ballots, strict=True)}
        return {run: [graded[run, repeat] for repeat in range(len(repeats))] for run, repeats in attempts.items()}

    async def _grade(self, attempt: Attempt, stored: Votes | None) -> Graded:
        answer = attempt.answer
        if answer is None:
            return Graded(attempt=attempt, outcome="failed" if attempt.status == "failed" else "missing")
        exact = attempt.solved is not None
        votes = stored
        if votes is None and (self._panel or not answer.text):
            rounds = await asyncio.gather(*(self._round(answer, round, exact) for round in self._rounds))
            statuses = tuple(verdict.choice or JUDGE_ERROR for verdict, _ in rounds)
            commonest = max(statuses, key=statuses.count)
            votes = Votes(
                statuses=statuses,
                solvable=tuple(task for _, task in rounds if task),
                reason=rounds[statuses.index(commonest)][0].reason,
                judge=self._panel.identity if self._panel else None,
            )
        opinion = votes if answer.text and votes and votes.judge != EXACT else None
        if exact:
            votes = Votes(statuses=(SOLVED if attempt.solved else UNSOLVED,), judge=EXACT)
        assert votes
        return Graded(
            attempt=attempt, outcome=outcome(votes), votes=votes, opinion=opinion, fac=await self._fac(answer)
        )

    async def _round(self, answer: Answer, round: int, exact: bool) -> tuple[Verdict, str | None]:
        """The answer's status, and the task's where that is wanted."""
        verdict = Verdict(choice=UNSOLVED)
        if self._panel and answer.text:
            verdict = await self._panel.ask(about_answer(answer), round)
            if verdict.choice == UNSURE:
                verdict = await self._panel.ask(about_answer(answer, "steps"), round)
        if exact or not (self._panel and self._solvability):
            return verdict, None
        if verdict.choice in (SOLVED, None):
            return verdict, SOLVABLE if verdict.choice else JUDGE_ERROR
        return verdict, (await self._panel.ask(about_task(answer), round)).choice or JUDGE_ERROR

    async def _fac(self, answer: Answer) -> str | None:
        if not (self._settings.fac and self._panel):
            return None
        if not answer.text:
            return UNSOLVED
        return (await self._panel.ask(about_answer(answer, "fac"), 0)).choice or JUDGE_ERROR

    async def _compare(self, ours: Graded, theirs: Graded) -> Ballot:
        """The better outcome wins. Equal ones go to the judge in both orders, and tie if it changes its mind."""
        judge = self._panel.identity if self._panel else None

        def ruled(share: float | None) -> Ballot:
            return Ballot(shares=(share,) * len(self._rounds), judge=judge)

        if ours.outcome not in _STANDING or theirs.outcome not in _STANDING:
            return ruled(None)
        if ours.outcome != theirs.outcome:
            return ruled(float(_STANDING[ours.outcome] > _STANDING[theirs.outcome]))
        a, b = ours.attempt.answer, theirs.attempt.answer
        if not (self._panel and a and b) or ours.attempt.solved is not None:
            return ruled(0.5)
        forward, backward = about_pair(a, b), about_pair(b, a)
        if forward.shown == backward.shown:
            return ruled(0.5)
        verdicts = await asyncio.gather(*(self._panel.ask(q, r) for r in self._rounds for q in (forward, backward)))
        shares = tuple(
            ((first.choice == FIRST) + (second.choice == SECOND)) / 2 if first.choice and second.choice else None
            for first, second in zip(verdicts[::2], verdicts[1::2], strict=True)
        )
        return Ballot(shares=shares, judged=len(shares) - shares.count(None), flipped=shares.count(0.5), judge=judge)
