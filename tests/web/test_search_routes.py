import asyncio
import json
from collections import Counter
from dataclasses import replace

import httpx
import pytest

from engine.core.errors import ContextOverflow
from engine.formats.pack import load_pack
from engine.models.loading import FittedModel
from engine.retrieval.settings import SMALL_MODEL
from engine.search.rules import Counts
from engine.web import metrics
from engine.web.options import AGENT_NAME
from engine.web.replies import Gate
from tests.support.processes import wait_until
from tests.support.scripted import Script, answer, call, reply
from tests.support.serving import KEY, assert_whole_and_unmixed, events, metric, said, service
from tests.support.talking import Basket, calls, says, spoken

STEP = ["on_chain_start", "on_llm_start", "on_llm_end", "on_agent_action", "on_tool_start", "on_tool_end"]
CLOSE = ["on_chain_end", "on_agent_end"]


@pytest.fixture(scope="module")
def client():
    with service() as client:
        yield client


def test_dfsdt_sends_toolbenchs_events_and_closes_a_step_after_its_subtree(client):
    text = client.post("/stream", json={"text": "detour Brest", "top_k": 5, "method": "DFS_woFilter_w2"}).text
    got = [json.loads(line) for line in text.split("\n")]
    opening = ["on_tool_retrieval_start", "on_tool_retrieval_end", "on_request_start"]
    assert [event["method_name"] for event in got] == [*opening, *(2 * STEP + 2 * CLOSE) * 2, "on_request_end"]
    assert [tool["name"] for tool in got[1]["recommendations"]] == ["echo", "tide", "Finish"]
    assert got[2] == {
        "method_name": "on_request_start",
        "block_id": "start",
        "user_input": "detour Brest",
        "method": "DFS_woFilter_w2",
    }
    assert got[5]["response"]["function_call"] == {"name": "tide", "arguments": '{"port": "Atlantis"}'}
    assert (got[7]["tool_name"], got[7]["tool_description"]) == ("tide", "The time of high tide at a port.")
    ends = [(e["block_id"], e["depth"], e["status"]) for e in got if e["method_name"] == "on_tool_end"]
    assert ends == [("tool-1", 0, 11), ("tool-2", 1, 4), ("tool-3", 0, 0), ("tool-4", 1, 3)]
    assert [event["block_id"] for event in got[15:19]] == ["llm-2", "tool-2", "llm-1", "tool-1"]
    assert json.loads(got[-1]["output"])["final_answer"] == "high at Brest"
    assert [message["role"] for message in got[-1]["chain"]] == ["system", "user", "assistant", "function", "assistant"]


@pytest.mark.parametrize("text", ["hello", "lost"])
def test_every_listed_method_sends_steps_and_an_end_answered_or_not(client, text):
    methods = client.get("/methods").json()["methods"]
    assert {"CoT@1", "DFS_woFilter_w2", "DFS_w2"} <= set(methods)
    for method in methods:
        got = events(client, text, method=method)
        counts = Counter(event["method_name"] for event in got)
        assert len({counts[name] for name in STEP + CLOSE}) == 1 and counts["on_llm_end"], method
        assert (got[-1]["method_name"], bool(got[-1]["output"])) == ("on_request_end", text == "hello")


def test_get_takes_the_same_body(client):
    assert (
        client.request("GET", "/stream", json={"text": "hi"}).text == client.post("/stream", json={"text": "hi"}).text
    )


def test_a_failure_ends_the_stream_with_an_error_that_holds_no_key(client):
    message = "the endpoint refused [key]"
    assert events(client, "outage")[-1] == {"method_name": "error", "error": message}
    assert events(client, "outage", "/search/stream")[-1] == {"error": message}
    whole = client.post("/search", json={"text": "outage"})
    assert (whole.status_code, whole.json(), KEY in whole.text) == (502, {"error": message}, False)


def test_the_tree_has_dead_ends_the_winning_path_and_each_steps_cost(client):
    tree = client.post("/search", json={"text": "detour Oban"}).json()
    shape = [(step["parent"], step["name"], step["code"], step["pruned"], step["chosen"]) for step in tree["steps"]]
    assert shape == [
        (None, "tide", 11, False, False),
        (0, "Finish", 4, True, False),
        (None, "tide", 0, False, True),
        (2, "Finish", 3, False, True),
    ]
    assert (tree["version"], tree["answer"], tree["stop"]) == (1, "high at Oban", "answer")
    step = tree["steps"][2]
    assert (step["thought"], step["prompt_tokens"], step["cached_tokens"]) == ("I look it up.", 10, 4)
    assert 0 < step["model_seconds"] + step["tool_seconds"] < tree["seconds"]


