"""Decide each attempt and each pair. The judge is asked only what no rule settles and no stored verdict answers.

A verdict is a file named by the judge's identity, the prompt's hash, the round and the judge's endpoint. Equal
questions share one, whichever run they come from. A judge error is not stored, so a rerun asks again.
"""

import asyncio
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.core.concurrency import LocalPacer, for_each
from engine.core.errors import InputError, Outage
from engine.core.folder import Folder
from engine.core.tools import derive_seed
from engine.evaluation import judges
from engine.evaluation.judges import FIRST, SECOND, SYSTEM, JudgePlan, Question, Verdict, about_answer, about_pair
from engine.evaluation.results import Judging, Outcome
from engine.evaluation.run_set import Attempt, RunSet
from engine.evaluation.settings import EvaluationSettings
from engine.evaluation.stats import outcome
from engine.execution import MAX_OUTAGES, Worker
from engine.toolbench.converted import Answer
from engine.toolbench.verdict_files import JUDGE_ERROR, SOLVABLE, SOLVED, UNSOLVABLE, UNSOLVED, UNSURE, Ballot, Votes

VERDICT_VERSION = 1
VERDICTS = "verdicts"
_NAME = re.compile(r"([0-9a-f]+-\d+)(-[0-9a-f]+)?\.json")
_STORED = ("choice", "reason", "trimmed", "prompt_tokens", "completion_tokens")
EXACT = "exact scorer"
_STANDING: dict[Outcome, int] = {"unsolved": 1, "unsure": 2, "solved": 3}
#: A run, a subset, a repeat and a query id.
Key = tuple[str, str, int, str]
_APART = {
    "missing": "no answer file",
    "failed": "outage during the run",
    "judge_error": "judge error",
    "unsure": "judge unsure",
}
_STOPS = {
    "tokens": "token budget spent",
    "model_calls": "model calls spent",
    "tool_calls": "tool calls spent",
    "seconds": "time spent",
    "committed": "stuck after an irreversible call",
}


