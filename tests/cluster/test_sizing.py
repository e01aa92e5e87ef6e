"""Where a model's replicas go, and how many searches they are given. No Ray runs here."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from engine import InputError, Settings, ToolgroveError
from engine.cluster import deployments
from engine.cluster.executor import RayExecutor
from engine.cluster.session import model_replicas
from engine.execution import ExecutionSettings, Executor, Services, Work
from engine.formats.pack import load_pack
from engine.models.checkpoint import Checkpoint
from engine.models.plan import ModelPlan
from engine.web.replies import Gate, Refusal

SCALED = {"ray.io/node-group": "head"}


def local_model(**settings):
    return ModelPlan(
        settings=Settings.model_construct(**settings), pack=load_pack(), checkpoint=Checkpoint(path="model")
    )


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Gives the nodes that are up so many GPUs. `workers` are the resources of those that `ray up` may add."""

    def make(*gpus, labels=(), workers=None):
        nodes = [{"Alive": True, "Resources": {"CPU": 8, "GPU": count}, "Labels": labels} for count in gpus]
        monkeypatch.setattr("ray.nodes", lambda: nodes)
        if workers:
            (tmp_path / "ray_bootstrap_config.yaml").write_text(
                "{head_node_type: head, max_workers: 9, available_node_types: {"
                f"head: {{max_workers: 0, resources: {{CPU: 8}}}}, more: {{max_workers: 2, resources: {workers}}}}}}}"
            )

    monkeypatch.setenv("HOME", str(tmp_path))
    return make


def test_by_default_a_model_waits_for_gpu_workers_that_are_not_up_yet(cluster):
    cluster(0, labels=SCALED)
    with pytest.raises(InputError, match="give --device cuda to wait for one, or --device cpu"):
        model_replicas(local_model(), None)
    assert model_replicas(local_model(device="cuda"), None) == (1, 1)
    cluster(0, labels=SCALED, workers={"CPU": 8, "GPU": 4})
    assert model_replicas(local_model(), None) == (1, 1)
    assert model_replicas(local_model(device="cpu"), None) == (0, 1)
    cluster(0, labels=SCALED, workers={"CPU": 8})
    assert model_replicas(local_model(), None) == (0, 1)


def test_a_replica_takes_its_gpus_on_one_node(cluster):
    cluster(4, 3, 1)
    assert model_replicas(local_model(), None) == (1, 8)
    spread = local_model(runtime="vllm", tensor_parallel=2)
    assert model_replicas(spread, None) == (2, 3)
    with pytest.raises(InputError, match="needs 4 x 2 GPU, and there is room for 3"):
        model_replicas(spread, 4)
    cluster(0)
    assert model_replicas(local_model(runtime="llama-server"), None) == (0, 1)
    with pytest.raises(InputError, match="needs 1 x 1 GPU, and there is room for 0"):
        model_replicas(local_model(runtime="sglang"), None)


class Small:
    capacity = 3


class Guarded:
    capacity = asyncio.Semaphore(4)


@pytest.mark.parametrize(
    ("asked", "model", "expected"), [(None, Small(), 3), (5, Small(), 5), (None, object(), 16), (None, Guarded(), 16)]
)
def test_the_cache_caps_the_default_in_flight_in_this_process(asked, model, expected):
    running, seen = set(), []

    async def worker(item):
        running.add(item)
        await asyncio.sleep(0)
        seen.append(len(running))
        running.remove(item)

    work = Work(name="work", worker=lambda services: worker, settings=ExecutionSettings(num_thread=asked))
    Executor(Services(model)).map(work, range(40), lambda result: None)
    assert max(seen) == expected


def test_the_cache_caps_the_default_in_flight_for_each_replica(cluster):
    cluster(2)
    work = Work(name="work", worker=print, settings=ExecutionSettings(), model=local_model())
    assert RayExecutor()._actors(work, None)[0] == 128
    assert RayExecutor(Services(Small()))._actors(work, None)[0] == 6
    assert RayExecutor(Services(Small()))._actors(replace(work, settings=ExecutionSettings(num_thread=9)), None)[0] == 9


def test_a_replica_that_cannot_load_tells_why_and_then_fails_its_health_check(monkeypatch):
    for name in ("collect_seldom", "on_loopback", "thread_share"):
        monkeypatch.setattr(deployments, name, lambda *arguments: None)
    outside_serve = type("Replica", (deployments.ModelReplica,), {"__del__": lambda self: None})
    replica = outside_serve(replace(local_model(), factory=partial(int, "no weights")), 1)
    assert "no weights" in str(asyncio.run(replica.load_error()))
    asyncio.run(replica.check_health())
    monkeypatch.setattr(deployments, "_TELLING_SECONDS", 0)
    with pytest.raises(ToolgroveError, match="no weights"):
        asyncio.run(replica.check_health())


def test_a_narrowed_gate_runs_and_admits_fewer():
    async def narrowed():
        gate = Gate(4, 1)
        await gate.narrow(1)
        async with gate.passed():
            with gate.ticket() as turn:
                with pytest.raises(Refusal, match="queue is full"), gate.ticket():
                    pass
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(turn.__aenter__(), 0.01)

    asyncio.run(narrowed())
