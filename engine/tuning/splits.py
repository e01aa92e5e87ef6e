"""The two splits of a sweep, read and checked before anything runs."""

import random
from collections.abc import Sequence

from engine.core.errors import InputError
from engine.core.task import Task
from engine.runs.prepare import Work, examine
from engine.tuning.sweep import Sweep


def read_splits(sweep: Sweep, *, judged: bool) -> tuple[Work, list[str]]:
    """The defaults' work on the tuning split, and its query ids in the order that trials take them.

    The order is random, since files are often sorted by category and ASHA decides on the first few.
    """
    stand_in = {"model_path": sweep.train.get("model_name_or_path")} if sweep.train else {}
    tune, test = (examine(sweep.run_settings({}, split, **stand_in)) for split in ("tune", "test"))
    if shared := len(_questions(tune.tasks) & _questions(test.tasks)):
        raise InputError(f"tune_on and test_on share {shared} queries; the winner must be tested on others")
    unscored = (task for task in (*tune.tasks, *test.tasks) if task.case is None and task.expected is None)
    if not judged and (task := next(unscored, None)):
        raise InputError(f"query {task.id} has no exact score; name a judge in the sweep's `evaluate` section")
    ids = [task.id for task in tune.tasks]
    random.Random(sweep.seed).shuffle(ids)
    return tune, ids


def _questions(tasks: Sequence[Task]) -> set[str]:
    return {repr((task.query, task.case and task.case.setup)) for task in tasks}