class VerdictCache:
    """Without a `judge` it gives what is stored, and counts the rest as errors."""

    def __init__(self, plan: JudgePlan, folder: Folder, judge: Worker | None, settings: EvaluationSettings) -> None:
        self.identity = plan.identity
        self._ending = f"-{_digest(plan.endpoint)[:12]}.json" if plan.endpoint else ".json"
        self.errors: Counter[str] = Counter()
        self.trimmed = 0
        self._folder = folder
        self._judge = judge
        self._stored = set() if settings.overwrite else set(folder.sizes(VERDICTS))
        #: By question and round, the files that count as this judge's: those that name no endpoint, or all.
        moved = "endpoint" in settings.unchanged
        names = filter(None, map(_NAME.fullmatch, sorted(self._stored)))
        self._others = {found[1]: found[0] for found in names if moved or not found[2]}
        self._verdicts: dict[str, asyncio.Task[Verdict]] = {}
        self._slots = asyncio.Semaphore(settings.num_thread)
        self._gap = 60 / settings.requests_per_minute if settings.requests_per_minute else 0.0
        self._pacer = LocalPacer()
        self._outages: list[Verdict] = []
        self._counts: Counter[str] = Counter()

    async def ask(self, question: Question, round: int) -> Verdict:
        prompt = _digest(SYSTEM, question.prompt(), question.tool().schema())
        name = f"{_digest(self.identity, prompt)[:32]}-{round}"
        if name not in self._verdicts:
            self._verdicts[name] = asyncio.create_task(self._obtain(name, question, prompt, round))
        return await self._verdicts[name]

    def judging(self) -> Judging:
        counts = self._counts
        return Judging(
            judge=self.identity,
            asked=counts["asked"],
            reused=counts["reused"],
            errors=self.errors.total(),
            prompt_tokens=counts["prompt_tokens"],
            completion_tokens=counts["completion_tokens"],
        )

    async def _obtain(self, stem: str, question: Question, prompt: str, round: int) -> Verdict:
        name = stem + self._ending
        stored = name if name in self._stored else self._others.get(stem)
        verdict = await asyncio.to_thread(self._read, stored, question) if stored else None
        if verdict:
            self._counts["reused"] += 1
        else:
            # The slot is held until the verdict is stored, so a kill loses no more than the calls in flight.
            async with self._slots:
                verdict = await self._decide(question, derive_seed(prompt, round))
                if verdict.choice:
                    head = {"toolgrove_verdict": VERDICT_VERSION, "judge": self.identity, "prompt_hash": prompt}
                    body = {"kind": question.kind, "round": round} | {f: getattr(verdict, f) for f in _STORED}
                    await asyncio.to_thread(self._folder.write, f"{VERDICTS}/{name}", json.dumps(head | body).encode())
        if verdict.choice is None:
            self.errors[verdict.reason] += 1
        self.trimmed += verdict.trimmed
        self._counts.update(prompt_tokens=verdict.prompt_tokens, completion_tokens=verdict.completion_tokens)
        return verdict

    async def _decide(self, question: Question, seed: int) -> Verdict:
        if self._judge is None:
            return Verdict(reason="no verdict is stored")
        if len(self._outages) >= MAX_OUTAGES:
            return replace(self._outages[-1], reason=f"not asked, as the judge is down: {self._outages[-1].reason}")
        if self._gap:
            await self._pacer.wait(self.identity, self._gap)
        self._counts["asked"] += 1
        try:
            verdict = await self._judge((question, seed))
        except Outage as error:
            verdict = Verdict(reason=str(error), down=True)
        self._outages = [*self._outages, verdict] if verdict.down else []
        return verdict

    def _read(self, name: str, question: Question) -> Verdict | None:
        """None for a damaged file, which is then asked for again."""
        try:
            stored = json.loads(self._folder.read(f"{VERDICTS}/{name}") or b"")
            if (version := stored["toolgrove_verdict"]) != VERDICT_VERSION:
                raise InputError(
                    f"{self._folder.name}/{VERDICTS}/{name}: verdict format {version} needs a later release"
                )
            verdict = Verdict(**{field: stored[field] for field in _STORED})
        except (ValueError, KeyError, TypeError):
            return None
        return verdict if verdict.choice in question.choices else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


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
    """`stored` votes stand in for the judge's. Without a `verdicts`, answers of equal standing tie."""

    def __init__(
        self,
        verdicts: VerdictCache | None,
        stored: Mapping[Key, Votes],
        reference: str | None,
        settings: EvaluationSettings,
    ) -> None:
        self._verdicts = verdicts
        self._stored = stored
        self._reference = reference if settings.win_rate else None
        self._settings = settings
        self._rounds = range(settings.evaluate_times)
        self._solvability = verdicts is not None and (settings.solvability or settings.compat)

    async def grade_all(self, run_set: RunSet, report: Callable[[bool], None]) -> Grades:
        """`report` hears of each query as it ends, and whether it met a judge error."""
        queries = run_set.queries()
        grades: Grades = {}

        async def grade(query: tuple[str, str]) -> None:
            grades[query] = await self._query(run_set, *query)
            report(any(graded.outcome == "judge_error" for repeats in grades[query].values() for graded in repeats))

        # Twice the slots, since queries that share a verdict wait on one call.
        await for_each(grade, queries, min(2 * self._settings.num_thread, len(queries)))
        return {query: grades[query] for query in queries}

    async def _query(self, run_set: RunSet, subset: str, query_id: str) -> dict[str, list[Graded]]:
        attempts = run_set.attempts(subset, query_id)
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
        if votes is None and (self._verdicts or not answer.text):
            rounds = await asyncio.gather(*(self._round(answer, round, exact) for round in self._rounds))
            statuses = tuple(verdict.choice or JUDGE_ERROR for verdict, _ in rounds)
            commonest = max(statuses, key=statuses.count)
            votes = Votes(
                statuses=statuses,
                solvable=tuple(task for _, task in rounds if task),
                reason=rounds[statuses.index(commonest)][0].reason,
                judge=self._verdicts.identity if self._verdicts else None,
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
        if self._verdicts and answer.text:
            verdict = await self._verdicts.ask(about_answer(answer), round)
            if verdict.choice == UNSURE:
                verdict = await self._verdicts.ask(about_answer(answer, "steps"), round)
        if exact or not (self._verdicts and self._solvability):
            return verdict, None
        if verdict.choice in (SOLVED, None):
            return verdict, SOLVABLE if verdict.choice else JUDGE_ERROR
        return verdict, (await self._verdicts.ask(judges.about_task(answer), round)).choice or JUDGE_ERROR

    async def _fac(self, answer: Answer) -> str | None:
        if not (self._settings.fac and self._verdicts):
            return None
        if not answer.text:
            return UNSOLVED
        return (await self._verdicts.ask(about_answer(answer, "fac"), 0)).choice or JUDGE_ERROR

    async def _compare(self, ours: Graded, theirs: Graded) -> Ballot:
        """The better outcome wins. Equal ones go to the judge in both orders, and tie if it changes its mind."""
        judge = self._verdicts.identity if self._verdicts else None

        def ruled(share: float | None) -> Ballot:
            return Ballot(shares=(share,) * len(self._rounds), judge=judge)

        if ours.outcome not in _STANDING or theirs.outcome not in _STANDING:
            return ruled(None)
        if ours.outcome != theirs.outcome:
            return ruled(float(_STANDING[ours.outcome] > _STANDING[theirs.outcome]))
        a, b = ours.attempt.answer, theirs.attempt.answer
        if not (self._verdicts and a and b) or ours.attempt.solved is not None:
            return ruled(0.5)
        forward, backward = about_pair(a, b), about_pair(b, a)
        if forward.shown == backward.shown:
            return ruled(0.5)
        verdicts = await asyncio.gather(*(self._verdicts.ask(q, r) for r in self._rounds for q in (forward, backward)))
        shares = tuple(
            ((first.choice == FIRST) + (second.choice == SECOND)) / 2 if first.choice and second.choice else None
            for first, second in zip(verdicts[::2], verdicts[1::2], strict=True)
        )
        return Ballot(shares=shares, judged=len(shares) - shares.count(None), flipped=shares.count(0.5), judge=judge)


def cause(graded: Graded) -> str | None:
    attempt, answer = graded.attempt, graded.attempt.answer
    if graded.outcome != "unsolved" or not (answer and graded.votes):
        return _APART.get(graded.outcome)
    if graded.votes.solvable.count(UNSOLVABLE) > len(graded.votes.solvable) / 2:
        return "task unsolvable"
    if answer.text or attempt.stop == "answer":
        return "wrong final state" if attempt.checks.get("state") is False else "wrong answer"
    if attempt.stop in _STOPS:
        return _STOPS[attempt.stop]
    return "gave up" if attempt.gave_up else "no final answer"
