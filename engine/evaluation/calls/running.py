"""Put each case to each model. Models run one after another, so only one set of weights is in memory."""

import asyncio
import datetime
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TypeVar

from engine.core.errors import InputError, one_line
from engine.core.messages import Message
from engine.core.model import Completion, Request, close
from engine.core.secrets import redact
from engine.core.task import derive_seed
from engine.evaluation.calls.cases import CallCase
from engine.evaluation.calls.contenders import model_name
from engine.evaluation.calls.judge import Judge, JudgeError
from engine.evaluation.calls.matching import made_calls, match
from engine.evaluation.calls.results import CallResults, Reply
from engine.runs.assembly import build_model, build_rules, settle
from engine.runs.episode import DEFAULT_IN_FLIGHT
from engine.runs.plan import Plan, model_fields, plan_tools
from engine.runs.settings import Settings

T = TypeVar("T")
U = TypeVar("U")

_SYSTEM = (
    "Call the functions that the user's request needs, all of them in one reply.\n"
    "If it needs none of them, call Finish with your answer instead."
)


async def evaluate_calls(
    cases: Sequence[CallCase],
    models: Mapping[str, Settings],
    today: datetime.date,
    judge: Settings | None = None,
    announce: Callable[[str], None] = lambda name: None,
) -> CallResults:
    """Every model's settings are checked before the first request. `announce` hears of each model's start."""
    plans = {name: _plan(name, settings) for name, settings in models.items()}
    judge_plan = _plan("the judge", judge) if judge else None
    secrets = [secret for plan in (*plans.values(), judge_plan) if plan for secret in plan.secrets()]
    answers = {}
    for name, plan in plans.items():
        announce(name)
        answers[name] = await _ask_all(plan, cases, today)
    async with AsyncExitStack() as stack:
        judging = None
        if judge_plan:
            announce("the judge")
            model = build_model(judge_plan)
            stack.push_async_callback(close, model)
            judging = Judge(model)
        replies = {
            name: await _each(
                lambda pair: _graded(*pair, judging, secrets), list(zip(cases, answered, strict=True)), judge_plan
            )
            for name, answered in answers.items()
        }
    return CallResults(replies=replies, today=today.isoformat(), judge=model_name(judge) if judge else None)


def _plan(name: str, settings: Settings) -> Plan:
    try:
        # The date goes into every format's system text alike, so the hermes format does not add its own.
        plan = replace(plan_tools(settings.model_copy(update={"today": None})), **model_fields(settings))
        plan = settle(plan)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if settings.prompt_pack or plan.pack.own:
        return plan
    return replace(plan, pack=plan.pack.model_copy(update={"system": _SYSTEM}))


async def _ask_all(plan: Plan, cases: Sequence[CallCase], today: datetime.date) -> list[Completion | Exception]:
    model = build_model(plan)
    pack, rules, examples = plan.pack, build_rules(plan), plan.pack.exchanges()

    async def ask(case: CallCase) -> Completion | Exception:
        *system, question = pack.opening(case.question, "")
        lines = [*((message.content or "").rstrip() for message in system), f"Today is {today:%A}, {today}."]
        request = Request(
            (Message("system", "\n".join(lines)), question),
            tools=pack.offer(case.tools),
            examples=examples,
            temperature=rules.temperature,
            max_tokens=rules.max_tokens,
            seed=derive_seed(rules.seed, case.id),
            session=case.id,
            reasoning=rules.reasoning,
            reasoning_tokens=rules.reasoning_tokens,
        )
        try:
            return await model.complete(request)
        except InputError:
            raise
        except Exception as error:
            return error

    try:
        return await _each(ask, cases, plan)
    finally:
        await close(model)


async def _graded(case: CallCase, answer: Completion | Exception, judge: Judge | None, secrets: list[str]) -> Reply:
    if isinstance(answer, Exception):
        return Reply(case=case, outcome="failed", error=redact(one_line(answer), secrets))
    error = answer.problem
    try:
        outcome = await match(case, answer, judge.equivalent if judge else None)
    except JudgeError as raised:
        outcome, error = "judge_error", redact(one_line(raised), secrets)
    tokens = answer.usage.prompt + answer.usage.completion
    return Reply(
        case=case, outcome=outcome, calls=made_calls(answer), text=answer.message.content, error=error, tokens=tokens
    )


async def _each(work: Callable[[T], Awaitable[U]], items: Sequence[T], plan: Plan | None) -> list[U]:
    """In order, with as many in flight as the plan allows."""
    slots = asyncio.Semaphore((plan and plan.settings.num_thread) or DEFAULT_IN_FLIGHT)

    async def in_turn(item: T) -> U:
        async with slots:
            return await work(item)

    return await asyncio.gather(*map(in_turn, items))
