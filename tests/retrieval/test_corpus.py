import csv
import json

import pytest

from engine.core.errors import InputError
from engine.retrieval.documents import Document, read_corpus, render
from engine.retrieval.lexical import MAX_PARTS, parts
from engine.retrieval.settings import MARKER, IndexSettings, plan_retriever
from tests.support.apis import APIS, api, queries, save_tiny_encoder, write_json


def read(*paths):
    notes = []
    return read_corpus([str(path) for path in paths], (), notes.append), notes


def write_tsv(path, apis, **options):
    with path.open("w", encoding=options.pop("encoding", "utf-8"), newline="") as stream:
        rows = [(number, json.dumps(entry, ensure_ascii=False)) for number, entry in enumerate(apis)]
        csv.writer(stream, delimiter="\t", **options).writerows([("docid", "document_content"), *rows, (), ("", "")])
    return path


def test_every_kind_of_file_gives_the_same_documents(tmp_path, corpus, folder):
    for tool in {entry["tool_name"] for entry in APIS}:
        own = [entry for entry in APIS if entry["tool_name"] == tool]
        listed = [entry | {"name": entry["api_name"], "description": entry["api_description"]} for entry in own]
        file = tmp_path / "tools" / own[0]["category_name"] / f"{tool.lower().replace(' ', '_')}.json"
        write_json(file, {"tool_name": tool, "api_list": listed})
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, APIS[::-1])))
    rows = (f"{row}\t{json.dumps(entry)}\t{row + 1}.0\t{'checked' * (row % 2)}\n" for row, entry in enumerate(APIS))
    (tmp_path / "frame.tsv").write_text("\tDocument content\tdocid\tremarks\n" + "".join(rows))
    sources = [
        tmp_path / "frame.tsv",
        write_tsv(tmp_path / "corpus.tsv", APIS * 3),
        write_tsv(tmp_path / "saved.tsv", APIS, encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
        write_json(tmp_path / "queries/G1.json", queries()).parent,
        *(tmp_path / "tools", tmp_path / "lines.jsonl", folder),
    ]
    expected = [document.api for document in read(corpus)[0]]
    assert len(expected) == len(APIS)
    for source in sources:
        documents, notes = read(source)
        assert ([document.api for document in documents], notes) == (expected, []), source


def test_of_duplicates_with_other_docs_the_first_is_kept_and_that_is_said(tmp_path):
    bare = {key: APIS[0][key] for key in ("category_name", "tool_name", "api_name")}
    file = write_json(tmp_path / "apis.json", [bare, APIS[0], APIS[0] | {"api_description": "Other."}, bare])
    (document,), (note,) = read(file)
    assert document.raw == APIS[0] and "1 API(s) are listed again" in note and "getForecast" in note


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.tsv", "", "the corpus is empty"),
        ("c.tsv", "docid\tdocument_content\n", "the corpus is empty"),
        ("c.json", "[]", "the corpus is empty"),
        ("c.json", '[{"query": "open domain"}]', "the corpus is empty"),
        (
            "c.tsv",
            'docid\tdocument_content\n1\t"{""tool_name"": ',
            "line 2: unexpected end of data; the file may be cut",
        ),
        ("c.tsv", "docid,document_content\n", "line 1: expected 2 cells"),
        ("c.tsv", "1\tjust words\n", "line 1: document_content is not valid JSON"),
        ("c.tsv", '1\t{"tool_name": "t"}\n', "line 1: category_name: Field required"),
        ("c.json", '[{"query": "q", "api_list": [7]}]', "entry 1: API 1: expected an object"),
        ("c.json", '{"api_list": [{}]}', "give the tool directory"),
    ],
)
def test_a_bad_corpus_gets_one_line(refused, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    line = refused("retriever", "search", "--corpus", tmp_path / name, "--question", "tide")
    assert name in line and message in line


def test_toolbenchs_text():
    entry = api("Text", "Babel", "Translate", None, "språk") | {"template_response": {"a": "str"}}
    del entry["optional_parameters"]
    assert render(Document.parse(entry, ""), "toolbench") == (
        'Text, Babel, Translate, , required_params: [{"name": "spr\\u00e5k", "type": "STRING", "description": "", '
        '"default": ""}], optional_params: "", return_schema: {"a": "str"}'
    )


def test_a_model_gets_the_text_that_it_was_trained_on(tmp_path):
    folder = save_tiny_encoder(tmp_path / "model")

    def planned(**given):
        return plan_retriever(IndexSettings(retrieval_model_path=folder, **given))

    assert (plan_retriever(IndexSettings()).style, planned().style) == ("plain", "toolbench")
    write_json(tmp_path / "model" / MARKER, {"toolgrove_retriever": 1, "document_text": "plain"})
    assert (planned().style, planned(document_text="toolbench").style) == ("plain", "toolbench")
    before = planned().identity
    write_json(tmp_path / "model/1_Pooling/config.json", {"pooling_mode": "cls"})
    assert planned().identity != before
    write_json(tmp_path / "model" / MARKER, {"toolgrove_retriever": 2})
    with pytest.raises(InputError, match="--document_text"):
        planned()


def test_a_question_is_cut_into_its_requests_and_loses_no_word():
    question = "Get salt and pepper prices for the U.S. market, and then find a recipe.\nThanks!"
    assert parts(question) == ["Get salt and pepper prices for the U.S. market", "then find a recipe. Thanks!"]
    long = " ".join(f"Do task {number}." for number in range(500))
    assert len(parts(long)) <= MAX_PARTS and " ".join(parts(long)) == long
