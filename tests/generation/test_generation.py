import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import infer
from engine.api import generate
from engine.core.errors import Outage
from engine.core.model import Completion, Message
from engine.generation.drafting import EXAMPLE_QUERIES, near_duplicates, word_pairs
from engine.toolbench.schemas import read_samples
from engine.toolbench.subsets import SUBSETS
from tests.support import authors
from tests.support.authors import Author, offered, submitted, tool_directory
from tests.support.scripted import Script, answer
from tests.support.servers import chat_reply, tool_call
from tests.support.tiny import save_tiny

QUERY = "Tell me when the next high tide reaches Oban and how deep the harbour will be at that hour"


@pytest.fixture
def run(tmp_path):
    root = tool_directory(tmp_path / "tools")

    def generated(model=None, **settings):
        if model:
            settings["backbone_model"] = lambda: model
        return generate(**{"tool_root_dir": root, "output_dir": tmp_path / "out", "local": True} | settings)

    return generated


@pytest.fixture
def read(tmp_path):
    return lambda split: json.loads((tmp_path / f"out/{split}.json").read_text())


def names(queries, key):
    return {entry[key] for query in queries for entry in query["api_list"]}


def test_the_splits_hold_out_what_they_are_named_for(run, read):
    result = run(Author(), num_samples=40, hold_out=0.2)
    assert result.queries == {"train": 240} | dict.fromkeys(SUBSETS, 16)
    assert (len(result.held_out_categories), len(result.held_out_tools)) == (2, 4)
    train = read("train")
    tools, categories = names(train, "tool_name"), names(train, "category_name")
    assert len(tools) == 16
    for split in SUBSETS:
        new_tools, new_categories = (
            names(read(split), "tool_name") - tools,
            names(read(split), "category_name") - categories,
        )
        assert new_tools == (set() if "instruction" in split else names(read(split), "tool_name"))
        assert new_categories == (set(result.held_out_categories) if "category" in split else set())
    everything = [query for split in result.queries for query in read(split)]
    assert len({query["query_id"] for query in everything}) == len({query["query"] for query in everything}) == 336


@pytest.mark.parametrize(
    ("group", "shapes"), [("G1", {(False, False)}), ("G2", {(True, False)}), ("G3", {(True, True)})]
)
def test_a_group_draws_from_one_tool_one_category_or_several(run, read, group, shapes):
    assert list(run(Author(), groups=group, num_samples=20, hold_out=0, max_apis=3).queries) == ["train"]
    queries = read("train")
    assert {tuple(len(names([q], key)) > 1 for key in ("tool_name", "category_name")) for q in queries} == shapes
    for query in queries:
        assert query["relevant APIs"] == [[entry["tool_name"], entry["api_name"]] for entry in query["api_list"]]
        assert len(query["api_list"]) == 3


def test_g3_keeps_to_the_collections(run, read, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"Sea": ["Tool 0 1", "tool_3_2", "Gone"], "One": ["Tool 1 1"]}))
    result = run(Author(), groups="G3", collections=tmp_path / "c.json", num_samples=5, hold_out=0)
    assert names(read("train"), "tool_name") == {"Tool 0 1", "Tool 3 2"}
    assert "1 tools are unknown, such as gone" in result.warnings[0]


def test_bad_queries_are_dropped_and_counted(run, read, tmp_path):
    class Careless:
        async def complete(self, request):
            apis = offered(request)
            return submitted(
                {"apis": apis, "query": QUERY},
                {"apis": apis, "query": QUERY.upper().replace("HOUR", "TIME!")},
                {"apis": apis, "query": EXAMPLE_QUERIES[0]},
                {"apis": [*apis, "moon_for_sky"], "query": "Is the moon full over the harbour tonight?"},
                {"apis": [apis[0], apis[0]], "query": "Is the harbour open on Sundays in winter?"},
                {"apis": apis, "query": f"Please call {apis[0]} for me"},
                {"apis": apis, "query": "Tide?"},
                {"apis": apis, "query": "and on " * 99},
                "Where is the lighthouse?",
            )

    result = run(Careless(), groups="G2", num_samples=1, hold_out=0)
    assert [query["query"] for query in read("train")] == [QUERY]
    assert result.dropped_queries == {
        "it is a near-duplicate": 2,
        "it names an invented API": 1,
        "it needs only one tool": 1,
        "it spells a function's name": 1,
        "it is too short": 1,
        "it is too long": 1,
        "it lacks its text or its APIs": 1,
    }
    dropped = [json.loads(line) for line in (tmp_path / "out/dropped.jsonl").read_text().splitlines()]
    assert len(dropped) == 8 and dropped[-2]["of"] == QUERY


def test_a_query_is_never_in_two_splits(run):
    class Parrot:
        async def complete(self, request):
            text = json.dumps([{"apis": offered(request), "query": QUERY}])
            return Completion(Message("assistant", f"Here:\n```json\n{text}\n```"))

    result = run(Parrot(), groups="G1", num_samples=3)
    assert (result.queries, result.dropped_queries) == ({"G1_instruction": 1}, {"it is a near-duplicate": 5})


