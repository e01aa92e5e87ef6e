import pytest

import engine
from engine.models.remote import endpoint
from tests.support import scripted
from tests.support.servers import KEY, in_turn


@pytest.fixture
def ask(serve, tmp_path):
    """Run one query against a server that gives these replies. Returns its record, its answer and the server."""

    def run(*replies, query="When?", **settings):
        server = serve(replies[0] if callable(replies[0]) else in_turn(*replies))
        defaults = {"backbone_model": "chatgpt_function", "tools": [scripted.tide, scripted.depth], "openai_key": KEY}
        result = engine.infer(
            [query], output_answer_file=tmp_path / "run", local=True, base_url=server.url + "/v1", **defaults | settings
        )
        return result.records[0], result.ok and result.answer(0), server

    return run


@pytest.fixture
def pauses(monkeypatch):
    """What the client would have waited."""
    seen, real = [], endpoint.backoff
    monkeypatch.setattr(endpoint, "backoff", lambda *arguments: seen.append(real(*arguments)) or 0)
    return seen
