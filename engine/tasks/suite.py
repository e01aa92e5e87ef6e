"""A suite has seeded cases that can be scored exactly, a fresh environment for each, and solutions to show."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, Protocol, get_args

from engine.core.chat import Dialogue
from engine.core.concurrency import run_to_end
from engine.core.errors import InputError, one_line, validated
from engine.core.plugins import Reference, require_plugin
from engine.core.task import SimulatedUser, UserTurn
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, Code, Effect, ToolSpec, derive_seed
from engine.core.trajectory import Trajectory
from engine.formats.pack import Example, ExampleStep, Pack, names_finish
from engine.tools.tool import all_actions, close_tool, tool_from_object

Split = Literal["train", "test"]
MAX_CASES = 1_000_000
#: So many repeats in a row mean that a suite has no new case left.
_MAX_REPEATS = 10_000
BUILT_IN = {
    "typewriter-1": Reference("engine.tasks.suites.typewriter", "ONE_TOOL"),
    "typewriter-26": Reference("engine.tasks.suites.typewriter", "TOOL_PER_LETTER"),
    "maths": Reference("engine.tasks.suites.maths", "SUITE"),
    "relational": Reference("engine.tasks.suites.relational", "SUITE"),
    "flaky": Reference("engine.tasks.suites.flaky", "SUITE"),
    "desks": Reference("engine.tasks.suites.desks", "SUITE"),
}


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a reference solution. The `thought` is shown with it in a prompt's example."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    thought: str | None = None


@dataclass(frozen=True, slots=True)
class Case:
    """A question, and what solving it means. Whatever is None is not checked.

    `steps` is the reference solution, and `ordered` says whether its order matters. `setup` is plain data for
    the suite's own functions. The suite gives the `id`, if the case has none. An answer is right if it states `answer`;
    with `exact` it may hold nothing else. `messages`, `system`, `turns`, `simulated_user` and `tools` are as in a
    query file, and in a conversation it is the last answer that is checked.
    """

    question: str = ""
    answer: str | None = None
    state: Any = None
    steps: Sequence[Step] | None = None
    ordered: bool = True
    setup: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    exact: bool = field(default=False, repr=False)
    messages: Sequence[dict[str, Any]] = field(default=(), repr=False)
    system: str | None = field(default=None, repr=False)
    turns: Sequence[str | UserTurn] = field(default=(), repr=False)
    simulated_user: SimulatedUser | None = field(default=None, repr=False)
    tools: Sequence[str | dict[str, Any] | ToolSpec] | None = field(default=None, repr=False)

    def dialogue(self) -> Dialogue:
        """Raises `InputError`."""
        given = {name: getattr(self, name) for name in Dialogue.model_fields.keys() - {"query"}}
        return validated(
            Dialogue, given | {"query": self.question}, "the suite's draw must yield a Case with a question"
        )


class Scorer(Protocol):
    """A value of 1 or more, or True, counts as solved."""

    def score(self, case: Case, trajectory: Trajectory, state: Any) -> float | tuple[float, str]:
        """Give a number, or that and a reason. `state` is the final state as JSON data, or None. It may be async."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Suite:
    """`draw` yields a split's cases, endlessly or not, and takes all of its randomness from its argument.

    `environment` makes new tools for a case, and must give equal ones each time. `examples` are worked in the
    prompt, and their questions are never drawn. `size` is the default number of cases, and `depth` the
    search's default depth limit, in which a thought and a call count 3. With `coached`, `system` and
    `examples` only teach a model to work with Finish, and one that has its own protocol gets neither.

    On a live service, `set_up` runs before each case, `read_state` once after it, and `tear_down` last. Its tools may
    come from `openapi` or `mcp`. `service` names the one that a case uses, or gives None if the case has its own.
    `scorer` overrules what the cases expect, and `defaults` are further settings of a run.
    """

    draw: Callable[[random.Random, Split], Iterable[Case]]
    environment: Callable[[Case], Any] | None = None
    system: str | None = None
    examples: Sequence[Case] = ()
    size: int = 20
    depth: int = 13
    coached: bool = False
    openapi: str | Sequence[str] = ()
    mcp: str | Sequence[str] = ()
    set_up: Callable[[Case], Any] | None = None
    read_state: Callable[[Case], Any] | None = None
    tear_down: Callable[[Case], Any] | None = None
    service: Callable[[Case], str | None] | None = None
    scorer: Scorer | None = None
    name: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """The defaults of a run on this suite."""
        return {"single_chain_max_step": self.depth, **self.defaults}

    @property
    def live(self) -> bool:
        """Whether its state is outside this process."""
        return bool(self.set_up or self.read_state or self.tear_down or self.openapi or self.mcp)

    def service_of(self, case: Case, tools: Iterable[ToolSpec]) -> str | None:
        """Unless the suite says otherwise, all cases share one service if they can change anything outside."""
        if self.service:
            return None if (name := self.service(case)) is None else str(name)
        return "" if self.live or any(tool.effect == Effect.IRREVERSIBLE for tool in tools) else None

    def cases(self, count: int | None = None, split: Split = "test", seed: int = 0) -> list[Case]:
        """Distinct cases. A larger `count` gives the same ones first. Raises `InputError`."""
        if split not in get_args(Split):
            raise InputError(f"there is no split {split!r}; use train or test")
        if count is not None and not 1 <= count <= MAX_CASES:
            raise InputError(f"the number of cases must be from 1 to {MAX_CASES:,}")
        drawn = self.drawn(count or self.size, split, seed)
        if len(drawn) < (count or 1):
            raise InputError(f"the suite's {split} split has {len(drawn)} distinct cases, not {count or self.size}")
        cases = [replace(case, id=str(case.id) or f"{split}-{seed}-{index}") for index, case in enumerate(drawn)]
        if twice := [name for name, uses in Counter(case.id.casefold() for case in cases).items() if uses > 1]:
            raise InputError(f"two of the suite's cases have the id {twice[0]}")
        return cases

    def drawn(self, most: int, split: Split, seed: int) -> list[Case]:
        """So many distinct cases, or all that there are, without their ids."""
        try:
            return list(islice(self._distinct(split, seed), most))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"drawing the suite's cases failed: {one_line(error)}") from None

    def ask(self, question: str, split: Split = "test", seed: int = 0) -> Case:
        """A question of the user's, in the first case's environment. Nothing is expected of it."""
        return Case(question, setup=self.cases(1, split, seed)[0].setup, id="question")

    def _distinct(self, split: Split, seed: int) -> Iterator[Case]:
        shown = {example.question for example in self.examples}
        seen: set[str] = set()
        repeats = 0
        for case in self.draw(random.Random(derive_seed(split, seed)), split):
            if not isinstance(case, Case):
                raise InputError("the suite's draw must yield a Case with a question each time")
            dialogue = case.dialogue()
            case = case if case.question else replace(case, question=dialogue.query, messages=case.messages[:-1])
            key = repr((dialogue, case.setup, case.id))
            if key not in seen and case.question not in shown:
                seen.add(key)
                repeats = 0
                yield case if case.answer is None else replace(case, answer=str(case.answer))
            elif (repeats := repeats + 1) > _MAX_REPEATS:
                return


