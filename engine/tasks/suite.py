"""A suite: seeded cases that can be scored exactly, and a fresh environment for each."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, get_args

from engine.core.errors import InputError, one_line
from engine.core.task import derive_seed

Split = Literal["train", "test"]
MAX_CASES = 1_000_000
#: So many repeats in a row mean that a suite has no new case left.
_MAX_REPEATS = 10_000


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
    the suite's `environment`. The suite gives the `id`. An answer is right if it states `answer`; with `exact` it
    may hold nothing else.
    """

    question: str
    answer: str | None = None
    state: Any = None
    steps: Sequence[Step] | None = None
    ordered: bool = True
    setup: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    exact: bool = field(default=False, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Suite:
    """`draw` yields a split's cases, endlessly or not, and takes all of its randomness from its argument.

    `environment` makes new tools for a case, and must give equal ones each time. `examples` are worked in the
    prompt, and their questions are never drawn. `size` is the default number of cases, and `depth` the
    search's default depth limit, in which a thought and a call count 3. With `coached`, `system` and
    `examples` only teach a model to work with Finish, and one that has its own protocol gets neither.
    """

    draw: Callable[[random.Random, Split], Iterable[Case]]
    environment: Callable[[Case], Any]
    system: str | None = None
    examples: Sequence[Case] = ()
    size: int = 20
    depth: int = 13
    coached: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """The defaults of a run on this suite."""
        return {"single_chain_max_step": self.depth}

    def cases(self, count: int | None = None, split: Split = "test", seed: int = 0) -> list[Case]:
        """Distinct cases. A larger `count` gives the same ones first. Raises `InputError`."""
        if split not in get_args(Split):
            raise InputError(f"there is no split {split!r}; use train or test")
        if count is not None and not 1 <= count <= MAX_CASES:
            raise InputError(f"the number of cases must be from 1 to {MAX_CASES:,}")
        try:
            drawn = list(islice(self._distinct(split, seed), count or self.size))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"drawing the suite's cases failed: {one_line(error)}") from None
        if len(drawn) < (count or 1):
            raise InputError(f"the suite's {split} split has {len(drawn)} distinct cases, not {count or self.size}")
        return [replace(case, id=f"{split}-{seed}-{index}") for index, case in enumerate(drawn)]

    def ask(self, question: str, split: Split = "test", seed: int = 0) -> Case:
        """A question of the user's, in the first case's environment. Nothing is expected of it."""
        return Case(question, setup=self.cases(1, split, seed)[0].setup, id="question")

    def _distinct(self, split: Split, seed: int) -> Iterator[Case]:
        shown = {example.question for example in self.examples}
        seen: set[str] = set()
        repeats = 0
        for case in self.draw(random.Random(derive_seed(split, seed)), split):
            if not (isinstance(case, Case) and isinstance(case.question, str) and case.question.strip()):
                raise InputError("the suite's draw must yield a Case with a question each time")
            key = repr((case.question, case.setup))
            if key not in seen and case.question not in shown:
                seen.add(key)
                repeats = 0
                yield case if case.answer is None else replace(case, answer=str(case.answer))
            elif (repeats := repeats + 1) > _MAX_REPEATS:
                return
