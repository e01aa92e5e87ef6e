"""Who gives verdicts: a model at an endpoint, a local model, or a function of the user's."""

import asyncio
import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from engine.core.errors import ContextOverflow, InputError, Outage, one_line
from engine.core.literals import encodable, read_literal
from engine.core.messages import Message
from engine.core.model import Model, Request, close
from engine.core.secrets import redact
from engine.evaluation.questions import SYSTEM, Question
from engine.evaluation.settings import EvaluationSettings
from engine.models.checkpoint import fingerprint
from engine.runs.assembly import build_model
from engine.runs.code_identity import imported_code
from engine.runs.plan import CHAT, LOCAL, Plan, model_fields, plan_tools
from engine.tools.loading import Reference

TOOLEVAL = "tooleval_"
_TOOLEVAL_MODEL = "gpt-3.5-turbo-16k"
_MAX_TOKENS = 1000
_MAX_CHOICE_TOKENS = 16
_MAX_REASONING_TOKENS = 4096
_MAX_REASON = 2000
_LIMITS = (None, 16_000, 4000, 1000)


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """Without a `choice` it is a judge error, and `reason` says why. `down` means that no reply came at all."""

    choice: str | None = None
    reason: str = ""
    down: bool = False
    trimmed: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Judge(Protocol):
    async def decide(self, question: Question, seed: int) -> Verdict:
        """A failure is a verdict without a choice, never an exception."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class JudgePlan:
    """What a worker needs to build the judge. Verdicts are stored under its `identity`."""

    identity: str
    temperature: float = 0.0
    model: Plan | None = None
    function: Reference | Callable[..., Any] | None = None

    @property
    def endpoint(self) -> str | None:
        return self.model.endpoint if self.model else None


def plan_judge(settings: EvaluationSettings) -> JudgePlan | None:
    """None if the settings name no judge."""
    evaluator = settings.evaluator
    upstream = isinstance(evaluator, str) and evaluator.startswith(TOOLEVAL) and ":" not in evaluator
    own = None if upstream else evaluator
    if sum(map(bool, (own, settings.judge_model, settings.judge_path))) > 1:
        raise InputError("give only one of --judge_model, --judge_path and --evaluator")
    if own:
        function = Reference.parse(own) if isinstance(own, str) else own
        return JudgePlan(identity=_code_identity(function), function=function)

    name = settings.judge_model or os.environ.get("EVAL_MODEL") or (_TOOLEVAL_MODEL if upstream else None)
    if settings.judge_path:
        # Without tools, this format is the model's own chat template and nothing more.
        chosen = {"backbone_model": LOCAL, "model_path": settings.judge_path, "format": "xlam"}
        name = fingerprint(settings.judge_path)
        name += "" if settings.shared.dtype == "auto" else f" in {settings.shared.dtype}"
    elif name:
        chosen = {"backbone_model": CHAT, "chatgpt_model": name}
    else:
        return None
    temperature = settings.judge_temperature
    if temperature is None:
        temperature = 0.2 if settings.evaluate_times > 1 else 0.0
    run = settings.shared.model_copy(update=chosen | {"compat": None})
    model = replace(plan_tools(run), **model_fields(run))
    return JudgePlan(identity=f"{name} at temperature {temperature:g}", temperature=temperature, model=model)


def build_judge(plan: JudgePlan, served: Model | None = None) -> Judge:
    """`served` stands in for a local model that is deployed elsewhere."""
    if plan.function:
        return FunctionJudge(_load(plan.function))
    assert plan.model
    if not plan.model.remote:
        return ModelJudge(served or build_model(plan.model), plan.temperature, by_call=False)
    return ModelJudge(build_model(plan.model), plan.temperature, by_call=True, secrets=plan.model.secrets())


def _load(function: Reference | Callable[..., Any]) -> Callable[..., Any]:
    loaded = function.load() if isinstance(function, Reference) else function
    if not callable(loaded):
        raise InputError("--evaluator: expected file.py:name of a function that takes a question")
    return loaded


def _code_identity(function: Reference | Callable[..., Any]) -> str:
    """Its name, and a hash of its source, its module and what that imports. An edit makes it another judge."""
    loaded = _load(function)
    named = loaded if inspect.isroutine(loaded) else type(loaded)
    sources = [function.text] if isinstance(function, Reference) and function.text else []
    for code in () if sources else (named, inspect.getmodule(named)):
        with suppress(OSError, TypeError):
            sources.append(inspect.getsource(code) if code else "")
    if isinstance(function, Reference):
        name, imported = function.name, imported_code(function.module(), function.text)
    else:
        name, imported = named.__name__, imported_code(inspect.getmodule(named))
    sources += imported
    return f"{name}@{hashlib.sha256(ascii(sources).encode()).hexdigest()[:12]}"


class ModelJudge:
    """The verdict comes `by_call` of one offered function, or else as a reply held to the choices."""

    def __init__(self, model: Model, temperature: float, *, by_call: bool, secrets: Sequence[str] = ()) -> None:
        self._model = model
        self._temperature = temperature
        self._by_call = by_call
        self._secrets = secrets

    async def decide(self, question: Question, seed: int) -> Verdict:
        for limit in _LIMITS:
            try:
                completion = await self._model.complete(self._request(question, seed, limit))
            except ContextOverflow:
                continue
            except Exception as error:
                return Verdict(reason=self._clean(one_line(error)), down=isinstance(error, Outage))
            choice, reason = _read(completion.message, question)
            return Verdict(
                choice=choice,
                reason=self._clean(reason),
                trimmed=limit is not None,
                prompt_tokens=completion.usage.prompt,
                completion_tokens=completion.usage.completion,
            )
        return Verdict(reason="the question does not fit the judge's context, even when shortened")

    def _request(self, question: Question, seed: int, limit: int | None) -> Request:
        tool = question.tool()
        cue = f"Call {tool.name}." if self._by_call else f"Reply with only one of: {', '.join(question.choices)}."
        return Request(
            messages=(Message("system", SYSTEM), Message("user", f"{question.prompt(limit)} {cue}")),
            tools=(tool,) if self._by_call else (),
            choices=() if self._by_call else question.choices,
            temperature=self._temperature,
            max_tokens=_MAX_TOKENS if self._by_call else _MAX_CHOICE_TOKENS,
            seed=seed,
            session=str(seed),
            calls="only",
            reasoning_tokens=_MAX_REASONING_TOKENS,
        )

    def _clean(self, text: str) -> str:
        return encodable(redact(text, self._secrets))[:_MAX_REASON]

    async def aclose(self) -> None:
        await close(self._model)


class FunctionJudge:
    """The function takes a `Question`, and returns one of its choices, or that and a reason. It may be async."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def decide(self, question: Question, seed: int) -> Verdict:
        try:
            given = await asyncio.to_thread(self._function, question)
            given = await given if inspect.isawaitable(given) else given
            value, reason = given if isinstance(given, tuple) else (given, "")
        except Exception as error:
            return Verdict(reason=encodable(f"the evaluator failed: {one_line(error)}"))
        choice = _choice(value, question)
        return Verdict(choice=choice, reason=encodable(str(reason) if choice else _nonsense(value))[:_MAX_REASON])


def _read(reply: Message, question: Question) -> tuple[str | None, str]:
    """Only a whole choice counts: one that is searched for in prose may stand there negated, or quoted."""
    texts = [call.arguments for call in reply.calls] or [reply.content or ""]
    choices, reason = set(), ""
    for text in texts:
        value: Any = text
        with suppress(ValueError, AttributeError):
            fields = read_literal(text.strip().removeprefix("```json").strip("`"))
            value, reason = fields.get(question.field), str(fields.get("reason") or "")
        choices.add(_choice(value, question))
    choice = choices.pop() if len(choices) == 1 else None
    return choice, reason if choice else _nonsense(" ".join(texts))


def _choice(value: Any, question: Question) -> str | None:
    word = str(value).strip().strip("*`\"'.").casefold()
    return next((choice for choice in question.choices if choice.casefold() == word), None)


def _nonsense(reply: Any) -> str:
    return f"the reply is no verdict: {reply!r}"
