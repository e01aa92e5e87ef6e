"""The space of a sweep, and the points that a grid, a random search or Optuna proposes in it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from engine.core.options import Options

#: A value for each name of the space.
Point = dict[str, Any]
#: So many repeats in a row mean that the space has no new point left.
_MAX_REPEATS = 200
_MAX_RANDOM_START = 10


class Range(Options):
    """Both ends are included. It is whole if its setting is."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and with `log` above 0")
        return self


Space = dict[
    str,
    Annotated[
        Annotated[list[JsonValue], Field(min_length=1), Tag("list")] | Annotated[Range, Tag("range")],
        Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "list"),
    ],
]


def grid_size(space: Space) -> int:
    return math.prod(len(values) for values in space.values() if isinstance(values, list))


class Proposals:
    """Gives the `earlier` points again, then new ones, up to `count` in all. No point comes twice.

    A grid and a random search propose the same points after a resume. Optuna's depend on the scores so far.
    """

    def __init__(self, space: Space, search: str, count: int | None, seed: int, earlier: Sequence[Point]) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._count = space, max(count or grid_size(space), len(earlier))
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if search == "optuna":
            start = min(max(self._count // 3, 2), _MAX_RANDOM_START)
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=start, constant_liar=True)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._fixed: list[Point] = list(self._grid() if search == "grid" else earlier)[::-1]
        self._asked: dict[str, Any] = {}

    def _grid(self) -> Iterator[Point]:
        for values in itertools.product(*self._space.values()):
            yield dict(zip(self._space, values, strict=True))

    def next(self) -> Point | None:
        if len(self._asked) >= self._count:
            return None
        if self._fixed:
            self._study.enqueue_trial({name: self._coded(name, v) for name, v in self._fixed.pop().items()})
        for _ in range(_MAX_REPEATS):
            trial = self._study.ask()
            point = {name: self._draw(trial, name) for name in self._space}
            if self._asked.setdefault(self._key(point), trial) is trial:
                return point
            self._end(trial, None)
            # Optuna would go on proposing its best guess.
            self._study.enqueue_trial(self._anywhere())
        return None

    def tell(self, point: Point, score: float | None) -> None:
        """None is a trial that failed."""
        self._end(self._asked[self._key(point)], score)

    def _end(self, trial: Any, score: float | None) -> None:
        import optuna

        self._study.tell(trial, score, optuna.trial.TrialState.FAIL if score is None else None)

    def _anywhere(self) -> dict[str, Any]:
        import optuna

        seed = len(self._study.get_trials(deepcopy=False))
        trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
        return {name: self._coded(name, self._draw(trial, name)) for name in self._space}

    def _key(self, point: Point) -> str:
        return repr([point[name] for name in self._space])

    def _coded(self, name: str, value: Any) -> Any:
        """Optuna knows a listed value by its place, since the value may be a list itself."""
        values = self._space[name]
        return value if isinstance(values, Range) else values.index(value)

    def _draw(self, trial: Any, name: str) -> Any:
        values = self._space[name]
        if not isinstance(values, Range):
            return values[trial.suggest_categorical(name, range(len(values)))]
        if isinstance(values.low, int):
            return trial.suggest_int(name, values.low, values.high, log=values.log)
        return trial.suggest_float(name, values.low, values.high, log=values.log)
