"""A real FastAPI service, called through its own spec."""

import logging

import pytest

from engine.core.calls import check_arguments
from engine.core.errors import InputError
from engine.core.tools import Code, Effect, Unsent
from engine.tools.openapi.listing import list_openapi
from tests.support.harbour import KEY, serving, web_service
from tests.support.listed import call_once, specs, using, write_json


@pytest.fixture(scope="module")
def running():
    app = web_service()
    with serving(app) as url:
        yield app, url, list_openapi([f"{url}/openapi.json"])


@pytest.fixture
def url(running):
    return running[1]


@pytest.fixture
def listing(running):
    return running[2]


@pytest.fixture
def requests(running):
    running[0].state.requests.clear()
    return running[0].state.requests


def configured(folder, **service):
    return list_openapi([write_json(folder / "services.json", {"openapiServers": {"harbour": service}})])


def test_get_is_a_read_and_the_rest_irreversible(listing):
    tools = specs(listing)
    assert (tools["tide"].effect, tools["dock"].effect) == (Effect.READ, Effect.IRREVERSIBLE)
    assert "The time of high tide." in tools["tide"].description


def test_path_and_query_values_arrive_unchanged(listing):
    port = 'Tromsø 6" ?#&=%@:;'
    assert call_once(listing, "tide", port=port, days=[1, 2]) == (0, {"port": port, "days": [1, 2], "high": "06:10"})


def test_a_recursive_body_is_checked_and_sent(listing):
    arguments = {"name": "Oban", "body_name": "Ada", "tenders": [{"name": "Bo", "tonnes": 2.5, "tenders": []}]}
    dock = specs(listing)["dock"]
    assert check_arguments(dock, arguments)[1] == ""
    assert "tenders.0.tenders.0" in check_arguments(dock, arguments | {"tenders": [{"name": "B", "tenders": [{}]}]})[1]
    ship = {"name": "Ada", "tonnes": None, "tenders": arguments["tenders"]}
    assert call_once(listing, "dock", **arguments) == (0, {"port": "Oban", "ship": ship})


def test_forms_and_uploads(listing):
    assert call_once(listing, "sign", name="a&b=c", crew=["x y", "z"])[1] == {"name": "a&b=c", "crew": ["x y", "z"]}
    assert call_once(listing, "papers", title="T", scan=__file__)[1] == {"title": "T", "scan": __file__}


def test_statuses_become_codes(listing):
    assert call_once(listing, "tide", port="Atlantis") == (Code.TOOL_ERROR, "HTTP 404 Not Found")
    assert call_once(listing, "tide", port="Oban", days=["x"])[0] == Code.BAD_INPUT
    assert call_once(listing, "whoami")[0] == Code.UNAUTHORIZED


@pytest.mark.parametrize("port", ["..", ".", "", None, "../../whoami", "a/b", "a\\b", "%2e%2e", "..;x", "a%2Fb"])
def test_a_value_cannot_leave_its_segment(listing, requests, port):
    assert call_once(listing, "tide", port=port)[0] == Code.BAD_INPUT
    assert requests == []


def test_slashes_can_be_allowed_but_climbing_cannot(tmp_path, url, requests):
    listing = configured(tmp_path, spec=f"{url}/openapi.json", path_slashes=True)
    call_once(listing, "tide", port="a/b")
    assert call_once(listing, "tide", port="a/../..")[0] == Code.BAD_INPUT
    assert requests == ["GET /openapi.json", "GET /ports/a%2Fb/tide"]


def test_keys_reach_the_service_and_neither_results_nor_logs(tmp_path, url, monkeypatch, caplog):
    monkeypatch.setenv("HARBOUR", KEY)
    caplog.set_level(logging.INFO, "httpx")
    settings = {"headers": {"X-Key": "${HARBOUR}"}, "query": {"token": "query/key+0123"}}
    listing = configured(tmp_path, spec=f"{url}/openapi.json", **settings)
    assert list(specs(listing)["whoami"].parameters["properties"]) == ["x-pilot", "visit"]

    async def work(call):
        return await call("whoami", **{"x-pilot": "Jo", "visit": "1"}), await call("detour", to="/whoami")

    first, second = using(listing, work)
    assert first == (0, {"key": "[key]", "pilot": "Jo", "visit": "1", "token": "[key]"})
    assert second == (0, {"key": "[key]", "pilot": "", "visit": "", "token": "[key]"})
    assert "token=[key]" in caplog.text
    assert "0123" not in caplog.text + repr(listing)
    assert call_once(listing, "whoami", **{"x-pilot": "Jo\r\nX-Key: other"})[0] == Code.BAD_INPUT


