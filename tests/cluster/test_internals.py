import re

import pytest

import engine
from engine.cluster import ray_internals
from tests.support.processes import ROOT


def test_a_private_name_that_ray_has_dropped_stops_the_replica(monkeypatch):
    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(engine.ToolgroveError, match="has no add_port_to_grpc_server"):
        ray_internals.bind_replica_to_loopback()


def test_private_names_of_libraries_are_used_in_their_own_modules_alone():
    private = re.compile(
        r"unittest|\b(ray|deepspeed|torch|transformers|config)(\.\w+)*\._(?!variables|_version__)\w|\.experimental\."
    )
    files = {path.name for path in (ROOT / "engine").rglob("*.py") if private.search(path.read_text())}
    assert files == {"ray_internals.py"}
