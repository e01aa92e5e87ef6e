"""A sweep on Ray: deploy once what its trials share, and let Ray Tune run and stop them.

A trial only directs work, as a job's driver does. So it reserves no CPU, which keeps two cores from a deadlock,
and it runs on the driver's node, where the sweep's files are.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from engine.core.errors import ToolgroveError, one_line
from engine.core.secrets import redact
from engine.core.terminal import note
from engine.distributed.cluster import ray_session
from engine.distributed.fleet import fleet_for
from engine.distributed.job import run_on_ray
from engine.distributed.judging import judge_on_ray
from engine.distributed.replicas import serve_started
from engine.distributed.resources import gpu_replicas, ray_failures, require
from engine.distributed.training import train
from engine.evaluation.judges import JudgePlan
from engine.runs.plan import LOCAL
from engine.runs.prepare import Work
from engine.tuning.outcome import Tuned, conclude, log_trial
from engine.tuning.space import Proposals
from engine.tuning.store import TUNE_REPORT, SweepStore, Trial
from engine.tuning.sweep import Sweep
from engine.tuning.trials import DEFAULTS, Bench

_TRIAL_DEATHS = 2
# The sweep keeps its own state and logs, so Tune's are not written; and Ctrl-C must reach the caller.
# Tune's newer output is never silent, and would send the user to a scratch folder.
_TUNE_OPTIONS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def sweep_on_ray(
    sweep: Sweep, store: SweepStore, work: Work, order: list[str], judge: JudgePlan | None, address: str | None
) -> Tuned:
    secrets = [*work.plan.secrets(), *(judge.model.secrets() if judge and judge.model else ())]
    parallel = sweep.parallel or (2 if sweep.shares_model else 1)
    with (
        ray_session(address),
        ray_failures("the sweep", secrets=secrets, advice="; run the command again to resume"),
        _bench(sweep, store, work, order, judge, parallel) as bench,
    ):
        defaults = replace(DEFAULTS, status="finished", measures=(bench.measure(DEFAULTS, len(order)),))
        _announce(store, store.save(defaults))
        scheduler = sweep.asha and ASHAScheduler(
            time_attr="queries",
            grace_period=min(sweep.asha.first, len(order)),
            reduction_factor=sweep.asha.factor,
            max_t=len(order),
        )
        # These values reach a trial through the object store, and no file holds them.
        trainable = tune.with_parameters(trial, bench=bench, secrets=secrets, cwd=os.getcwd(), env=dict(os.environ))
        beside_the_driver = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch, patch.dict(os.environ, _TUNE_OPTIONS):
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
        return conclude(bench)


@contextmanager
def _bench(
    sweep: Sweep, store: SweepStore, work: Work, order: list[str], judge: JudgePlan | None, parallel: int
) -> Iterator[Bench]:
    settings, judging = work.plan.settings, sweep.judge_settings(store.place(TUNE_REPORT))
    models = [settings] if work.plan.backbone == LOCAL else []
    models += [judging.shared] if judge and judge.model and not judge.model.remote else []
    copies = [gpu_replicas(each.device, each.num_replicas, "a model") for each in models]
    require("serving the model beside the judge", sum(count for gpu, count in copies if gpu), {"GPU": 1})
    with ExitStack() as stack:
        stack.enter_context(serve_started())
        pool = stack.enter_context(judge_on_ray(judge, judging)) if judge else None
        corpus = work.corpus if sweep.shares_retriever else None
        live = stack.enter_context(
            fleet_for(work.plan, store.folder.name, len(order), corpus, model=sweep.shares_model, users=parallel)
        )
        yield Bench(
            sweep=sweep,
            store=store,
            order=order,
            runner=partial(run_on_ray, live=live),
            train=train,
            host=lambda *_: nullcontext(pool),
        )


def trial(config: dict[str, int], *, bench: Bench, secrets: list[str], cwd: str, env: dict[str, str]) -> None:
    os.chdir(cwd)
    os.environ.update({name: value for name, value in env.items() if name not in os.environ})
    number = config["number"]
    try:
        for measure in bench.measures(bench.store.trial(number)):
            tune.report(asdict(measure))
    except ToolgroveError as error:
        bench.store.save(replace(bench.store.trial(number), status="failed", error=redact(one_line(error), secrets)))


class _Searcher(Searcher):
    """Tune pickles this to a file, so it holds no settings, which may have keys."""

    def __init__(self, sweep: Sweep, store: SweepStore) -> None:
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
            self._store.save(Trial(number=number, point=point))
        elif (earlier := self._earlier[number - 1]).status == "failed":
            self._store.save(replace(earlier, status="running", error=None))
        return {"number": number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        ended = self._store.trial(self._numbers[trial_id])
        if ended.status == "running":
            cause = "the trial's process failed; Ray's logs have the cause" if error else None
            ended = self._store.save(replace(ended, status="failed" if error else "stopped", error=cause))
        self._proposals.tell(ended.point, None if ended.error else getattr(ended.measures[-1], self.metric))
        _announce(self._store, ended)


def _announce(store: SweepStore, ended: Trial) -> None:
    if ended.error:
        note(f"{ended.label}: failed: {ended.error}")
        return
    last = ended.measures[-1]
    log_trial(store, ended)
    note(f"{ended.label}: {ended.status}, {last.pass_rate:.1f}% of {last.queries}")
