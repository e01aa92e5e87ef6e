import pytest

from engine import InputError, infer, observation
from engine.core.errors import Outage
from engine.retrieval.searcher import Searcher
from tests.support.apis import APIS, QUESTIONS, api, queries, write_json
from tests.support.scripted import Script, answer, call, give_up, reply

TRIP = QUESTIONS[1][0]
TIDES, HOTELS, RECIPES = "tide_times_for_harbour", "search_hotels_for_beds", "find_recipes_for_cookbook"


@pytest.fixture
def service(serve):
    return serve(lambda body: {"error": "", "response": body["api_name"]})


@pytest.fixture
def run(tmp_path, corpus, service):
    """Run one query with these replies. Gives the run, and the names that each request offered."""

    def start(*replies, query=TRIP, **settings):
        script = Script(*replies)
        defaults = {"corpus_tsv_path": corpus, "retrieved_api_nums": 2, "service_url": service.url, "local": True}
        result = infer(
            [query], backbone_model=lambda: script, output_answer_file=tmp_path / "run", **defaults | settings
        )
        start.requests = script.requests
        return result, [[tool.name for tool in request.tools] for request in script.requests]

    return start


def test_the_model_is_offered_what_is_retrieved_and_can_call_it(run, service):
    closed = {"query": TRIP, "api_list": APIS[-1:]}
    result, offered = run(reply(call(TIDES, port="Brest")), answer(), query=closed)
    assert result.summary["answered"] == 1 and sorted(offered[0]) == ["Finish", HOTELS, TIDES]
    assert [(body["category"], body["tool_name"], body["api_name"]) for body in service.bodies] == [
        ("Travel", "harbour", "tide_times")
    ]
    assert ".harbour\n" in run.requests[0].messages[0].content


def test_an_excluded_tool_is_never_offered(run):
    looking = reply(call("find_tools", need="tide times"))
    _, offered = run(looking, answer(), excluded_tools="Travel/Harbour", tool_lookups=1, retrieved_api_nums=5)
    assert len(offered[1]) == 7 + 2 and not any("harbour" in name for name in offered[1])


def test_a_tool_directory_gives_the_docs_and_limits_the_corpus(run, tmp_path, capsys):
    tool = {"tool_description": "Sea things.", "api_list": [{"name": "Tide times", "description": "From the file."}]}
    write_json(tmp_path / "tools/Travel/harbour.json", tool)
    _, offered = run(answer(), tool_root_dir=tmp_path / "tools", retrieved_api_nums=5)
    assert offered == [[TIDES, "ferry_timetable_for_harbour", "Finish"]]
    assert (
        "From the file." in run.requests[0].tools[0].description
        and "Sea things." in run.requests[0].messages[0].content
    )
    assert "7 API(s) are left out" in capsys.readouterr().err


def test_a_direct_run_offers_only_the_tools_that_have_code(run, tmp_path):
    for tool in ("harbour", "beds"):
        write_json(tmp_path / f"tools/Travel/{tool}.json", {"api_list": []})
    (tmp_path / "tools/Travel/beds").mkdir()
    (tmp_path / "tools/Travel/beds/api.py").write_text("def search_hotels(city):\n    return f'Hotel {city}'\n")
    replies = reply(call(HOTELS, city="Brest")), answer()
    _, offered = run(*replies, tool_root_dir=tmp_path / "tools", api_customization=True, service_url=None)
    assert offered[0] == [HOTELS, "Finish"] and "Hotel Brest" in run.requests[1].messages[-1].content


def test_python_tools_are_retrieved_serve_apis_and_can_be_asked_for_by_name(run, service):
    @observation
    def tide_times_for_harbour(port: str) -> str:
        return "at noon"

    @observation
    def translate(word: str) -> str:
        """Spell a word in Morse code."""
        return "..."

    tools = [tide_times_for_harbour, translate]
    query = {"query": TRIP, "tools": ["translate"]}
    replies = reply(call(TIDES, port="Brest"), call("translate_for_babel", text="a")), answer()
    _, offered = run(*replies, query=query, tools=tools, retrieved_api_nums=50)
    assert offered[0][0] == "translate" and len(offered[0]) == len(set(offered[0])) == len(APIS) + 2
    assert "at noon" in run.requests[1].messages[-2].content
    assert [body["api_name"] for body in service.bodies] == ["translate"]


def test_one_api_in_two_categories_gets_two_names(run, service, tmp_path):
    twins = write_json(tmp_path / "twins.json", [api(category, "Harbour", "Tide times", "") for category in "AB"])
    run(reply(call(TIDES), call(f"{TIDES}_2")), answer(), corpus_tsv_path=twins)
    assert sorted(body["category"] for body in service.bodies) == ["A", "B"]


def test_the_model_finds_more_tools_as_often_as_it_may(run, service):
    cook = call(RECIPES, ingredient="leek")
    replies = [reply(cook), reply(call("find_tools", need="a recipe with leeks")), reply(cook)]
    result, offered = run(*replies, reply(call("find_tools", need="shares")), answer(), tool_lookups=1)
    assert offered[1][2:] == ["find_tools", "Finish"] and offered[2][:4] == [*offered[1][:3], RECIPES]
    assert len(offered[2]) == 6 and offered[4] == offered[2]
    assert (result.summary["invented_calls"], len(service.bodies)) == (1, 1)
    assert "No lookup is left" in run.requests[4].messages[-1].content


def test_a_found_tool_that_cannot_be_undone_is_not_called_again_by_a_rerun(run, service):
    replies = reply(call("find_tools", need="a recipe")), reply(call(RECIPES, ingredient="leek"))
    assert not run(*replies, Outage("the model is away"), tool_lookups=1)[0].ok
    result, offered = run(give_up(), tool_lookups=1)
    assert result.ok and RECIPES in offered[0] and len(service.bodies) == 1


def test_a_retriever_that_is_down_fails_the_query_and_a_rerun_retries_it(run, monkeypatch):
    async def down(self, lookup):
        raise Outage("no replica")

    with monkeypatch.context() as patch:
        patch.setattr(Searcher, "retrieve", down)
        assert run()[0].summary["errors"] == {"no replica": 1}
    assert run(answer())[0].ok


def test_a_run_resumes_only_with_the_same_corpus_and_retriever(run, tmp_path, tiny):
    run(answer())
    assert run(corpus_tsv_path=write_json(tmp_path / "moved.json", queries()))[0].summary["resumed"] == 1
    changed = write_json(tmp_path / "changed.json", APIS[1:])
    for change in ({"corpus_tsv_path": changed}, {"retrieval_model_path": tiny}, {"excluded_tools": "Beds"}):
        with pytest.raises(InputError, match="other settings"):
            run(**change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"service_url": None}, "nothing can run"),
        ({"corpus_tsv_path": None}, "--top_k needs --corpus"),
        ({"excluded_tools": "Nobody"}, "'Nobody' is not in the corpus"),
        ({"excluded_tools": [entry["tool_name"] for entry in APIS]}, "no API of the corpus is left"),
    ],
)
def test_bad_settings_are_refused_before_any_model_call(run, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)
    assert not (tmp_path / "run").exists()