def test_redirects_stay_on_the_server(listing, requests):
    other = web_service()
    with serving(other) as elsewhere:
        assert call_once(listing, "detour", to=f"{elsewhere}/ports/Oban/tide")[0] == Code.BAD_REPLY
    assert other.state.requests == []
    assert call_once(listing, "detour", to="/ports/Oban/tide")[1]["port"] == "Oban"


def test_redirects_stay_under_the_servers_path():
    outer, inner = web_service(), web_service()
    outer.mount("/v1", inner)
    with serving(outer) as url:
        listing = list_openapi([f"{url}/v1/openapi.json"])
        assert call_once(listing, "detour", to="/v1/ports/Oban/tide")[0] == Code.OK
        for target in ("/whoami", "/v1/../whoami", "/v1/%2e%2e/whoami", "/v10"):
            assert call_once(listing, "detour", to=target)[0] == Code.BAD_REPLY
    assert set(outer.state.requests) == {"GET /v1/openapi.json", "GET /v1/detour", "GET /v1/ports/Oban/tide"}


def test_a_read_is_sent_again_and_a_write_never(listing, requests):
    assert call_once(listing, "busy")[0] == call_once(listing, "post_busy")[0] == Code.NOT_WORKING
    assert call_once(listing, "post_detour", to="/busy", status=307)[0] == Code.BAD_REPLY
    assert requests == ["GET /busy"] * 4 + ["POST /busy", "POST /detour"]
    assert call_once(listing, "post_detour", to="/ports/Oban/tide", status=303)[0] == Code.OK


def test_limits_of_size_and_time(listing):
    code, error = using(listing, lambda call: call("endless"), max_bytes=10_000)
    assert (code, error) == (Code.BAD_REPLY, "HTTP 200: the reply is over the limit of 10000 bytes")
    with pytest.raises(TimeoutError):
        call_once(listing, "slow", timeout=0.05)


def test_a_stopped_service_is_an_outage(monkeypatch):
    monkeypatch.setattr("engine.core.concurrency.backoff", lambda *_: 0)
    with serving(web_service()) as url:
        listing = list_openapi([f"{url}/openapi.json"])
    with pytest.raises(Unsent, match=f"the service at {url} did not answer"):
        call_once(listing, "post_busy")
    with pytest.raises(InputError, match="ConnectError") as refusal:
        list_openapi([f"{url}/openapi.json?key={KEY}"])
    assert KEY not in str(refusal.value)


def test_a_fetched_spec_cannot_send_keys_elsewhere(tmp_path, url):
    app = web_service()
    app.servers.append({"url": url})
    with serving(app) as mirror:
        with pytest.raises(InputError, match=f"would send your keys to {url}"):
            configured(tmp_path, spec=f"{mirror}/openapi.json", headers={"X-Key": KEY})
        listing = configured(tmp_path, spec=f"{mirror}/openapi.json", headers={"X-Key": KEY}, server=url)
    assert call_once(listing, "whoami")[0] == Code.OK


def test_a_config_chooses_tools_and_declares_reads(tmp_path, url):
    listing = configured(tmp_path, spec=f"{url}/openapi.json", tools=["tide", "POST /s*"], read_only=["sign"])
    assert {name: spec.effect for name, spec in specs(listing).items()} == {"tide": "read", "sign": "read"}
    with pytest.raises(InputError, match="no tool is named tides"):
        configured(tmp_path, spec=f"{url}/openapi.json", tools=["tides"])


def test_names_stay_unique(url):
    names = list(specs(list_openapi([f"{url}/openapi.json"] * 2, taken=["dock"])))
    assert {"tide", "Harbour_2_tide", "Harbour_dock", "Harbour_2_dock"} < set(names)
    assert "dock" not in names
