"""Put each case to each model, and report on the replies. Models run in turn, so one set of weights is in memory."""

import datetime
import json
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from engine.core.errors import InputError, ToolgroveError, prefixed
from engine.core.files import read_yaml
from engine.core.folder import Folder
from engine.core.job_folder import JobFolder
from engine.core.literals import dump, encodable
from engine.core.model import Call, Completion, Message, Request
from engine.core.options import overlaid, server_of
from engine.core.plugins import code_digest, digest_all
from engine.core.tables import write_csv, write_parquet
from engine.core.terminal import note
from engine.core.tools import derive_seed
from engine.evaluation.calls.cases import (
    KINDS,
    RIGHT,
    UNDECIDED,
    CallCase,
    Outcome,
    equivalence,
    made_calls,
    match,
    verdict_in,
)
from engine.evaluation.stats import difference, paired_p_value, rate
from engine.execution import Executor, complete_all
from engine.inference.plan import Settings
from engine.models.plan import CHAT, COMPLETIONS, HUGGING_FACE, ModelPlan, plan_model
from engine.models.settings import ModelSettings

FORMAT_VERSION = 1
REPLIES = "replies"
_SYSTEM = (
    "Call the functions that the user's request needs, all of them in one reply.\n"
    "If it needs none of them, call Finish with your answer instead."
)
_COMPLETION = TypeAdapter(Completion)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """`text` is what came beside the calls, or a whole malformed reply. `error` explains the outcome."""

    case: CallCase
    outcome: Outcome
    calls: tuple[Call, ...] = ()
    text: str | None = None
    error: str | None = None
    tokens: int = 0

    @property
    def right(self) -> bool:
        return self.outcome in RIGHT

    @property
    def decided(self) -> bool:
        return self.outcome not in UNDECIDED

    def data(self) -> dict[str, Any]:
        return {
            "id": self.case.id,
            "question": self.case.question,
            "outcome": self.outcome,
            "expected": [{"name": call.name, "arguments": call.arguments} for call in self.case.calls],
            "calls": [{"name": call.name, "arguments": call.arguments} for call in self.calls],
            "text": self.text,
            "error": self.error,
            "tokens": self.tokens,
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class CallResults:
    """`replies` has each model's, in the order of the cases. The first model is the others' reference."""

    replies: dict[str, list[Reply]]
    today: str
    judge: str | None = None

    @property
    def ok(self) -> bool:
        """Whether every model and the judge answered each time."""
        return all(reply.decided for replies in self.replies.values() for reply in replies)

    def summary(self) -> dict[str, Any]:
        """Rates are percentages of all cases, so with `undecided` ones the accuracy is a floor."""
        reference = next(iter(self.replies.values()))
        rows = [
            {"name": name, **_figures(replies), **_compared(replies, reference)}
            for name, replies in self.replies.items()
        ]
        return {"toolgrove_calls": FORMAT_VERSION, "today": self.today, "judge": self.judge, "rows": rows}


def _figures(replies: Sequence[Reply]) -> dict[str, Any]:
    undecided = [reply for reply in replies if not reply.decided]
    floor = rate([[reply.right for reply in replies]])
    ceiling = rate([[reply.right or not reply.decided for reply in replies]])
    assert floor and ceiling
    kinds = {kind: [reply.right for reply in replies if reply.case.kind == kind] for kind in KINDS}
    return {
        "cases": len(replies),
        "right": sum(reply.right for reply in replies),
        "undecided": len(undecided),
        "accuracy": None if len(undecided) == len(replies) else asdict(floor) | {"high": ceiling.high},
        "kinds": {kind: {"right": sum(rights), "cases": len(rights)} for kind, rights in kinds.items() if rights},
        "outcomes": dict(Counter(reply.outcome for reply in replies).most_common()),
        "errors": dict(Counter(reply.error for reply in undecided).most_common(5)),
        "tokens": sum(reply.tokens for reply in replies),
    }


def _compared(replies: Sequence[Reply], reference: Sequence[Reply]) -> dict[str, Any]:
    changes = [a.right - b.right for a, b in zip(replies, reference, strict=True) if a.decided and b.decided]
    if replies is reference or not (change := difference([changes])):
        return {"difference": None, "p_value": None}
    return {"difference": asdict(change), "p_value": paired_p_value([changes])}


def write_results(folder: Folder, results: CallResults) -> None:
    replies = [{"model": name, **reply.data()} for name, listed in results.replies.items() for reply in listed]
    folder.write("calls.json", json.dumps(results.summary() | {"replies": replies}, indent=1).encode())
    rows = [{key: _cell(value) for key, value in reply.items()} for reply in replies]
    columns = {key: "int64" if key == "tokens" else "string" for key in rows[0]}
    folder.write("calls.csv", write_csv(list(columns), rows))
    folder.write("calls.parquet", write_parquet(columns, rows, "toolgrove_calls", FORMAT_VERSION))


def _cell(value: object) -> object:
    value = dump(value) if isinstance(value, list) else value
    return encodable(value) if isinstance(value, str) else value


def contenders(given: Mapping[str, Any], models_file: str | None, formats: Sequence[str] = ()) -> dict[str, Settings]:
    """An entry of the file wins over the settings that are `given`. Decoding is greedy unless they say otherwise.

    A chat endpoint renders its own prompts, so it runs once, whatever the `formats`.
    """
    base = {"temperature": 0, **given}
    models = _read_models(models_file, base) if models_file else {_name(only := Settings.load(base)): only}
    found: dict[str, Settings] = {}
    for name, settings in models.items():
        if formats and settings.backbone_model in (HUGGING_FACE, COMPLETIONS):
            found |= {f"{name} ({format})": settings.model_copy(update={"format": format}) for format in formats}
        else:
            found[name] = settings
    return found


def _name(settings: ModelSettings) -> str:
    backbone = settings.backbone_model
    if backbone not in (HUGGING_FACE, CHAT, COMPLETIONS):
        return str(getattr(backbone, "__name__", backbone))
    return (settings.chatgpt_model if backbone != HUGGING_FACE else None) or settings.model_path or "the model"


def _read_models(path: str, base: dict[str, Any]) -> dict[str, Settings]:
    models, entries = {}, read_yaml(path)
    urls = (entry.get("base_url") or entry.get("base-url") for entry in entries.values() if isinstance(entry, dict))
    # A key that came without an endpoint is the one endpoint's, and of several nobody's.
    nobody = {"base_url": "none"} if len(set(map(server_of, filter(None, urls)))) > 1 else None
    for name, entry in entries.items():
        with prefixed(f"{path}: {name}"):
            if not isinstance(entry, dict):
                raise InputError("expected a model's settings under this name")
            models[name] = Settings.load(overlaid(base, Settings.stated({str(k): v for k, v in entry.items()}), nobody))
    if not models:
        raise InputError(f"{path}: it names no model")
    return models


def evaluate_calls(
    cases: Sequence[CallCase],
    models: Mapping[str, Settings],
    today: datetime.date,
    executor: Executor,
    judge: Settings | None = None,
    folder: JobFolder | None = None,
) -> CallResults:
    """Every model's settings are checked before the first request. The `folder` keeps each reply for a rerun."""
    plans = {name: _plan(name, settings) for name, settings in models.items()}
    judge_plan = _plan("the judge", judge) if judge else None
    answers: dict[str, list[Completion | ToolgroveError]] = {}
    verdicts: dict[Request, bool | ToolgroveError] = {}

    def graded() -> dict[str, list[Reply]]:
        known = verdicts if judge else None
        return {name: [_graded(*pair, known) for pair in zip(cases, own, strict=True)] for name, own in answers.items()}

    with executor.session(next(iter(models.values()))) if judge or len(models) > 1 else nullcontext():
        for name, plan in plans.items():
            note(f"Asking {name}")
            answers[name] = _ask(executor, plan, models[name], [_request(plan, case, today) for case in cases], folder)
        # This first grading only gathers the questions for the judge.
        if judge and judge_plan and graded() and (asked := list(verdicts)):
            note("Asking the judge")
            verdicts |= zip(asked, map(verdict_in, _ask(executor, judge_plan, judge, asked, folder)), strict=True)
    return CallResults(replies=graded(), today=today.isoformat(), judge=_name(judge) if judge else None)


def _plan(name: str, settings: ModelSettings) -> ModelPlan:
    with prefixed(name):
        # The date goes into every format's system text alike, so the hermes format does not add its own.
        plan = plan_model(settings.part(ModelSettings, today=None))
    if settings.prompt_pack or plan.pack.own:
        return plan
    return replace(plan, pack=plan.pack.model_copy(update={"system": _SYSTEM}))


def _request(plan: ModelPlan, case: CallCase, today: datetime.date) -> Request:
    settings, (*system, question) = plan.settings, plan.pack.opening(case.question, "")
    lines = [*((message.content or "").rstrip() for message in system), f"Today is {today:%A}, {today}."]
    return Request(
        (Message("system", "\n".join(lines)), question),
        tools=plan.pack.offer(case.tools),
        examples=plan.pack.exchanges(),
        temperature=settings.temperature,
        max_tokens=plan.max_tokens,
        seed=derive_seed(settings.seed, case.id),
        session=case.id,
        reasoning=settings.reasoning,
        reasoning_tokens=settings.max_reasoning_tokens,
    )


def _ask(
    executor: Executor, plan: ModelPlan, settings: Settings, requests: list[Request], folder: JobFolder | None
) -> list[Completion | ToolgroveError]:
    """A stored reply is used only for the same request to the same model."""
    code = code_digest(filter(None, (plan.factory, plan.format_code)))
    model = repr((plan.identity, plan.endpoint, plan.format, plan.pack.identity(), plan.settings.pinned(), code))
    keys = [digest_all([model, repr(request)]) for request in requests]
    results: dict[str, Completion | ToolgroveError] = {}
    for key in keys if folder else ():
        with suppress(ValueError, KeyError):
            results[key] = _COMPLETION.validate_python(folder and folder.load(f"{REPLIES}/{key}.json")["completion"])

    def report(key: str, result: Completion | ToolgroveError) -> None:
        if isinstance(result, InputError):
            raise result
        results[key] = result
        if folder and isinstance(result, Completion):
            folder.write(
                f"{REPLIES}/{key}.json", json.dumps({"toolgrove_calls": 1, "completion": asdict(result)}).encode()
            )

    pending = {key: request for key, request in zip(keys, requests, strict=True) if key not in results}
    complete_all(executor, plan, settings, folder.name if folder else uuid.uuid4().hex, pending, report, len(results))
    return [results[key] for key in keys]


def _graded(
    case: CallCase, answer: Completion | ToolgroveError, verdicts: dict[Request, bool | ToolgroveError] | None
) -> Reply:
    """A question that `verdicts` lacks is added to it."""
    if isinstance(answer, ToolgroveError):
        return Reply(case=case, outcome="failed", error=str(answer))
    errors: list[ToolgroveError] = []

    def equivalent(expected: Call, given: Call) -> bool:
        assert verdicts is not None
        verdict = verdicts.setdefault(equivalence(case, expected, given), False)
        errors.extend([verdict] if isinstance(verdict, ToolgroveError) else [])
        return verdict is True

    outcome = match(case, answer, None if verdicts is None else equivalent)
    return Reply(
        case=case,
        outcome="judge_error" if errors else outcome,
        calls=made_calls(answer),
        text=answer.message.content,
        error=str(errors[0]) if errors else answer.problem,
        tokens=answer.usage.prompt + answer.usage.completion,
    )
