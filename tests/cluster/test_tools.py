"""Tools of every source under real search actors, on an embedded Ray."""

import json
import shlex
import sys

from tests.support import harbour, scenes
from tests.support.harbour import mcp_server, serving, web_service
from tests.support.processes import answers, run_infer
from tests.support.scenes import scene
from tests.support.toolfuse_package import PAPER, install_toolfuse

FLAGS = "--backbone_model", f"{scenes.__file__}:Actor", "--method", "DFS_woFilter_w2", "--single_chain_max_step", 40
NOTES = """
import os, signal, time
from pathlib import Path
from engine import action, observation

def _note(name, line):
    with Path(__file__).with_name(name).open("a") as file:
        print(line, file=file)
"""
PINGS = (
    NOTES
    + """
@observation
def meet():
    _note("actors", os.getpid())
    while len(set(Path(__file__).with_name("actors").read_text().split())) < 2:
        time.sleep(0.02)

@observation
def ping(number: int):
    _note("pings", f"{time.monotonic()} {os.getpid()}")
"""
)
OFFICE = (
    NOTES
    + """
def _die_once(name):
    if not (marker := Path(__file__).with_name(name)).exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)

def _typewriter():
    paper = ""
    @action(irreversible=False)
    def type_letter(letter: str):
        nonlocal paper
        paper += letter
        return paper
    return type_letter

type_letter = _typewriter()

@action(irreversible=True)
def pay(who: str, die: bool = False):
    _note("paid", who)
    if die:
        _die_once("died during")

@observation
def trip():
    _die_once("died after")
"""
)


def final_answers(folder):
    return [json.loads(path.read_text())["final_answer"] for path in sorted(folder.glob("records/*.json"))]


def write_queries(path, *queries):
    path.write_text(json.dumps([query if isinstance(query, dict) else {"query": query} for query in queries]))
    return path


def typed(letter):
    return [("type_letter", {"letter": letter})]


def test_a_payment_is_made_once_though_its_actor_is_killed(tmp_path):
    (tmp_path / "office.py").write_text(OFFICE)
    wrong = typed("x"), "give up"
    queries = write_queries(
        tmp_path / "q.json",
        scene(*wrong, typed("c"), [("pay", {"who": "Ada"})], [("trip", {})], "give up", typed("a"), *wrong, typed("t")),
        scene([("pay", {"who": "Bo", "die": True})], "give up"),
    )
    result = run_infer(
        *(*FLAGS, "--tools", tmp_path / "office.py", "--num_thread", 1),
        *("--input_query_file", queries, "--output_answer_file", tmp_path / "run"),
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "died during").exists() and (tmp_path / "died after").exists()
    assert sorted((tmp_path / "paid").read_text().split()) == ["Ada", "Bo"]
    assert json.loads(final_answers(tmp_path / "run")[0])["response"] == "cat"
    assert b"may have taken effect" in answers(tmp_path / "run")["1_DFS_woFilter_w2.json"]


def test_a_run_over_every_source_keeps_its_rate_and_replays_with_its_servers_stopped(tmp_path):
    (tmp_path / "pings.py").write_text(PINGS)
    install_toolfuse(tmp_path / "fused")
    (tmp_path / "fused/paper.py").write_text(PAPER)
    (tmp_path / "apis/Sea/charts").mkdir(parents=True)
    docs = {"name": "Sounding", "method": "GET", "required_parameters": [{"name": "port", "type": "STRING"}]}
    (tmp_path / "apis/Sea/charts.json").write_text(json.dumps({"api_list": [docs]}))
    api = {"category_name": "Sea", "tool_name": "Charts", "api_name": "Sounding"}
    brest, ship = {"port": "Brest"}, {"name": "Ada"}
    queries = write_queries(
        tmp_path / "q.json",
        scene([("tide", {"port": "Atlantis"})], "give up", [("tide", brest)]),
        scene([("dock", {"name": "Oban", "body_name": "Ada"})]),
        scene([("harbour_tide", brest), ("about", {})], "give up", [("harbour_2_tide", brest)]),
        scene([("harbour_dock", {"ship": ship})], [("harbour_tide", {"port": "Oban"})]),
        scene(typed("h"), typed("i"), [("read", {})]),
        {"query": scene([("sounding_for_charts", brest)]), "api_list": [api]},
        # An actor holds nine queries at most, so both get some of these.
        *(
            {"query": scene([("meet", {})], [("ping", {"number": n}), ("ping", {"number": -n})]), "query_id": f"p{n}"}
            for n in range(1, 11)
        ),
    )
    service = web_service()
    with serving(service) as web, serving(mcp_server().streamable_http_app()) as mcp:
        (tmp_path / "apis/Sea/charts/api.py").write_text(
            f"import httpx\ndef sounding(port):\n    return httpx.get(f'{web}/ports/{{port}}/tide').json()['high']\n"
        )
        flags = (
            *(*FLAGS, "--input_query_file", queries, "--tools", tmp_path / "fused/paper.py", "--json"),
            *("--openapi", f"{web}/openapi.json", "--tool_root_dir", tmp_path / "apis", "--api_customization"),
            *("--tools", tmp_path / "pings.py", "--rate_limit", "ping=4/s", "--num_actors", 2),
            *("--mcp", shlex.join([sys.executable, harbour.__file__]), f"{mcp}/mcp"),
        )
        live = run_infer(*flags, "--record", tmp_path / "tape", "--output_answer_file", tmp_path / "live")
    assert live.returncode == 0, live.stderr
    assert [json.loads(text)["response"] for text in final_answers(tmp_path / "live")[:6]] == [
        {"port": "Brest", "days": None, "high": "06:10"},
        {"port": "Oban", "ship": {"name": "Ada", "tonnes": None, "tenders": []}},
        "high at Brest",
        "high at Oban",
        "hi",
        "06:10",
    ]
    assert service.state.requests.count("POST /ports/Oban/ships") == 1
    pings = sorted((float(at), pid) for at, pid in map(str.split, (tmp_path / "pings").read_text().splitlines()))
    assert len(pings) == 20 and len({pid for _, pid in pings}) == 2
    # A busy machine can delay one call towards the next, so the rate is checked over five.
    assert all(later[0] - earlier[0] > 0.65 for earlier, later in zip(pings, pings[4:], strict=False))

    again = run_infer(*flags, "--replay", tmp_path / "tape", "--output_answer_file", tmp_path / "again", "--local")
    assert again.returncode == 0, again.stderr
    assert answers(tmp_path / "again") == answers(tmp_path / "live")
    assert len((tmp_path / "pings").read_text().splitlines()) == 20
