import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.retrieval.documents import Document, render
from engine.retrieval.encoder import Encoder
from engine.retrieval.examples import Batch, Examples, read_folder, set_aside
from engine.retrieval.training import ContrastiveLoss, Training
from engine.toolbench.corpus import Labelled, read_rows
from tests.support.apis import APIS, QUESTIONS, queries, write_json

DOCUMENTS = [Document.parse(entry, "") for entry in APIS]


def rows(path, columns):
    return [cells for _, cells in read_rows(path, columns)]


def test_prepare_writes_toolbenchs_files(folder):
    assert json.loads((folder / "test.json").read_text()) == queries()[4:]
    assert json.loads((folder / "train.json").read_text()) == queries()[:4]
    header, *corpus = rows(folder / "corpus.tsv", 2)
    assert header == ["docid", "document_content"]
    assert [(int(docid), json.loads(content)) for docid, content in corpus] == list(enumerate(APIS, 1)) * 6
    assert sorted(map(" ".join, rows(folder / "qrels.test.tsv", 4))) == ["5 0 2 1", "5 0 4 1", "6 0 7 1"]
    texts = rows(folder / "train.query.txt", 2)
    assert sorted(texts) == [[str(qid), QUESTIONS[qid - 1][0]] for qid in (1, 2, 2, 3, 4)]
    assert [qid for qid, _ in texts] == [row[0] for row in rows(folder / "qrels.train.tsv", 4)]


def test_ids_that_a_data_frame_made_floats_of_still_match(folder):
    before = read_folder(str(folder), ["train"], pytest.fail)
    qrels = folder / "qrels.train.tsv"
    qrels.write_text("".join("\t".join(f"{cell}.0" for cell in row) + "\n" for row in rows(qrels, 4)))
    assert read_folder(str(folder), ["train"], pytest.fail) == before


def test_real_queries_come_back_from_a_training_folder(cli, shared, tmp_path):
    data = shared / "data/stabletoolbench"
    files = [data / "queries/G2_instruction.json", data / "queries/G3_instruction.json"]
    flags = "--index_file", data / "query_ids/G3_instruction.json", "--output_dir", tmp_path
    assert cli("retriever", "prepare", "--query_file", *files, *flags)[0] == 0
    for file, split in zip(files, read_folder(str(tmp_path), ["train", "test"], pytest.fail)[1], strict=True):
        expected = {q["query"].strip(): set(map(tuple, q["relevant APIs"])) for q in json.loads(file.read_text())}
        assert {query.question: query.relevant for query in split} == expected


