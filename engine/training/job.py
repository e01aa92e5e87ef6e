"""Fine-tune from start to end, in this process or on whatever group of workers the caller starts."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch.distributed as dist

from engine.core.options import environment
from engine.models.local.loading import choose_device
from engine.training.importing import as_rows
from engine.training.loop import Emit, train_worker
from engine.training.plan import TrainingPlan, make_plan
from engine.training.reports import LogPoint, Trained, describe, reporting
from engine.training.samples import read_blocks
from engine.training.settings import TrainSettings


@contextmanager
def only_worker(device: str) -> Iterator[None]:
    """A process group of this process alone. It stays for later trainings, since DeepSpeed holds on to it."""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with environment(**alone):
        if not dist.is_initialized():
            backend = "nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield


class Trainer:
    """This process as the only worker."""

    workers: int = 1

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._device = choose_device(plan.settings.device)
        tables = ([plan.tokenising.table(block) for block in read_blocks(path, plan.kind)] for path in plan.files)
        self.corpus = plan.corpus(*tables)

    def fit(self, emit: Emit) -> list[LogPoint]:
        with only_worker(self._device):
            return train_worker(self._plan, self.corpus, emit)


def run_training(
    settings: TrainSettings,
    start: Callable[[TrainingPlan], AbstractContextManager[Trainer]],
    on_progress: Callable[[LogPoint], None] | None = None,
) -> Trained:
    """`start` gives the workers, unless the settings ask for this process alone."""
    started, plan = time.monotonic(), make_plan(settings)
    output, overwrite = plan.output, settings.overwrite_output_dir
    if not overwrite and (result := output.finished(plan.identity)):
        return Trained(folder=output.name, **result)

    def watched(point: LogPoint) -> None:
        check_claim()
        if on_progress:
            on_progress(point)

    rows = as_rows(plan.files, plan.header, plan.checkpoint.path, plan.tokenising.limit)
    with rows as imported, output.claimed() as check_claim:
        plan = replace(plan, files=imported.files)
        with nullcontext(Trainer(plan)) if settings.local else start(plan) as trainer:
            counts = trainer.corpus.counts()
            counts["dropped_rows"] += imported.too_long
            output.open(plan.identity | {"num_workers": trainer.workers}, overwrite=overwrite)
            with reporting(plan, watched) as emit:
                emit(describe(counts, plan.kind, plan.tokenising.limit))
                history = trainer.fit(emit)
        result = {"counts": counts, "history": history, "seconds": round(time.monotonic() - started, 1)}
        if imported.left_out:
            result["left_out"] = imported.left_out
        output.update(result=result)
    return Trained(folder=output.name, **result)
