"""The rules that a search goes by, and the meter that holds it to its budget."""

from dataclasses import dataclass, field

from engine.core.model import Completion


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """None is no limit. `depth` and `steps`, which counts replies, hold for each turn of the user's."""

    depth: int = 12
    steps: int | None = None
    model_calls: int | None = 200
    tool_calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None


@dataclass(slots=True)
class Counts:
    model_calls: int = 0
    tool_calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    malformed: int = 0
    invented_calls: int = 0
    invalid_calls: int = 0
    cut_replies: int = 0
    tool_errors: int = 0
    trimmed_prompts: int = 0
    overflows: int = 0
    irreversible_calls: int = 0
    simulated_replies: int = 0
    repaired_replies: int = 0
    truncated_prompts: int = 0
    loops: int = 0
    user_turns: int = 0
    dropped_turns: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class BudgetSpent(Exception):
    """Ends a search. The argument names the budget."""


class Meter:
    """With `discard_last`, the reply that reaches the call budget is thrown away, as in ToolBench."""

    def __init__(self, budget: Budget, *, discard_last: bool = False) -> None:
        self.counts = Counts()
        self.runner: str | None = None
        self._budget = budget
        self._discard_last = discard_last

    def before_model_call(self) -> None:
        _check("model_calls", self.counts.model_calls, self._budget.model_calls)
        _check("tokens", self.counts.tokens, self._budget.tokens)

    def after_model_call(self, completion: Completion) -> None:
        counts = self.counts
        counts.model_calls += 1
        counts.prompt_tokens += completion.usage.prompt
        counts.cached_tokens += completion.usage.cached
        counts.completion_tokens += completion.usage.completion
        counts.cut_replies += completion.cut
        counts.trimmed_prompts += completion.trimmed
        counts.dropped_turns = max(counts.dropped_turns, completion.dropped_turns)
        counts.repaired_replies += completion.repaired
        counts.truncated_prompts += completion.truncated
        self.runner = completion.runner or self.runner
        if self._discard_last:
            _check("model_calls", counts.model_calls, self._budget.model_calls)

    def before_tool_call(self) -> None:
        _check("tool_calls", self.counts.tool_calls, self._budget.tool_calls)
        self.counts.tool_calls += 1


def _check(name: str, spent: int, limit: int | None) -> None:
    if limit is not None and spent >= limit:
        raise BudgetSpent(name)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`compat` renames invented tools in the history, and runs calls whatever their place, as ToolBench does.

    `dead_ends` says that the method has something else to try when a path fails.
    """

    budget: Budget = field(default_factory=Budget)
    temperature: float | None = None
    max_tokens: int = 512
    reasoning: bool | None = None
    reasoning_tokens: int | None = None
    logprobs: bool = False
    seed: int = 0
    max_observation: int = 1024
    max_parallel_calls: int = 8
    text_is_answer: bool = False
    dead_ends: bool = False
    check_arguments: bool = True
    compat: bool = False
