"""Each job as one function, which its command and its file in `jobs/` call too.

A job's keywords are its command's flags, and override the YAML file `config`. Bad input raises `InputError` before
any model call. Work that fails, such as a query, does not raise: the result's `ok` tells. The same call resumes.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

from engine.core.errors import InputError
from engine.core.options import Place, RaySettings
from engine.evaluation.bfcl import BfclResults, BfclSettings, run_bfcl
from engine.evaluation.job import report
from engine.evaluation.results import Results
from engine.evaluation.settings import EvaluationSettings
from engine.execution import Executor
from engine.generation.job import Generated, run_generation
from engine.generation.settings import GenerationSettings
from engine.inference.job import Queries, run_job
from engine.inference.plan import Settings
from engine.inference.reading import Run
from engine.reinforcement.reports import Reinforced
from engine.reinforcement.settings import RlSettings
from engine.training.reports import LogPoint, Trained
from engine.training.settings import TrainSettings
from engine.tuning.sweep import load_sweep
from engine.tuning.trials import SweepFolder, Tuned, plan_sweep


def executor_for(settings: RaySettings) -> Executor:
    if settings.local:
        return Executor()
    from engine.cluster.executor import RayExecutor

    return RayExecutor()


def infer(queries: Queries | None = None, *, config: Settings | Place | None = None, **settings: Any) -> Run:
    """Search for an answer to each query, and store the trees in `output`.

    `queries` are texts or entries of a query file, and without them `input_query_file` is read. The keywords are the
    fields of `Settings`, and `config` may be a `Settings` too.
    """
    loaded = (
        Settings.load(config.given() | settings) if isinstance(config, Settings) else Settings.load(settings, config)
    )
    return run_job(loaded, executor_for(loaded), [queries] if isinstance(queries, str | dict) else queries)


def evaluate(runs: Place | Iterable[Place], *, config: Place | None = None, **settings: Any) -> Results:
    """Score runs, each a path or `NAME=PATH`, and write the verdicts, the tables and the report to `output`."""
    loaded = EvaluationSettings.load(settings, config)
    return report([runs] if isinstance(runs, str | os.PathLike) else list(runs), loaded, executor_for(loaded))


def evaluate_bfcl(*, config: Place | None = None, **settings: Any) -> BfclResults:
    """Run a model on the copy of BFCL at `data`, and write a run for each category and the report to `output`."""
    loaded = BfclSettings.load(settings, config)
    return run_bfcl(loaded, executor_for(loaded))


def generate(*, config: Place | None = None, **settings: Any) -> Generated:
    """Have a model write queries for sampled APIs, and store them as query files in `output`."""
    loaded = GenerationSettings.load(settings, config)
    return run_generation(loaded, executor_for(loaded))


def train(
    *, config: Place | None = None, on_progress: Callable[[LogPoint], None] | None = None, **settings: Any
) -> Trained:
    """Fine-tune `model` on `data`, and export the model to `output`.

    `on_progress` gets each point of the log. A loss that is not finite raises `ToolgroveError`.
    """
    loaded = TrainSettings.load(settings, config)
    from engine.training.job import run_training

    def on_ray(plan: Any) -> Any:
        from engine.cluster.training import training_group

        return training_group(plan)

    return run_training(loaded, on_ray, on_progress)


def rl(
    queries: Queries | None = None,
    *,
    config: Place | None = None,
    on_progress: Callable[[LogPoint], None] | None = None,
    **settings: Any,
) -> Reinforced:
    """Train `model` on the rewards of its own attempts at the tasks, and export the best model to `output`.

    The tasks are named as for `infer`. `on_progress` gets each point of the log.
    """
    loaded = RlSettings.load(settings, config)
    from engine.reinforcement.job import run_rl

    def on_ray(plan: Any) -> Any:
        from engine.cluster.reinforcement import rl_group

        return rl_group(plan)

    return run_rl(loaded, on_ray, [queries] if isinstance(queries, str | dict) else queries, on_progress)


def tune(
    sweep: Place,
    *,
    output_dir: Place,
    overwrite: bool = False,
    forget_calls: bool = False,
    ray_address: str | None = None,
) -> Tuned:
    """Run the sweep in a YAML file, and write the winner's settings and the reports to `output_dir`."""
    plan = plan_sweep(load_sweep(sweep), SweepFolder(os.fspath(output_dir)), overwrite=overwrite)
    with plan.store.claimed():
        unchanged = plan.job.plan.settings.unchanged
        plan.store.open(plan.identity, overwrite=overwrite, forget_calls=forget_calls, unchanged=unchanged)
        from engine.cluster.tuning import sweep_on_ray

        return sweep_on_ray(plan, ray_address)


def serve_app(arguments: dict[str, Any]) -> Any:
    """The application for `serve deploy`. Its `args` are the flags of `toolgrove serve`, less the address."""
    from engine.cluster.services import compose
    from engine.web.agent import plan_service
    from engine.web.options import ServeOptions

    if chosen := {"host", "port"} & arguments.keys():
        raise InputError(f"{min(chosen)} belongs under http_options, not args")
    given = dict(arguments)
    options = ServeOptions.load({name: given.pop(name, None) for name in ServeOptions.model_fields})
    config = given.pop("config", None)
    planned, corpus = plan_service(Settings.load(given, config), options)
    # By value: this process ends, and what it put in the object store would go with it.
    return compose(planned, corpus.index() if corpus else None)