def test_a_rerun_asks_only_for_what_is_missing(run, read):
    class Flaky(Author):
        down = True

        async def complete(self, request):
            if self.down and request.session.endswith("1"):
                raise Outage("the endpoint is down")
            if request.session.endswith("2"):
                return Completion(Message("assistant", '{"requests": [{"ap'), cut=True)
            return await super().complete(request)

    model, settings = Flaky(), {"groups": "G1", "hold_out": 0}
    result = run(model, num_samples=4, **settings)
    assert not result.ok and result.failed == {"the endpoint is down": 1}
    assert result.dropped_samples == {"the reply reached its token limit": 1}
    first, model.down = read("train"), False
    result = run(model, num_samples=5, **settings)
    assert result.ok and (result.resumed, model.asked) == (3, 4)
    assert all(query in read("train") for query in first)
    assert run(model, num_samples=5, overwrite=True, **settings).resumed == 0
    assert run(model, num_samples=5, temperature=0.1, **settings).resumed == 0


def test_a_chat_endpoint_writes_the_queries(run, read, serve):
    def write(body):
        item = body["tools"][0]["function"]["parameters"]["properties"]["requests"]["items"]
        requests = [{"apis": item["properties"]["apis"]["items"]["enum"][:1], "query": QUERY}]
        return chat_reply(tool_calls=[tool_call("submit", json.dumps({"requests": requests}))])

    server = serve(write)
    run(backbone_model="chatgpt_function", base_url=server.url, groups="G1", num_samples=1, hold_out=0)
    assert [query["query"] for query in read("train")] == [QUERY]
    assert "Takes port (such as Oban)." in server.bodies[0]["messages"][-1]["content"]


def test_infer_runs_the_queries_made_from_real_apis(run, shared, tmp_path, serve):
    source = shared / "data/stabletoolbench/queries/G1_tool.json"
    result = run(Author(), tool_root_dir=None, api_files=source, num_samples=3)
    path = str(tmp_path / "out/train.json")
    script = Script(*[answer()] * result.queries["train"])
    flags = {"service_url": serve(dict).url, "method": "DFS_woFilter_w2", "local": True}
    searched = infer(input_query_file=path, output_answer_file=tmp_path / "run", backbone_model=lambda: script, **flags)
    assert searched.summary["answered"] == 18
    assert read_samples([path]) and read_samples([path]).keys() <= read_samples([str(source)]).keys()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output_dir HERE/out", "give the tools to write for"),
        ("--tool_root_dir HERE/tools", "--output is needed"),
        ("--tool_root_dir HERE/tools --output_dir HERE", "it holds train.json, which is not a generation's"),
        ("--api_files HERE/train.json --output_dir HERE/out", "train.json: there is no documented API"),
        ("--tool_root_dir HERE/tools --output_dir HERE/out --groups G4", "groups.0: Input should be 'G1'"),
        ("--tool_root_dir HERE/tools --output_dir HERE/out --groups G2", "1 tools are too few for G2"),
        ("--tool_root_dir HERE/tools --output_dir HERE/out --collections HERE/train.json", "a list of tool names"),
        ("--config HERE/train.json", "train.json: query is not a setting"),
    ],
)
def test_bad_input_is_one_line(cli, tmp_path, flags, cause):
    tool_directory(tmp_path / "tools", 1, 1)
    (tmp_path / "train.json").write_text('{"query": "Mine."}')
    words = flags.replace("HERE", str(tmp_path)).split()
    code, _, err = cli("generate", "--local", "--backbone_model", f"{authors.__file__}:Author", *words)
    assert code == 2 and cause in err and err.count("\n") == 1
    assert not (tmp_path / "out").exists()


@given(st.lists(st.lists(st.sampled_from("abc潮"), max_size=9).map(" ".join), max_size=30), st.floats(0.3, 1))
def test_the_index_finds_what_comparing_all_pairs_finds(texts, threshold):
    kept, expected = [], {}
    for index, pairs in enumerate(map(word_pairs, texts)):
        like = [i for i, theirs in kept if len(pairs & theirs) / len(pairs | theirs) >= threshold]
        if like:
            expected[index] = like[0]
        else:
            kept.append((index, pairs))
    assert near_duplicates(texts, threshold) == expected


def test_the_grammar_holds_a_random_local_model_to_the_offered_apis(run, tmp_path):
    model = save_tiny(tmp_path / "model")
    result = run(model_path=model, groups="G1", num_samples=2, queries_per_sample=1, hold_out=0)
    assert not (result.failed or result.dropped_samples)
    replies = [json.loads(json.loads(path.read_text())["text"]) for path in (tmp_path / "out/replies").iterdir()]
    named = [name for (request,) in replies for name in request["apis"]]
    assert len(named) >= 2 and all(re.fullmatch(r"get_\d_for_tool_\d_\d", name) for name in named)
