import json

import pytest

from engine import InputError, infer
from tests.support.apis import APIS, write_json
from tests.support.scripted import Script, answer
from tests.support.servers import chat_reply

RIDDLE = "Is the causeway walkable at noon?"
KEY = "a-key-of-some-length"


def written(body):
    if "high and low tide" in body["messages"][-1]["content"]:
        return chat_reply(
            content='Here you are:\n\n1. "Can I cross the causeway?"\n2) When is it walkable?\n- Mud?\n4. Zebra'
        )
    return chat_reply(content="1. Help me.")


@pytest.fixture
def writer(serve, tmp_path):
    """A server that replies in this way, and the file of its settings."""

    def start(reply=written):
        server = serve(reply)
        settings = {"remote_model": "writer", "base_url": server.url, "api_key": KEY, "max_retries": 0}
        return server, write_json(tmp_path / "writer.yaml", settings)

    return start


@pytest.mark.parametrize("ranking", ["hybrid", "dense"])
def test_an_api_is_found_by_a_query_that_was_written_for_it(search, corpus, writer, ranking):
    flags = RIDDLE, "--corpus", corpus, "--ranking", ranking, "--top_k", 9
    before, after = (search(*flags, *more)[0] for more in ((), ("--query_writer", writer()[1])))
    assert after[0]["api_name"] == "Tide times"
    assert after[0]["score"] > 0.1 + next(hit["score"] for hit in before if hit["api_name"] == "Tide times")


def test_queries_are_written_once_for_any_corpus_and_encoder(cli, corpus, writer, tmp_path, tiny):
    server, file = writer()

    def asked(source, *flags):
        server.bodies.clear()
        code, _, err = cli("retriever", "index", "--local", "--corpus", source, "--query_writer", file, *flags)
        assert code == 0, err
        return len(server.bodies)

    assert asked(write_json(tmp_path / "few.json", APIS[:4])) == 4
    (saved,) = tmp_path.glob("indexes/queries/*/*.json")
    stored = json.loads(saved.read_text())
    assert stored["toolgrove_likely_queries"] == 1
    assert ["Can I cross the causeway?", "When is it walkable?", "Mud?"] in stored["queries"].values()
    assert [asked(corpus), asked(corpus, "--encoder", tiny)] == [5, 0]
    saved.write_text("{")
    assert [asked(corpus), asked(corpus)] == [4, 0]


def test_a_writer_adds_its_queries_to_the_saved_vectors_of_the_docs(cli, corpus, writer, tiny):
    command = "retriever", "index", "--local", "--corpus", corpus, "--encoder", tiny
    flags = (), ("--query_writer", writer()[1]), ()
    assert [json.loads(cli(*command, *more)[1])["embedded"] for more in flags] == [len(APIS), 4, 0]


def test_a_writer_that_fails_keeps_what_it_wrote_and_shows_no_key(cli, corpus, writer, monkeypatch):
    monkeypatch.setattr("engine.retrieval.likely_queries._IN_FLIGHT", 1)
    server, file = writer(lambda body: (400, {}, {"error": KEY}) if len(server.bodies) == 4 else written(body))
    command = "retriever", "index", "--local", "--corpus", corpus, "--query_writer", file
    code, _, err = cli(*command)
    assert code and "--query_writer: " in err and KEY not in err
    assert (cli(*command)[0], len(server.bodies)) == (0, len(APIS) + 1)


def test_a_run_resumes_only_with_the_same_writer(corpus, writer, serve, tmp_path):
    script, service = Script(answer()), serve(lambda body: {})
    settings = {"corpus": corpus, "top_k": 1, "service_url": service.url, "output": tmp_path / "run", "local": True}
    infer([RIDDLE], backbone_model=lambda: script, query_writer=writer()[1], **settings)
    assert script.requests[0].tools[0].name == "tide_times_for_harbour"
    with pytest.raises(InputError, match="retriever"):
        infer([RIDDLE], backbone_model=lambda: script, **settings)


def test_a_writer_that_does_not_exist_is_refused(refused, corpus):
    error = refused("retriever", "index", "--corpus", corpus, "--query_writer", "./absent")
    assert "--query_writer: ./absent: no such model folder" in error