@given(st.lists(st.sets(st.integers(0, 7), min_size=1), min_size=1, max_size=6), st.integers(1, 9), st.integers(0, 3))
def test_no_relevant_api_is_ever_a_negative(wanted, size, hard):
    texts = [render(document, "plain") for document in DOCUMENTS]
    texts[1] = texts[0]
    asked = [Labelled("", "", str(at), frozenset(DOCUMENTS[p].label for p in own)) for at, own in enumerate(wanted)]
    examples = Examples(asked, DOCUMENTS, texts)
    random = np.random.default_rng(0).random
    mined = examples.mine(random((len(asked), 4), np.float32), random((len(examples.texts), 4), np.float32))
    seen = set()
    for batch in examples.batches(size, -(-len(examples.pairs) // size), mined, hard, seed=0):
        assert texts[8] not in batch.documents
        for row, target, hidden in zip(batch.rows, batch.targets, batch.hidden, strict=True):
            relevant = {texts[place] for place in wanted[int(batch.questions[row])]}
            competing = [text for text, hide in zip(batch.documents, hidden, strict=True) if not hide]
            assert [text for text in competing if text in relevant] == [batch.documents[target]]
            assert len(competing) > min(hard, len(set(examples.texts) - relevant))
            seen.add((batch.questions[row], batch.documents[target]))
    assert seen == {(str(at), texts[place]) for at, own in enumerate(wanted) for place in own}


def test_a_repeated_question_is_on_one_side_of_the_split_with_all_its_apis():
    asked = [Labelled("", str(at), f"q{at % 2}", frozenset({DOCUMENTS[at].label})) for at in range(4)]
    (train,), (validation,) = set_aside(asked, 0.5, 0)
    assert train.question != validation.question and len(train.relevant) == len(validation.relevant) == 2


def test_the_loss_is_sentence_transformers_own_until_a_document_is_hidden(tiny):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = Encoder(tiny, trainable=True).model.eval()
    questions, documents = ["high tide in brest", "leeks"], ["tide", "recipes that use an ingredient"]
    expected = MultipleNegativesRankingLoss(model)([model.preprocess(questions), model.preprocess(documents)], None)
    shown, hidden = [[False, False]] * 2, [[False, True], [True, False]]
    assert torch.allclose(
        ContrastiveLoss(model)(Batch(questions, documents, [0, 1], [0, 1], shown)), expected, atol=1e-5
    )
    assert ContrastiveLoss(model)(Batch(questions, documents, [0, 1], [0, 1], hidden)) == 0


def train_flags(folder, model):
    return (
        "retriever",
        "train",
        "--data_path",
        folder,
        "--model_name",
        model,
        "--output_path",
        folder / "out",
        "--local",
    )


def test_training_lowers_the_loss_and_keeps_the_best_epoch_not_the_last(cli, folder, tiny, monkeypatch):
    evaluate, scores, vectors = Training._evaluate, iter([10, 20, 90, 30, 40, 50]), []

    def scripted(self):
        vectors.append(self._encoder.questions(["tide"]))
        return next(scores), evaluate(self)[1]

    monkeypatch.setattr(Training, "_evaluate", scripted)
    code, out, err = cli(*train_flags(folder, tiny), "--learning_rate", 3e-3, "--json")
    report = json.loads(out)
    assert (code, report["best_epoch"]) == (0, 2), err
    assert report["epochs"][-1]["loss"] < report["epochs"][1]["loss"] / 2
    saved = Encoder(str(folder / "out")).questions(["tide"])
    assert [np.allclose(saved, each, atol=1e-5) for each in vectors] == [False, False, True, False, False, False]

    flags = "--queries", folder, "--retrieval_model_path", folder / "out", "--ranking", "dense", "--json"
    measured = json.loads(cli("retriever", "eval", *flags)[1])
    assert measured["document_text"] == "plain"
    assert measured["subsets"]["test"]["retriever"] == report["subsets"]["test"]["trained"]
    assert report["subsets"]["unseen_tools"]["queries"] == 1


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("qrels.train.tsv", "1\t0\t99\t1", "qrels.train.tsv: line 6: corpus.tsv has no document 99"),
        ("qrels.test.tsv", "77\t0\t1\t1", "test.query.txt has no query 77"),
        ("train.query.txt", "1\tAnother text", "query 1 had another text before"),
        ("train.query.txt", "9\tUnjudged", "names no relevant API for query 9"),
        ("out/kept", "", "the folder is not empty"),
    ],
)
def test_a_bad_training_folder_gets_one_line(refused, folder, tiny, name, line, message):
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("a") as stream:
        stream.write(line)
    assert message in refused(*train_flags(folder, tiny))


def test_bad_flags_get_one_line(refused, folder, tiny, tmp_path):
    assert "num_epochs: Input should be greater" in refused(*train_flags(folder, tiny), "--num_epochs", 0)
    assert "reads at most 512 tokens" in refused(*train_flags(folder, tiny), "--max_seq_length", 513)
    flags = "--query_file", tmp_path / "all.json", "--index_file", write_json(tmp_path / "none.json", [70])
    assert "the test set is empty" in refused("retriever", "prepare", *flags, "--output_dir", tmp_path)
