"""A query that is run again does not repeat its irreversible calls."""

import pytest

import engine
from engine.core.errors import ContextOverflow, Outage
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.servers import in_turn

SEND = reply(call("send", to="Ada"))


class Paper(engine.Tool):
    text = ""

    @engine.action(irreversible=False)
    def add(self, letter: str):
        self.text += letter
        return self.text


@pytest.fixture
def sent():
    return []


@pytest.fixture
def infer(tmp_path, sent):
    def send(to: str):
        sent.append(to)
        return "sent"

    def run(*replies, folder="run", query="q", **settings):
        model = Script(*replies)
        defaults = {"tools": [send, Paper], "method": "DFS_woFilter_w3", "single_chain_max_step": 30, "local": True}
        result = engine.infer(
            query, backbone_model=lambda: model, output_answer_file=tmp_path / folder, **defaults | settings
        )
        assert not model.replies
        return result

    return run


def add(letter):
    return reply(call("add", letter=letter))


def test_a_rerun_goes_on_from_the_last_irreversible_call_and_gives_the_undisturbed_tree(infer, sent):
    before = add("x"), give_up(), add("a"), ContextOverflow("long"), SEND
    after = add("y"), give_up(), add("b"), answer()
    assert not infer(*before, add("z"), Outage("down")).ok
    resumed = infer(*after)
    assert sent == ["Ada"] and resumed.summary["irreversible_calls"] == 1
    assert '"ab"' in resumed.answer(0)["compare_candidates"][0][-3]["observation"]
    assert resumed.answer(0) == infer(*before, *after, folder="undisturbed").answer(0)


def test_a_journal_is_kept_from_other_settings_and_cleared_only_by_its_own_flag(infer, sent):
    infer(SEND, Outage("down"))
    with pytest.raises(engine.InputError, match="seed was 0"):
        infer(seed=1)
    with pytest.raises(engine.InputError, match="cannot be overwritten"):
        infer(overwrite=True)
    assert infer(SEND, answer(), overwrite=True, forget_calls=True).ok and sent == ["Ada", "Ada"]


def test_a_damaged_journal_fails_its_query_and_repeats_nothing(infer, sent, tmp_path):
    infer(SEND, Outage("down"))
    (tmp_path / "run/journal/0.0.json").write_text('{"toolgrove_journal": 1, "repl')
    assert "journal/0.0.json cannot be read" in infer().records[0].error and sent == ["Ada"]


@pytest.mark.parametrize(
    ("failure", "requests", "seen"),
    [((403, {}, {}), 2, "booked"), ((200, b"{", {"Content-Length": 99}), 1, "may have taken effect")],
)
def test_a_post_is_sent_again_only_if_it_surely_did_not_arrive(infer, serve, monkeypatch, failure, requests, seen):
    monkeypatch.setattr("engine.core.concurrency.backoff", lambda *_: 0)
    server = serve(in_turn(failure, {"error": "", "response": "booked"}))
    api = {
        "category_name": "Sea",
        "tool_name": "Ferry",
        "api_name": "Book",
        "method": "POST",
        "required_parameters": [],
    }
    settings = {"query": {"query": "q", "api_list": [api]}, "service_url": server.url}
    assert not infer(reply(call("book_for_ferry")), **settings).ok
    path = infer(answer(), **settings).answer(0)["compare_candidates"][0]
    assert len(server.bodies) == requests and seen in path[1]["observation"]


@pytest.mark.parametrize(
    ("method", "settings", "backs_up"),
    [
        ("GET", {}, True),
        ("POST", {}, False),
        (None, {}, False),
        ("POST", {"compat": "toolbench"}, True),
        ("POST", {"effects": "book_*=read"}, True),
    ],
)
def test_a_toolbench_api_goes_by_its_http_method(infer, serve, method, settings, backs_up):
    api = {
        "category_name": "Sea",
        "tool_name": "Ferry",
        "api_name": "Book",
        "method": method,
        "required_parameters": [],
    }
    query, url = {"query": "q", "api_list": [api]}, serve(lambda body: {"error": ""}).url
    run = infer(reply(call("book_for_ferry")), give_up(), answer(), query=query, service_url=url, **settings)
    assert run.answer(0)["tree"]["tree"]["child_count"] == 1 + backs_up
