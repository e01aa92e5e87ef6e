"""A sweep on Ray: deploy once what its trials share, and let Ray Tune run and stop them.

A trial only directs work, as a job's driver does. So it reserves no CPU, which keeps two cores from a deadlock,
and it runs on the driver's node, where the sweep's files are.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from engine.cluster.deployments import serve_started
from engine.cluster.executor import RayExecutor
from engine.cluster.session import model_replicas, ray_failures, ray_session, require
from engine.core.errors import InputError, ToolgroveError, one_line, redact
from engine.core.options import environment
from engine.core.terminal import note
from engine.inference.run_folder import RunFolder
from engine.reinforcement.settings import RlSettings
from engine.tuning.space import Proposals
from engine.tuning.sweep import Sweep, Training
from engine.tuning.trials import (
    DEFAULTS,
    TUNE_REPORT,
    SweepFolder,
    SweepPlan,
    Trial,
    TrialRunner,
    Tuned,
    conclude,
    is_free,
    log_trial,
)

_TRIAL_DEATHS = 2
# The sweep keeps its own state and logs, so Tune's are not written; and Ctrl-C must reach the caller.
# Tune's newer output is never silent, and would send the user to a scratch folder.
_TUNE_OPTIONS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def sweep_on_ray(plan: SweepPlan, address: str | None) -> Tuned:
    sweep, store, job, order, judge = plan.sweep, plan.store, plan.job, plan.order, plan.judge
    secrets = [*job.plan.secrets(), *(judge.model.secrets() if judge and judge.model else ())]
    shared = any(task.service is not None for task in job.tasks)
    if shared and (sweep.parallel or 1) > 1:
        raise InputError("the suite's cases share a service, so trials cannot run side by side; leave out `parallel`")
    parallel = sweep.parallel or (2 if sweep.shares_model and not shared else 1)
    with (
        ray_session(address or job.plan.settings.ray_address),
        ray_failures("the sweep", secrets=secrets, advice="; run the command again to resume"),
        _trial_runner(plan, parallel) as runner,
    ):
        defaults = replace(DEFAULTS, status="finished", measures=(runner.measure(DEFAULTS, len(order)),))
        _announce(store, store.keep(defaults))
        scheduler = sweep.asha and ASHAScheduler(
            time_attr="queries",
            grace_period=min(sweep.asha.first, len(order)),
            reduction_factor=sweep.asha.factor,
            max_t=len(order),
        )
        # These values reach a trial through the object store, and no file holds them.
        trainable = tune.with_parameters(trial, runner=runner, secrets=secrets, cwd=os.getcwd(), env=dict(os.environ))
        beside_the_driver = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch, environment(**_TUNE_OPTIONS):
            tune.Tuner(
                tune.with_resources(trainable, beside_the_driver),
                tune_config=tune.TuneConfig(
                    metric=sweep.metric,
                    mode="max",
                    search_alg=_Searcher(sweep, store),
                    scheduler=scheduler or None,
                    num_samples=-1,
                    max_concurrent_trials=parallel,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch, verbose=0, failure_config=tune.FailureConfig(max_failures=_TRIAL_DEATHS)
                ),
            ).fit()
        return conclude(runner)


@contextmanager
def _trial_runner(plan: SweepPlan, parallel: int) -> Iterator[TrialRunner]:
    sweep, store, job, order = plan.sweep, plan.store, plan.job, plan.order
    work = job.work(RunFolder(store.place()))
    judging = plan.judge and plan.judge.work(sweep.judge_settings(store.place(TUNE_REPORT)))
    copies = [model_replicas(each.model, each.settings.num_replicas) for each in (work, judging) if each]
    require("serving the model beside the judge", sum(gpus * count for gpus, count in copies), {"GPU": 1})
    if sweep.trainer and isinstance(settings := sweep.train_settings({}), RlSettings):
        from engine.cluster.reinforcement import gpus_taken

        # Replicas that wait for their workers keep their GPUs, so trials that do not all fit could block each other.
        need = parallel * gpus_taken(settings) + sum(gpus * count for gpus, count in copies[1:])
        require(f"rl in {parallel} trial(s) at once, with any judge,", need, {"GPU": 1})
    work = replace(
        work, model=work.model if sweep.shares_model else None, corpus=job.corpus if sweep.shares_retriever else None
    )
    with (
        serve_started(),
        RayExecutor().deployed(judging) if judging else nullcontext(RayExecutor()) as judge_executor,
        RayExecutor().deployed(work, len(order), parallel) as executor,
    ):
        train = partial(_train, plan.held_back)
        yield TrialRunner(
            sweep=sweep, store=store, order=order, executor=executor, judge_executor=judge_executor, train=train
        )


def _train(held_back: set[str], settings: Training) -> None:
    """Only a sweep that trains imports torch."""
    from engine.cluster.reinforcement import rl_group
    from engine.cluster.training import training_group
    from engine.reinforcement.job import run_rl
    from engine.training.job import run_training

    if isinstance(settings, RlSettings):
        run_rl(settings, rl_group, free=partial(is_free, held_back))
    else:
        run_training(settings, training_group)


def trial(config: dict[str, int], *, runner: TrialRunner, secrets: list[str], cwd: str, env: dict[str, str]) -> None:
    os.chdir(cwd)
    os.environ.update({name: value for name, value in env.items() if name not in os.environ})
    number = config["number"]
    try:
        for measure in runner.measures(runner.store.trial(number)):
            tune.report(asdict(measure))
    except ToolgroveError as error:
        runner.store.keep(replace(runner.store.trial(number), status="failed", error=redact(one_line(error), secrets)))


class _Searcher(Searcher):
    """Tune pickles this to a file, so it holds no settings, which may have keys."""

    def __init__(self, sweep: Sweep, store: SweepFolder) -> None:
        super().__init__(metric=sweep.metric, mode="max")
        self._store, self._earlier = store, store.trials()[1:]
        points = [trial.point for trial in self._earlier]
        self._proposals = Proposals(sweep.space, sweep.search, sweep.trials, sweep.seed, points)
        self._numbers: dict[str, int] = {}

    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> dict[str, int] | str:
        """Earlier trials come first. They report their stored measures, and so bring ASHA up to date."""
        if (point := self._proposals.next()) is None:
            return Searcher.FINISHED
        number = self._numbers[trial_id] = len(self._numbers) + 1
        if number > len(self._earlier):
            self._store.keep(Trial(number=number, point=point))
        elif (earlier := self._earlier[number - 1]).status == "failed":
            self._store.keep(replace(earlier, status="running", error=None))
        return {"number": number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        ended = self._store.trial(self._numbers[trial_id])
        if ended.status == "running":
            cause = "the trial's process failed; Ray's logs have the cause" if error else None
            ended = self._store.keep(replace(ended, status="failed" if error else "stopped", error=cause))
        self._proposals.tell(ended.point, None if ended.error else getattr(ended.measures[-1], self.metric))
        _announce(self._store, ended)


def _announce(store: SweepFolder, ended: Trial) -> None:
    if ended.error:
        note(f"{ended.label}: failed: {ended.error}")
        return
    last = ended.measures[-1]
    log_trial(store, ended)
    note(f"{ended.label}: {ended.status}, {last.pass_rate:.1f}% of {last.queries}")
