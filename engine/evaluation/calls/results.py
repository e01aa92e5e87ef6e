"""What each model replied to each case, and the figures that follow from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from engine.core.messages import Call
from engine.evaluation.calls.cases import KINDS, CallCase
from engine.evaluation.calls.matching import RIGHT, UNDECIDED, Outcome
from engine.evaluation.stats import difference, paired_p_value, rate

FORMAT_VERSION = 1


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
