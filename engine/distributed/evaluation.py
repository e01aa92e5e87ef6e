"""Evaluation as one function, with its judge on Ray. `toolgrove evaluate` and `jobs/evaluate.py` call it too."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.evaluation.commands import report
from engine.evaluation.judges import Judge, JudgePlan, build_judge
from engine.evaluation.results import Results
from engine.evaluation.settings import EvaluationSettings, load_evaluation

Place = str | os.PathLike[str]


def evaluate(runs: Place | Iterable[Place], *, config: Place | None = None, **settings: Any) -> Results:
    """Score runs, compare them with the first, and write the verdicts, tables and report to `output`.

    A run is a path or `NAME=PATH`. The keywords are the flags of `toolgrove evaluate`, and override the YAML file
    `config`. Bad input raises `InputError` before any judge call. A judge error does not raise: see `Results.ok`.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    return report(paths, load_evaluation(settings, config), hosted)


@contextmanager
def hosted(plan: JudgePlan, settings: EvaluationSettings) -> Iterator[Judge]:
    if settings.shared.local:
        yield build_judge(plan)
    else:
        from engine.distributed.judging import judge_on_ray

        with judge_on_ray(plan, settings) as judge:
            yield judge