def test_the_tree_streams_step_by_step(client):
    first, *steps, last = events(client, "hello", "/search/stream")
    assert [tool["name"] for tool in first["tools"]] == ["echo", "tide"]
    states = [(line["step"]["id"], line["step"]["state"]) for line in steps]
    assert states == [(number, state) for number in (0, 1) for state in ("thinking", "calling", "done")]
    assert last["tree"]["answer"] == "hello"


def test_parallel_calls_thoughts_overflows_and_a_spent_budget_all_show():
    both = reply(call("echo", text="a"), call("tide", port="Oban"), thought="Both.")
    replies = [both, ContextOverflow("too long"), reply(thought="Hm."), reply(call("echo", text="b"))]
    with service(Script(*replies, *replies), max_query_count=3) as client:
        tree = client.post("/search", json={"text": "q"}).json()
        got = events(client, "q")
    shape = [(step["parent"], step["thought"], step["name"], step["code"]) for step in tree["steps"]]
    assert shape[:3] == [(None, "Both.", "echo", 0), (0, None, "tide", 0), (1, "", None, -1)]
    assert shape[3:] == [(1, "Hm.", None, None), (3, None, "echo", 0)]
    assert (tree["stop"], tree["answer"], got[-1]["stop"]) == ("model_calls", None, "model_calls")
    counts = Counter(event["method_name"] for event in got)
    assert (counts["on_tool_end"], counts["on_chain_start"]) == (3, counts["on_chain_end"])


def test_a_request_can_lower_the_depth(client):
    tree = client.post("/search", json={"text": "hello", "max_depth": 2, "method": "CoT@1"}).json()
    assert [(step["name"], step["pruned"]) for step in tree["steps"]] == [("echo", True)]


def test_earlier_turns_and_instructions_reach_the_model():
    model = Script(answer())
    with service(model) as client:
        history = [{"text": "At Brest?", "answer": "Noon."}]
        events(client, "And at Oban?", history=history, instructions="Costs are in ${euros}.")
    system, asked, answered, query = model.requests[0].turns()
    assert system.content.endswith("Costs are in ${euros}.")
    assert (asked.content, query.content) == ("At Brest?", "And at Oban?")
    assert answered.calls[0].values()["final_answer"] == "Noon."


def test_a_suites_environment_can_be_served():
    with service(tools=[], task="flaky") as client:
        [question] = client.get("/info").json()["examples"]
        tools = events(client, question, "/search/stream")[0]["tools"]
    assert {tool["name"] for tool in tools} == {"get_part", "order"}


def test_a_follow_up_retrieves_for_the_conversation_and_can_look_for_more(tmp_path):
    model = Script(reply(call("find_tools", need="repeat a text")), reply(call("echo", text="a")), answer())
    with service(model, retrieve=True, tool_lookups=1, index_dir=tmp_path, encoder=SMALL_MODEL) as client:
        history = [{"text": "When is high tide at Brest?", "answer": "Noon."}]
        tree = client.post("/search", json={"text": "And then?", "history": history, "top_k": 1}).json()
        hits = client.post("/retrieve", json={"query": "high tide", "excluded_tools": ["tide"]}).json()["hits"]
        assert client.post("/retrieve", json={"query": "high tide", "excluded_tools": ["x"]}).status_code == 400
    assert [(tool["name"], tool["score"] > 0) for tool in tree["tools"]] == [("tide", True)]
    assert [(step["name"], step["code"]) for step in tree["steps"]] == [("find_tools", 0), ("echo", 0), ("Finish", 3)]
    assert [hit["api_name"] for hit in hits] == ["echo"]


