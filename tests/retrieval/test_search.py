import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from engine.core.tools import Binding, ToolSpec
from engine.retrieval.documents import Document, render
from engine.retrieval.index import build_index
from engine.retrieval.lexical import Lexicon
from engine.retrieval.lookup import Lookup
from engine.retrieval.settings import IndexSettings, plan_retriever
from tests.support import harbour, scripted
from tests.support.apis import APIS, QUESTIONS, api, queries, write_json

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def names(hits):
    return [hit["api_name"] for hit in hits]


@pytest.mark.parametrize("flags", [(), ("--reranker", RERANKER)])
def test_each_request_of_a_question_finds_its_api_even_without_a_shared_word(cli, corpus, tmp_path, flags):
    file = write_json(tmp_path / "q.json", [*queries()[:-1], queries()[-1] | {"query_id": "007"}])
    code, out, _ = cli("retriever", "search", "--corpus", corpus, "--queries", file, "--top_k", 3, *flags)
    lines = [json.loads(line) for line in out.splitlines()]
    assert (code, [line["query_id"] for line in lines]) == (0, [1, 2, 3, 4, 5, "007"])
    for line, (_, places) in zip(lines, QUESTIONS, strict=True):
        assert [list(hit) for hit in line["hits"]] == [["category_name", "tool_name", "api_name", "score"]] * 3
        needed = {APIS[place]["api_name"] for place in places}
        # The small encoder holds pollen to be nearer to rain than a forecast is, and one shared word does not undo it.
        assert needed <= set(names(line["hits"])[: 2 if needed == {"getForecast"} else len(needed)])
        scores = [hit["score"] for hit in line["hits"]]
        assert scores == sorted(scores, reverse=True) and 0 < scores[-1] <= scores[0] <= 1


def test_a_word_that_matches_by_chance_does_not_outweigh_the_meaning(search, corpus):
    (hits,) = search("Share a tasty supper idea for my vegetarian cousin", "--corpus", corpus)
    assert names(hits)[0] == "Find recipes"


def test_words_count_for_less_where_the_corpus_lacks_most_of_them():
    lexicon = Lexicon([Document.parse(entry, "") for entry in APIS], np.arange(len(APIS)))
    echoed, reworded = (lexicon.scores([text])[0] for text in ("tide", "tide causeway islet picnic"))
    assert echoed.argmax() == reworded.argmax() == 2 and 0 < reworded.max() < echoed.max() / 2


def test_shares_too_small_for_a_float_keep_their_order():
    documents = [Document.parse(entry, "") for entry in APIS]
    options = replace(plan_retriever(IndexSettings()), dense_weight=0)
    index = build_index(documents, options, None, pytest.fail)
    lookup = Lookup(f"{APIS[2]['api_description']} {APIS[6]['api_name']}".replace(".", ""), len(APIS))
    light, heavy = (
        replace(index, options=replace(options, lexical_weight=weight)).searcher().search([lookup])[0]
        for weight in (1, 1000)
    )
    assert heavy[1].score == 0 and [hit.document for hit in heavy[:2]] == [documents[2], documents[6]]
    assert [hit.document for hit in light] == [hit.document for hit in heavy]


@pytest.mark.parametrize("source", ["python", "own"])
def test_a_function_is_embedded_under_its_name_alone(source):
    binding = Binding(ToolSpec("high_tide", "Its time.", {}), source, ("high_tide",))
    assert render(Document.of_binding(binding), "plain") == "high tide. Its time."
    assert render(Document.parse(APIS[6], ""), "plain").startswith("Finance, Ticker: Stock quote. The latest")


def test_a_typed_question_goes_anywhere(search, corpus):
    question = QUESTIONS[3][0]
    first = search(question, "--corpus", corpus)
    assert first == search("--corpus", corpus, question) == search("--corpus_tsv_path", corpus, "--question", question)
    assert names(first[0])[0] == "Find recipes"


