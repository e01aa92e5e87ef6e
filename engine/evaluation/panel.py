"""Get each verdict once: from the store, or else from the judge, within its limits.

A verdict is a file named by the judge's identity, the prompt's hash, the round and the judge's endpoint. Equal
questions share one, whichever run they come from. A judge error is not stored, so a rerun asks again.
"""

import asyncio
import hashlib
import json
import re
import time
from collections import Counter
from dataclasses import replace

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.task import derive_seed
from engine.evaluation.judges import Judge, JudgePlan, Verdict
from engine.evaluation.questions import SYSTEM, Question
from engine.evaluation.results import Judging
from engine.evaluation.settings import EvaluationSettings

FORMAT_VERSION = 1
VERDICTS = "verdicts"
MAX_OUTAGES = 32
_NAME = re.compile(r"([0-9a-f]+-\d+)(-[0-9a-f]+)?\.json")
_STORED = ("choice", "reason", "trimmed", "prompt_tokens", "completion_tokens")


class Panel:
    """Without a `judge` it gives what is stored, and counts the rest as errors."""

    def __init__(self, plan: JudgePlan, folder: Folder, judge: Judge | None, settings: EvaluationSettings) -> None:
        self.identity = plan.identity
        self._ending = f"-{_digest(plan.endpoint)[:12]}.json" if plan.endpoint else ".json"
        self.errors: Counter[str] = Counter()
        self.trimmed = 0
        self._folder = folder
        self._judge = judge
        self._stored = set() if settings.overwrite else set(folder.sizes(VERDICTS))
        #: By question and round, the files that count as this judge's: those that name no endpoint, or all.
        moved = "endpoint" in settings.shared.unchanged
        self._others = {
            found[1]: found[0]
            for found in map(_NAME.fullmatch, sorted(self._stored))
            if found and (moved or not found[2])
        }
        self._verdicts: dict[str, asyncio.Task[Verdict]] = {}
        self._slots = asyncio.Semaphore(settings.max_eval_threads)
        self._gap = 60 / settings.requests_per_minute if settings.requests_per_minute else 0.0
        self._next_start = 0.0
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
                    head = {"toolgrove_verdict": FORMAT_VERSION, "judge": self.identity, "prompt_hash": prompt}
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
            now = time.monotonic()
            start = max(self._next_start, now)
            self._next_start = start + self._gap
            await asyncio.sleep(start - now)
        self._counts["asked"] += 1
        verdict = await self._judge.decide(question, seed)
        self._outages = [*self._outages, verdict] if verdict.down else []
        return verdict

    def _read(self, name: str, question: Question) -> Verdict | None:
        """None for a damaged file, which is then asked for again."""
        try:
            stored = json.loads(self._folder.read(f"{VERDICTS}/{name}") or b"")
            if (version := stored["toolgrove_verdict"]) != FORMAT_VERSION:
                raise InputError(
                    f"{self._folder.name}/{VERDICTS}/{name}: verdict format {version} needs a later release"
                )
            verdict = Verdict(**{field: stored[field] for field in _STORED})
        except (ValueError, KeyError, TypeError):
            return None
        return verdict if verdict.choice in question.choices else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