def find_suite(task: str) -> Reference:
    """The reference to a built-in suite or to one of the user's. It can be sent to any worker."""
    return BUILT_IN.get(task) or require_plugin("tasks", task, BUILT_IN)


def load_suite(task: str | Reference | Suite) -> Suite:
    if isinstance(task, Suite):
        return task
    reference = find_suite(task) if isinstance(task, str) else task
    if not isinstance(suite := reference.load(), Suite):
        raise InputError(f"{reference.location}: {reference.name or 'it'} is not a Suite")
    return suite


def suite_pack(suite: Suite, base: Pack) -> Pack:
    """`base` with the suite's system text and examples. A text that was written for Finish keeps that protocol."""
    system = base.system if suite.system is None else suite.system.replace("$", "$$")
    examples = [run_to_end(worked(suite, case)) for case in suite.examples]
    protocol = "finish" if names_finish(suite.system or "") and not suite.coached else base.protocol
    return base.model_copy(update={"system": system, "examples": examples, "protocol": protocol})


async def worked(suite: Suite, case: Case) -> Example:
    """The observations are those that a search would get. If the last call fails, the attempt gives up."""
    if suite.live or not suite.environment:
        raise InputError("a suite on a live service cannot have worked examples; give them in a --prompt_pack")
    environment = tool_from_object(suite.environment(case))
    actions = {action.name: action for action in all_actions(environment)}
    steps, code = [], Code.OK
    try:
        for step in case.steps or ():
            if step.name not in actions:
                raise InputError(f"the solution of {case.question!r} calls {step.name}, which is not offered")
            result = await actions[step.name].function.call(step.arguments)
            code = result.code
            steps.append(
                ExampleStep(thought=step.thought, name=step.name, arguments=step.arguments, observation=result.text)
            )
    finally:
        close_tool(environment)
    if code != Code.OK:
        thought, ending = "That failed, so I give up.", {"return_type": GIVE_UP}
    else:
        thought = "That is all." if case.answer is None else f"The answer is {case.answer}."
        answer = "done" if case.answer is None else str(case.answer)
        ending = {"return_type": GIVE_ANSWER, "final_answer": answer}
    return Example(query=case.question, steps=[*steps, ExampleStep(thought=thought, name=FINISH, arguments=ending)])
