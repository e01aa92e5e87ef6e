"""What a search is asked to do: a query with its tools, and the conversation around it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, with_config

from engine.core.model import Message
from engine.core.tools import Binding

MAX_TURNS = 1000


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, slots=True)
class UserTurn:
    """What the user says after an answer. The `tools` that it names are offered from here on, and not before.

    With `if_asked`, it is said only to an agent that changed nothing in its last turn. One that acted on a guess
    therefore never learns what it should have asked for.
    """

    text: str
    tools: Sequence[str] = ()
    if_asked: bool = False


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, slots=True)
class SimulatedUser:
    """A model plays the user for up to `max_turns` turns, after any that are scripted. The agent never sees this."""

    goal: str
    persona: str = ""
    max_turns: int = 10


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, slots=True)
class ExpectedCall:
    """A call that must succeed. Only the `arguments` that are listed are compared."""

    name: str
    arguments: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """`system` is added to the system text. `history` comes before the query, and the rest after its answer."""

    system: str = ""
    history: tuple[Message, ...] = ()
    turns: tuple[UserTurn, ...] = ()
    user: SimulatedUser | None = None

    @property
    def goes_on(self) -> bool:
        return bool(self.turns or self.user)

    @property
    def withheld(self) -> set[str]:
        """The names of the tools that a later turn brings."""
        return {name for turn in self.turns for name in turn.tools}


@dataclass(frozen=True, slots=True)
class Task:
    """`overview` is the list of tools for the system text.

    The answer must state `expected`, if that is known, and with `exact` be nothing else. `setup` is a query's own data
    for a scorer, and `case` the suite's case, for a task that comes from one. Tasks that name one `service` never
    run at the same time. A run's identity rests on a task's repr.
    """

    id: str
    query: str
    bindings: tuple[Binding, ...]
    overview: str = ""
    expected: str | None = None
    case: Any = None
    exact: bool = field(default=False, repr=False)
    conversation: Conversation = field(default=Conversation(), repr=False)
    setup: dict[str, Any] = field(default_factory=dict, repr=False)
    service: str | None = field(default=None, repr=False)
    expected_calls: tuple[ExpectedCall, ...] | None = field(default=None, repr=False)

    @property
    def expects(self) -> bool:
        """Whether it can be scored without a scorer or a judge."""
        own = (self.case.answer, self.case.state, self.case.steps) if self.case else (self.expected,)
        return any(each is not None for each in (*own, self.expected_calls))
