import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.servers import Server
from tests.support.store import Store

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder with `data` (ToolBench and StableToolBench samples) and `cases`."""
    if not os.environ.get("TOOLGROVE_TEST_DATA"):
        pytest.skip("TOOLGROVE_TEST_DATA is not set")
    return Path(os.environ["TOOLGROVE_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [
        "SERVICE_URL",
        "TOOLBENCH_KEY",
        "RAPIDAPI_KEY",
        "OPENAI_KEY",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        "API_POOL_FILE",
        "RAY_ADDRESS",
        "TOOLGROVE_TOKEN",
    ]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def serve():
    """`serve(handler)` starts a loopback server. `handler(body)` gives a reply or (status, reply, headers)."""
    servers = []

    def start(handler):
        servers.append(Server(handler))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process. Returns (exit code, stdout, stderr), with no lines that go by the clock."""
    from engine.cli.main import main

    monkeypatch.setattr("engine.core.terminal._SECONDS_BETWEEN_LINES", 24 * 3600)

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """An object store on loopback, which `s3://bucket/…` leads to."""
    store = Store()
    for name, value in {"ENDPOINT_URL": store.url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "store-secret"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("engine.models.checkpoint.cache_folder", lambda name: tmp_path / "cache" / name)
    yield store
    store.close()
