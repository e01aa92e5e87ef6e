"""Examine every node of a cluster."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.core.folder import Folder
from engine.distributed.cluster import ray_session
from engine.distributed.resources import last_line
from engine.runs.machine import Finding, examine, examine_storage

NODE_SECONDS = 180


def survey(address: str, storage: str | None) -> dict[str, list[Finding]]:
    """The findings of each node, under its address and the start of its id."""
    with ray_session(address), _marked(storage) as marks:
        # Otherwise Ray hides the GPUs from a task that reserves none.
        environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        task = ray.remote(num_cpus=0, max_retries=0, runtime_env=environment)(_examine_node)
        pending = {
            f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})": task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(storage, marks)
            for node in ray.nodes()
            if node["Alive"]
        }
        ray.wait(list(pending.values()), num_returns=len(pending), timeout=NODE_SECONDS)
        return {name: _collect(result) for name, result in pending.items()}


def _examine_node(storage: str | None, marks: list[str]) -> list[Finding]:
    return examine() + ([examine_storage(storage, marks)] if storage else [])


def _collect(result: "ray.ObjectRef") -> list[Finding]:
    try:
        return ray.get(result, timeout=1)
    except ray.exceptions.RayError as error:
        return [Finding("software", "fault", f"the node cannot run Toolgrove: {last_line(error)}")]


@contextmanager
def _marked(storage: str | None) -> Iterator[list[str]]:
    """A path can be writable on every node and still be a different folder on each, so they look for a mark."""
    if not storage:
        yield []
        return
    folder, name = Folder(storage), f".doctor-{uuid.uuid4().hex}"
    folder.make()
    folder.write(name, b"mark")
    try:
        yield [name]
    finally:
        folder.delete(name)
