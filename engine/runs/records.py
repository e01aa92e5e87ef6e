"""How one query went. The answer file holds the tree; this holds what differs from run to run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engine.search.budget import Counts
from engine.tasks.scoring import Score

Status = Literal["answered", "unanswered", "failed", "missing"]
#: The `stop` of a query that failed because a file could not be read or written.
UNSTORED = "storage"
#: That of one that failed because the model or a tool's service gave no reply.
OUTAGE = "outage"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """A `failed` query has an `error` and no answer file; a `missing` one did not get to run.

    `solved` is the check against the query's `expected`, where it has one, or the verdict of a suite's `score`.
    `runner` names what computed a local model's replies. `in_doubt` has the name and the arguments of each
    irreversible call that may or may not have taken effect.
    """

    query_id: str
    status: Status
    stop: str | None = None
    error: str | None = None
    final_answer: str | None = None
    solved: bool | None = None
    score: Score | None = None
    runner: str | None = None
    in_doubt: tuple[dict[str, Any], ...] = ()
    seconds: float = 0.0
    answer_bytes: int = 0
    counts: Counts = field(default_factory=Counts)

    @property
    def whole(self) -> bool:
        return self.status in ("answered", "unanswered")