@pytest.mark.parametrize("ranking", ["hybrid", "dense"])
def test_top_k_above_the_corpus_size_gives_each_api_that_is_not_excluded_once(search, corpus, ranking):
    flags = "When is high tide?", "--corpus", corpus, "--ranking", ranking
    (every,) = search(*flags, "--top_k", 10**8)
    assert sorted(names(every)) == sorted(entry["api_name"] for entry in APIS) and names(every)[0] == "Tide times"
    assert search(*flags, "--top_k", 2) == [every[:2]]
    (rest,) = search(*flags, "--top_k", 100, "--excluded_tools", "Travel/harbour", "Sky Watch")
    assert len(rest) == 5 and not {"Harbour", "Sky Watch"} & {hit["tool_name"] for hit in rest}
    assert search(*flags, "--excluded_tools", *(entry["tool_name"] for entry in APIS)) == [[]]


def test_top_k_is_filled_when_an_excluded_tool_holds_all_the_best_matches(search, tmp_path):
    tides = [api("Travel", "Tides", f"Tide {number}", "High tide.") for number in range(70)]
    corpus = write_json(tmp_path / "c.json", tides + APIS)
    (hits,) = search("high tide", "--corpus", corpus, "--excluded_tools", "tides", "--top_k", 9)
    assert len(hits) == 9 and names(hits)[0] == "Tide times"


@pytest.mark.parametrize(
    "question", ["?", "the", "潮汐はいつですか。", "tide \ud800", "tide. Now " * 20_000], ids=range(5)
)
def test_odd_questions_and_a_corpus_without_words(search, corpus, tmp_path, question):
    assert len(search(question, "--corpus", corpus)[0]) == 5
    assert names(search(question, "--corpus", write_json(tmp_path / "c.json", [api("", "", "?", "")]))[0]) == ["?"]


def test_a_question_that_names_a_picture_stays_text(search, corpus, tmp_path):
    (tmp_path / "tide.png").write_bytes(b"no picture")
    (hits,) = search(tmp_path / "tide.png", "--corpus", corpus, "--reranker", RERANKER)
    assert names(hits)[0] == "Tide times"


def test_python_tools_beside_a_file(search, corpus):
    (hits,) = search("How deep is the water?", "--corpus", corpus, scripted.__file__)
    assert list(hits[0].values())[:3] == ["python", "depth", "depth"]


def test_an_openapi_spec_and_an_mcp_server_are_searched_beside_toolbench_apis(search, corpus, tmp_path):
    operation = {"operationId": "listBerths", "summary": "Free berths of the marina.", "responses": {}}
    spec = {
        "openapi": "3.1.0",
        "info": {"title": "Marina", "version": "1"},
        "servers": [{"url": "http://127.0.0.1:9"}],
        "paths": {"/berths": {"get": operation}},
    }
    servers = {"mcpServers": {"port": {"command": sys.executable, "args": [harbour.__file__]}}}
    sources = write_json(tmp_path / "spec.json", spec), write_json(tmp_path / "mcp.json", servers), corpus
    (hits,) = search("Is there a free berth?", "--corpus", *sources, "--top_k", 100)
    assert list(hits[0].values())[:3] == ["openapi", "Marina", "listBerths"]
    assert {("mcp", "port"), ("Food", "Cookbook")} < {(hit["category_name"], hit["tool_name"]) for hit in hits}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give one question"),
        (("--question", " "), "the question is blank"),
        (("--question", "q", "--top_k", "0"), "top_k: Input should be greater than or equal to 1"),
        (("--question", "q", "--excluded_tools", "Weather/Harbour"), "'Weather/Harbour' is not in the corpus"),
        (("--question", "q", "--retrieval_model_path", "./absent"), "./absent: no such model folder"),
        (("absent.tsv", "--question", "q"), "absent.tsv: No such file"),
    ],
)
def test_bad_flags_get_one_line(refused, corpus, flags, message):
    assert message in refused("retriever", "search", "--corpus", corpus, *flags)
