import json

import pytest

from engine.core.errors import InputError
from engine.inference.plan import Settings
from engine.inference.sources import plan_tools
from engine.inference.tasks import resolve_tasks
from engine.toolbench.queries import category_folder, identifier, parse_queries, read_queries, standardize


def api(name, tool="Harbor", required=(), optional=()):
    fields = {"required_parameters": list(required), "optional_parameters": list(optional)}
    return {"category_name": "Sea", "tool_name": tool, "api_name": name, **fields}


def tasks(*records, **settings):
    return resolve_tasks(parse_queries(iter(records), "q.json"), plan_tools(Settings(**settings)), "q.json")


def test_name_rules():
    assert standardize("  10000+ Anime__Quotes! ") == "get_10000_anime_quotes"
    assert standardize("x^2 天气 é") == "x^2_天气"
    assert (identifier("ID"), identifier("From"), standardize("ID")) == ("is_id", "is_from", "id")
    assert category_folder("News, Media") == "News_Media"


def test_every_shared_query_loads_with_every_api_and_parameter(shared):
    count = 0
    for path in (shared / "data/stabletoolbench/queries").iterdir():
        loaded = resolve_tasks(read_queries(str(path)), plan_tools(Settings()), str(path))
        for record, task in zip(json.loads(path.read_text()), loaded, strict=True):
            assert len({binding.spec.name for binding in task.bindings}) == len(record["api_list"])
            for entry, binding in zip(record["api_list"], task.bindings, strict=True):
                parameters = binding.spec.parameters
                assert len(binding.spec.name) <= 64
                assert len(parameters["required"]) == len(entry["required_parameters"])
                assert len(parameters["properties"]) == len(entry["required_parameters"] + entry["optional_parameters"])
            count += 1
    assert count == 488


def test_optional_parameters_and_floats_survive_unless_compat():
    record = {"query": "q", "api_list": [api("Depth", optional=[{"name": "Lat", "type": "NUMBER", "default": 0}])]}
    assert tasks(record)[0].bindings[0].spec.parameters["properties"] == {
        "lat": {"type": "number", "description": "", "example_value": 0}
    }
    assert tasks(record, compat="toolbench")[0].bindings[0].spec.parameters["properties"] == {}


def test_a_tool_directory_documents_bare_references(tmp_path):
    (tmp_path / "Sea_Air").mkdir()
    tide = {"name": "High Tide", "description": "High Tide by port", "required_parameters": [{"name": "id"}]}
    (tmp_path / "Sea_Air/harbor_pro.json").write_text(json.dumps({"tool_description": "Ports\n", "api_list": [tide]}))
    entry = {"category_name": "Sea/Air", "tool_name": "Harbor Pro", "api_name": "High Tide"}
    (task,) = tasks({"query": "q", "api_list": [entry]}, tool_root_dir=tmp_path)
    assert task.overview == "1.harbor_pro: Ports\n"
    assert task.bindings[0].address == ("Sea_Air", "harbor_pro", "high_tide")
    assert task.bindings[0].spec.description.endswith("high_tide_for_harbor_pro by port")
    assert task.bindings[0].spec.parameters["required"] == ["is_id"]
    with pytest.raises(InputError, match=r"query 0: the API 'Low Tide'.*harbor_pro\.json"):
        tasks({"query": "q", "api_list": [entry | {"api_name": "Low Tide"}]}, tool_root_dir=tmp_path)
    with pytest.raises(InputError, match="category folder"):
        tasks({"query": "q", "api_list": [entry | {"category_name": ".."}]}, tool_root_dir=tmp_path)


def test_ids_may_be_text_numbers_or_absent():
    records = [{"query": "q", "tools": [], **fields} for fields in ({"query_id": "7"}, {}, {"query_id": 8.0})]
    assert [task.id for task in tasks(*records)] == ["7", "1", "8"]


@pytest.mark.parametrize("query_id", ["../x", "/etc/x", "a/b", "a\\b", "..", "", "a\0", "a\nb", "x" * 200, [1], True])
def test_an_id_that_cannot_name_a_file_is_refused(query_id):
    with pytest.raises(InputError, match=r"q\.json: entry 1: query_id"):
        tasks({"query": "q", "query_id": query_id})


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([], "no queries"),
        (["text"], "entry 1: expected an object"),
        ([{"question": "q"}], "entry 1: query: Field required"),
        ([{"query": " "}], "blank"),
        ([{"query": "q"}], "query 0: it has no api_list"),
        ([{"query": "q", "tools": ["x"]}], "no tool is named x"),
        ([{"query": "q", "api_list": [{"tool_name": "t"}]}], "api_list.0.category_name"),
        ([{"query": "q", "tools": [], "query_id": n} for n in (5, "5")], "entry 2: query_id 5 is also that of entry 1"),
    ],
)
def test_bad_queries_are_named(records, cause):
    with pytest.raises(InputError, match=rf"q\.json: .*{cause}"):
        tasks(*records)
