import json

import pytest

from engine.retrieval.settings import SMALL_MODEL
from tests.support.apis import APIS, queries, save_tiny_encoder, write_json


@pytest.fixture(autouse=True)
def own_index_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.retrieval.index.cache_folder", lambda name: tmp_path / name)


@pytest.fixture(autouse=True)
def small_encoder(monkeypatch):
    monkeypatch.setattr("engine.retrieval.settings.DEFAULT_MODEL", SMALL_MODEL)


@pytest.fixture
def corpus(tmp_path):
    return write_json(tmp_path / "apis.json", APIS)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def folder(cli, tmp_path):
    """A training folder, whose test queries are the last two."""
    files = write_json(tmp_path / "all.json", queries()), write_json(tmp_path / "ids.json", {"5": 0, "6": 0})
    code, _, err = cli(
        *("retriever", "prepare", "--query_file", files[0], "--index_file", files[1]),
        *("--output_dir", tmp_path / "data", "--dataset_name", "G1"),
    )
    assert code == 0, err
    return tmp_path / "data"


@pytest.fixture
def search(cli):
    """The hits of each line that `retriever search` prints."""

    def run(*flags):
        code, out, err = cli("retriever", "search", *flags)
        assert code == 0, err
        return [json.loads(line)["hits"] for line in out.splitlines()]

    return run


@pytest.fixture
def refused(cli):
    """The one line with which a command is refused."""

    def run(*words):
        code, out, err = cli(*words)
        assert (code, out, err.count("\n")) == (2, "", 1), err
        return err

    return run
