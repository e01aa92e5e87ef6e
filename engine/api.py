"""The main job, as one function. `toolgrove infer` and `jobs/infer.py` call it too."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from engine.core.loops import run_to_end
from engine.core.task import Task
from engine.runs.completion import complete
from engine.runs.episode import run_here
from engine.runs.prepare import Job, prepare
from engine.runs.records import Record
from engine.runs.settings import Settings, load_settings
from engine.runs.summary import Run


def infer(
    queries: Iterable[str | dict[str, Any]] | None = None,
    *,
    config: Settings | str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Search for an answer to each query, and store the trees in `output_answer_file`.

    `queries` are texts or entries of a query file; without them `input_query_file` is read. The keywords
    are the fields of `Settings`, and they override `config`, a `Settings` or a YAML file. Bad input raises
    `InputError` before any model call. A query that fails does not raise: see `Run.ok`.
    """
    started = time.monotonic()
    if isinstance(config, Settings):
        settings, config = {name: getattr(config, name) for name in config.model_fields_set} | settings, None
    with prepare(load_settings(settings, config), [queries] if isinstance(queries, str | dict) else queries) as job:
        return complete(job, _run, started=started)


def _run(job: Job, tasks: Sequence[Task], report: Callable[[Record], None]) -> None:
    if job.plan.settings.local:
        run_to_end(run_here(job.plan, job.store, tasks, report, job.corpus))
    else:
        from engine.distributed.job import run_on_ray

        run_on_ray(job, tasks, report)
