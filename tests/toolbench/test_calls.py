"""Calls through the tool service and through `api.py` files, from query to observation."""

import json
import threading

import pytest

import engine
from engine.toolbench import service
from engine.toolbench.service import error_in, keep_known, observe, response_schema
from tests.support.scripted import Script, answer, call, reply
from tests.support.servers import in_turn

KEY = "toolbench-key-123"


def api(name, tool="OTT", *parameters):
    return {"category_name": "Media, TV", "tool_name": tool, "api_name": name, "optional_parameters": list(parameters)}


SEARCH = api("Search", "OTT", {"name": "q", "type": "STRING"}, {"name": "lat", "type": "NUMBER"})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Make these calls. Returns the query's record, and each call's (observation, code)."""
    monkeypatch.setattr("engine.core.concurrency.backoff", lambda *_: 0)
    monkeypatch.setattr(service, "RATE_LIMIT_PAUSE", 0)

    def go(calls=None, apis=(SEARCH,), **settings):
        calls = calls or [call("search_for_ott", q="x")]
        result = engine.infer(
            [{"query": "q", "api_list": list(apis)}],
            backbone_model=lambda: Script(reply(*calls), answer()),
            output_answer_file=tmp_path / "run",
            local=True,
            overwrite=True,
            forget_calls=True,
            single_chain_max_step=50,
            **settings,
        )
        chain = result.answer(0)["trys"][0]["chain"] if result.ok else []
        return result.records[0], [(n["observation"], n["observation_code"]) for n in chain[1:-2:2]]

    return go


def test_the_request_and_the_observation(run, serve, monkeypatch):
    server = serve(lambda body: {"error": "", "response": f"Tromsø {KEY}"})
    monkeypatch.setenv("SERVICE_URL", server.url + "/virtual")
    _, results = run(
        [call("search_for_ott", q='6" nail', lat=59.9)], toolbench_key=KEY, observ_compress_method="filter"
    )
    assert (server.paths, server.headers[0]["toolbench_key"]) == (["/virtual"], KEY)
    assert json.loads(server.bodies[0].pop("tool_input")) == {"q": '6" nail', "lat": 59.9}
    assert server.bodies[0] == {
        "category": "Media_TV",
        "tool_name": "ott",
        "api_name": "search",
        "strip": "filter",
        "toolbench_key": KEY,
    }
    assert results == [('{"error": "", "response": "Troms\\u00f8 [key]"}', 0)]


def test_each_name_reaches_its_own_api(run, serve):
    server = serve(lambda body: {"error": "", "response": ""})
    long = "x" * 64
    apis = [api("Advanced Search"), api("Search"), api("Old " + long), api("New " + long)]
    names = ["search_for_ott", "advanced_search_for_ott", ("new_" + long)[:64], (long + "_for_ott")[-64:]]
    run([call(name) for name in names], apis, service_url=server.url)
    assert [body["api_name"] for body in server.bodies] == ["search", "advanced_search", "new_" + long, "old_" + long]


def test_a_parameter_listed_twice_goes_out_under_its_known_name(run, serve):
    server = serve(lambda body: {})
    run([call("get_for_ott", is_id_2="b")], [api("Get", "OTT", {"name": "id"}, {"name": "ID"})], service_url=server.url)
    assert server.bodies[0]["tool_input"] == '{"is_id": "b"}'


@pytest.mark.parametrize(
    ("replies", "code", "requests"),
    [
        ([(500, {}, {})], 12, 1),
        ([(200, b"<html>", {})], 12, 1),
        ([(503, {}, {}), (429, {}, {}), {"error": ""}], 0, 3),
        ([{"error": "Rate limit per minute error..."}], 10, 4),
        ([{"error": "Unsubscribed error..."}], 8, 1),
    ],
)
def test_service_failures_have_codes(run, serve, replies, code, requests):
    server = serve(in_turn(*replies))
    assert run(apis=[SEARCH | {"method": "GET"}], service_url=server.url)[1][0][1] == code
    assert len(server.bodies) == requests


def test_a_reply_over_the_size_limit_is_a_bad_reply(run, serve):
    assert run(service_url=serve(lambda body: {"response": "x" * 200}).url, max_reply_bytes=100)[1][0][1] == 12


def test_a_timeout_is_an_observation(run, serve):
    release = threading.Event()
    server = serve(lambda body: release.wait(30))
    assert run(service_url=server.url, tool_timeout=0.2)[1][0][1] == 5
    release.set()


@pytest.mark.parametrize(("status", "cause"), [(503, "not available"), (403, "refused the key")])
def test_an_outage_is_not_a_wrong_answer(run, serve, status, cause):
    record, _ = run(service_url=serve(lambda body: (status, {}, {})).url)
    assert record.status == "failed" and cause in record.error


def test_failures_that_toolbench_calls_successes():
    reply = {"error": "Gateway error...", "response": ""}
    assert (observe(reply, compat=False).code, observe(reply, compat=True).code) == (6, 0)
    data = {"title": "Unauthorized copies", "margin_of_error": 3}
    assert (error_in(data, compat=False), error_in(data, compat=True)) == ("", "Unauthorized error...")
    assert error_in({"message": "You are not subscribed to this API."}, compat=False) == "Unsubscribed error..."


def test_api_files_are_called_directly_and_filtered(run, tmp_path):
    (tmp_path / "tools/Media_TV/ott").mkdir(parents=True)
    (tmp_path / "tools/Media_TV/ott/api.py").write_text(
        "def search(q, toolbench_rapidapi_key=''):\n"
        "    return {'hits': [{'q': q, 'ad': 1}], 'key': len(toolbench_rapidapi_key), 'noise': 0}\n"
    )
    (tmp_path / "schemas/Media_TV").mkdir(parents=True)
    schema = {"api_list": [{"name": "Search", "schema": {"hits": [{"q": "str"}], "key": "int"}}]}
    (tmp_path / "schemas/Media_TV/ott.json").write_text(json.dumps(schema))

    def response(**settings):
        return json.loads(run(tool_root_dir=tmp_path / "tools", **settings)[1][0][0])["response"]

    assert response(api_customization=True) == "{'hits': [{'q': 'x', 'ad': 1}], 'key': 0, 'noise': 0}"
    filtering = {"observ_compress_method": "filter", "response_schema_dir": tmp_path / "schemas"}
    assert response(use_rapidapi_key=True, rapidapi_key="12345", **filtering) == "{'hits': [{'q': 'x'}], 'key': 5}"
    with pytest.raises(engine.InputError, match=r"api\.py: there is no function other"):
        run(apis=[api("Other")], tool_root_dir=tmp_path / "tools", api_customization=True)


@pytest.mark.parametrize(
    ("url", "value", "built"),
    [
        ("https://ott.test/films/{q}/cast", 'a/6" nail..?#', 'https://ott.test/films/a/6" nail..%3F%23/cast'),
        ("https://ott.test/films/{q}", "../admin", None),
        ("{BASE}/films/{q}", "a/%2e%2E/%2e%2e", None),
        ("https://ott.test/films?q={q}", "../?", "https://ott.test/films?q=../?"),
        ("https://{q}.ott.test/", "en", "https://en.ott.test/"),
        ("https://{q}.ott.test/", "other.test/", None),
        ("https://ott.test{q}", "@other.test", None),
        ("https://ott.test{q}", "/films", "https://ott.test/films"),
        ("No film {q}", "..", "No film .."),
    ],
)
def test_an_argument_cannot_move_the_url_of_an_api_file(run, tmp_path, url, value, built):
    (tmp_path / "Media_TV/ott").mkdir(parents=True)
    (tmp_path / "Media_TV/ott/api.py").write_text(f"BASE = 'https://ott.test'\ndef search(q):\n    return f{url!r}\n")
    _, [(text, code)] = run([call("search_for_ott", q=value)], tool_root_dir=tmp_path, api_customization=True)
    assert (json.loads(text)["response"], code) == ((built, 0) if built else ("", 2))


def test_real_response_schemas(shared):
    root = str(shared / "data/toolbench/response_examples")
    schema = response_schema(root, ("Commerce", "aliexpress_true_api", "hot_products"))
    assert keep_known({"discount": "5%", "tracking": 1}, schema) == {"discount": "5%"}
    assert response_schema(root, ("Business", "acrosuite_oauther", "any")) is None


def test_a_python_function_can_serve_an_api(run):
    def search(q: str) -> str:
        return q * 2

    bare = {key: SEARCH[key] for key in ("category_name", "tool_name", "api_name")}
    for entry in (SEARCH, bare):
        assert run(apis=[entry], tools=[search])[1] == [('{"error": "", "response": "xx"}', 0)]