def test_200_clients_each_get_a_whole_stream_of_their_own(client):
    assert_whole_and_unmixed(client.base_url, 200)


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place():
    with service(num_thread=1, max_queue=1) as client:
        with (
            client.stream("POST", "/stream", json={"text": "hang"}),
            client.stream("POST", "/search/stream", json={"text": "hang"}),
        ):
            wait_until(lambda: metric(client, "completion_tokens_total") == 2, 30)
            assert (metric(client, "queue_running"), metric(client, "queue_waiting")) == (1, 1)
            chat = {"model": "model", "messages": [{"role": "user", "content": "hi"}]}
            for route, body in [
                ("/stream", {"text": "hi"}),
                ("/search", {"text": "hi"}),
                ("/v1/chat/completions", chat),
            ]:
                refusal = client.post(route, json=body)
                assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
            assert client.post("/stream", json={"text": "hi"}).json()["method_name"] == "error"
        wait_until(lambda: metric(client, "queue_running") + metric(client, "queue_waiting") == 0, 30)
        assert metric(client, 'searches_total{stop="cancelled"}') >= 1
        assert metric(client, 'errors_total{status="429"}') == 4
        assert events(client, "hi")[-1]["stop"] == "answer"


def test_leaving_cancels_a_search_that_does_not_stream():
    with service() as client:
        with pytest.raises(httpx.ReadTimeout):
            client.post("/search", json={"text": "hang"}, timeout=httpx.Timeout(30, read=1))
        wait_until(lambda: metric(client, 'searches_total{stop="cancelled"}') == 1, 30)


def test_a_search_that_runs_out_of_time_still_ends():
    with service(max_seconds=0.3) as client:
        assert events(client, "hang")[-1]["stop"] == "seconds"


def test_metrics_count_tokens_cache_hits_and_tool_errors():
    with service() as client:
        events(client, "detour Brest")
        names = ["prompt_tokens", "cache_hit_tokens", "completion_tokens", "tool_calls", "tool_errors"]
        assert [metric(client, f"{name}_total") for name in names] == [40, 16, 8, 2, 1]
        assert (client.get("/healthz").json(), client.get("/readyz").json()["ready"]) == ({"alive": True}, True)


def test_metrics_are_summed_over_replicas_and_an_ended_one_keeps_only_its_counters(monkeypatch):

    totals, replica = metrics.Totals(), metrics.Metrics(Gate(2, 3))
    replica.searched("answer", Counts(tool_errors=2), 1.0)
    for name in ("a", "b", "a"):
        text = asyncio.run(totals.report(name, replica.snapshot())).decode()
    assert "tool_errors_total 4.0" in text and "queue_capacity 10.0" in text
    monkeypatch.setattr(metrics, "SILENCE_SECONDS", -1)
    text = asyncio.run(totals.report("a", replica.snapshot())).decode()
    assert "tool_errors_total 4.0" in text and "\ntoolgrove_queue_capacity " not in text


def test_metrics_name_a_runner_that_has_become_slower():
    replica = metrics.Metrics(Gate(2, 3))
    for runner in ("packed", "packed (memory ran out)", None):
        replica.completed(replace(said("echo"), runner=runner), 1.0)
    text = asyncio.run(metrics.Totals().report("a", replica.snapshot())).decode()
    assert 'runner_calls_total{runner="packed (memory ran out)"} 1.0' in text and text.count("{runner=") == 2


def test_earlier_calls_are_shown_and_redone_and_the_client_hears_of_dropped_turns():
    class Narrow(Script):
        async def complete(self, request):
            if len(request.messages) > 8:
                raise ContextOverflow("too long")
            return await super().complete(request)

    def turn(item):
        step = {
            "name": "add",
            "arguments": json.dumps({"item": item}),
            "observation": '{"error": "", "response": "ok"}',
        }
        return {"text": f"Add {item}.", "steps": [step], "answer": "Added."}

    model = Narrow(calls("look"), says("Both."), says("Yes."))
    with service(FittedModel(model, load_pack()), tools=[Basket], protocol="own") as client:
        tree = client.post("/search", json={"text": "What now?", "history": [turn("a"), turn("b")]}).json()
        messages = [{"role": role, "content": "Hello."} for role in ["user", "assistant"] * 4 + ["user"]]
        chat = client.post("/v1/chat/completions", json={"model": AGENT_NAME, "messages": messages}).json()
    assert [text for _, text in spoken(model.requests[1])] == [
        "Add b.",
        "add",
        "ok",
        "Added.",
        "What now?",
        "look",
        '["a", "b"]',
    ]
    assert (tree["dropped_turns"], chat["dropped_turns"], model.requests[0].examples) == (1, 1, ())
