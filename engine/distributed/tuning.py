"""A sweep, as one function. `toolgrove tune` and `jobs/tune.py` call it too."""

import os

from engine.core.claims import claimed
from engine.evaluation.judges import plan_judge
from engine.tuning.outcome import Tuned
from engine.tuning.splits import read_splits
from engine.tuning.store import TUNE_REPORT, SweepStore
from engine.tuning.sweep import load_sweep


def tune(
    sweep: str | os.PathLike[str],
    *,
    output_dir: str | os.PathLike[str],
    overwrite: bool = False,
    forget_calls: bool = False,
    ray_address: str | None = None,
) -> Tuned:
    """Run the sweep in a YAML file, and write the winner's settings and the reports to `output_dir`.

    The same call resumes. Bad input raises `InputError` before any model call. A trial that fails does not raise:
    see `Tuned.ok`.
    """
    loaded = load_sweep(sweep)
    store = SweepStore(os.fspath(output_dir))
    if store.implies_finish() and not overwrite:
        loaded = loaded.model_copy(update={"infer": {"protocol": "finish"} | loaded.infer})
    judging = loaded.judge_settings(store.place(TUNE_REPORT))
    judge = plan_judge(judging)
    work, order = read_splits(loaded, judged=judge is not None)
    identity = {
        "defaults": work.identity,
        "queries": len(order),
        "judge": judge and judge.identity,
        "rounds": loaded.evaluate.get("evaluate_times", 1),
    }
    if judge and judge.endpoint and "endpoint" not in judging.shared.unchanged:
        identity["judge_endpoint"] = judge.endpoint
    settings = work.plan.settings
    with claimed(store.folder):
        store.open(
            loaded.identity() | identity, overwrite=overwrite, forget_calls=forget_calls, unchanged=settings.unchanged
        )
        from engine.distributed.sweeping import sweep_on_ray

        return sweep_on_ray(loaded, store, work, order, judge, ray_address or settings.ray_address)
