import json
from itertools import groupby

import pytest

from engine.core.errors import InputError
from engine.core.files import stream_records
from engine.data.rows import Header, Pair, Row, read_header, read_pairs, read_rows
from engine.formats.pack import load_pack

HEADER = Header(kind="rows", format="hermes", pack=load_pack())
ROWS = [Row(id=str(i), tree=tree, prompt=f"Tromsø {i}\n", reply="ja") for i, tree in enumerate("aab")]
LINES = [HEADER.line(), *(row.model_dump_json() for row in ROWS)]
TURNS = [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "\nThought: hm"}]


@pytest.fixture
def saved(tmp_path):
    def save(*lines):
        (tmp_path / "rows.jsonl").write_bytes("\n".join(lines).encode())
        return str(tmp_path / "rows.jsonl")

    return save


def test_rows_come_back_with_their_header(saved):
    path = saved("\ufeff" + "\r\n\r\n".join(LINES))
    assert read_header(path) == HEADER
    assert list(read_rows(path)) == ROWS


def test_joined_files_are_read_as_one(saved):
    assert list(read_rows(saved(*LINES, *LINES))) == ROWS * 2


def test_pairs(saved):
    pair = Pair(id="1", tree="a", prompt="p", chosen="good", rejected="bad")
    path = saved(HEADER.model_copy(update={"kind": "pairs"}).line(), pair.model_dump_json())
    assert list(read_pairs(path)) == [pair]
    with pytest.raises(InputError, match="it holds pairs, and rows are needed"):
        list(read_rows(path))


def test_a_row_is_given_before_the_rest_of_the_file_is_read(saved):
    rows = read_rows(saved(*LINES, *LINES[1:] * 5000, "{broken"))
    assert next(rows) == ROWS[0]
    with pytest.raises(InputError, match="line 15005, column 2: not valid JSON"):
        list(rows)


@pytest.mark.parametrize("chunk", [1, 7, 40])
def test_records_are_the_same_wherever_the_chunks_end(saved, monkeypatch, chunk):
    monkeypatch.setattr("engine.core.files._CHUNK", chunk)
    records = [{"a": 10**30, "b": ["\ud83d", "x" * 100, -1.5e-7, None]}, 12345.678, True]
    for text in (json.dumps(records, indent=1), "\r\n\ufeff".join(map(json.dumps, records))):
        assert list(stream_records(saved(text))) == records
    for end, cause in (("{oops", "line 2, column 3002: not valid JSON"), ("[" * 100_000, "nested too deeply")):
        with pytest.raises(InputError, match=cause):
            list(stream_records(saved("[", "{}," * 1000 + end)))


def test_conversations_in_other_wording_have_no_pack(saved):
    path = saved(json.dumps([{"id": 7, "conversations": TURNS}]))
    assert read_header(path) == Header(kind="rows", format="toolllama", pack=None)
    assert [(r.id, r.prompt, r.reply) for r in read_rows(path)] == [("7", "User: Hi\nAssistant: \n", "Thought: hm")]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "holds no rows"),
        (LINES[:1], "holds no rows"),
        (LINES[1:], "entry 1: expected the header"),
        ([LINES[0], '{"id": 1, "tree": 1, "prompt": "p"}'], "entry 2: reply: Field required"),
        ([*LINES, LINES[0].replace('"hermes"', '"xlam"')], "entry 5: this header's kind, format or prompt pack"),
        (['{"toolgrove_rows": 2}'], "version 2 is unknown"),
        ([json.dumps([{"conversations": TURNS[::-1]}])], "entry 1: the last turn must be the assistant's"),
        ([json.dumps([{"conversations": [{"from": "gpt"}, {}]}])], "entry 1: turn 1 needs `from`"),
    ],
)
def test_a_bad_file_is_named(saved, lines, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl: .*{cause}"):
        list(read_rows(saved(*lines)))


@pytest.mark.parametrize(("group", "sizes"), [("G1", [5, 3, 4, 4]), ("G2", [3, 4, 3, 3, 4])])
def test_toolbench_rows_are_grouped_by_tree_and_bring_their_wording(shared, group, sizes):
    path = str(shared / f"data/toolbench/train/toolllama_{group}_dfs.json")
    trees = [list(rows) for _, rows in groupby(read_rows(path), lambda row: row.tree)]
    assert [len(rows) for rows in trees] == sizes
    first, second = trees[-1][:2]
    assert second.prompt.startswith(first.prompt + first.reply + "\nFunction: ")
    assert read_header(path).pack.toolllama_note in first.prompt
