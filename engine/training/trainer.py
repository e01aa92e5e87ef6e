"""What runs the training loop, and the way that needs no Ray."""

import os
import socket
from typing import Protocol
from unittest.mock import patch

import torch.distributed as dist

from engine.models.local.loading import choose_device
from engine.training.loop import Emit, train_worker
from engine.training.plan import Plan
from engine.training.reports import Point
from engine.training.samples import Corpus, read_blocks


class Trainer(Protocol):
    corpus: Corpus
    workers: int

    def fit(self, emit: Emit) -> list[Point]: ...


class Alone:
    """This process as the only worker. Its process group stays for later trainings, since DeepSpeed holds on to it."""

    workers = 1

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._backend = "nccl" if choose_device(plan.settings.device) == "cuda" else "gloo"
        tables = ([plan.tokenising.table(block) for block in read_blocks(path, plan.kind)] for path in plan.files)
        self.corpus = plan.corpus(*tables)

    def fit(self, emit: Emit) -> list[Point]:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        with patch.dict(os.environ, alone):
            if not dist.is_initialized():
                dist.init_process_group(self._backend, store=dist.HashStore(), rank=0, world_size=1)
            return train_worker(self._plan, self.corpus, emit)
