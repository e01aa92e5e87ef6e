import importlib.metadata
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from engine.core.errors import InputError
from engine.retrieval import index as store
from engine.retrieval import index as vectors
from engine.retrieval.index import IndexStore, VectorIndex
from tests.support.apis import APIS, write_json


class Watched:
    """A store whose vector for a text is its length and its first letter."""

    def __init__(self, folder, model="model"):
        self.notes, self.asked = [], []
        self.store = IndexStore(str(folder), model, self.notes.append)

    def __call__(self, *texts):
        self.asked.clear()
        vectors, fresh, path = self.store.embedded(texts, lambda new: self.asked.extend(new) or self.vectors(new))
        result = SimpleNamespace(vectors=vectors, fresh=fresh, path=path)
        assert (result.vectors == self.vectors(texts)).all()
        return result

    @staticmethod
    def vectors(texts):
        return np.array([[len(text), ord(text[0])] for text in texts], np.float32)


def test_only_new_and_changed_texts_are_embedded(tmp_path):
    index = Watched(tmp_path)
    first = index("ant", "bee", "ant")
    assert index.asked == ["ant", "bee"]
    assert (index("bee", "ant").path, index.asked) == (first.path, [])
    assert index("cat", "bees", "ant").path != first.path
    assert (index.asked, index.notes) == (["cat", "bees"], [])
    assert Watched(tmp_path, "another model")("ant", "bee").fresh == 2


def test_an_index_that_is_cut_off_or_changed_anywhere_gives_the_right_vectors(tmp_path):
    index = Watched(tmp_path)
    path = Path(index("ant", "bee").path)
    whole = path.read_bytes()
    for end in range(0, len(whole), 37):
        path.write_bytes(whole[:end])
        assert index("ant", "bee").fresh == 2
        assert "cut off" in index.notes.pop() and index("ant", "bee").fresh == 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        index("ant", "bee")
    assert len(index.notes) > 100


def test_an_index_of_another_version_or_model_is_made_again(tmp_path, monkeypatch):
    index = Watched(tmp_path)
    path = Path(index("ant").path)
    path.write_bytes(Path(Watched(tmp_path, "another model")("ant").path).read_bytes())
    assert index("ant").fresh == 1 and "another model made it" in index.notes[0]
    monkeypatch.setattr(store, "VERSION", 2)
    assert index("ant").fresh == 1 and "version 1, not 2" in index.notes[1]


def test_old_indexes_make_way_and_other_files_stay(tmp_path):
    index = Watched(tmp_path)
    folder = Path(index("first").path).parent
    (folder / "mine.npz").write_text("not an index")
    for number in range(store.KEPT_FOR_A_MODEL + 3):
        index(f"text {number}")
    assert len(list(folder.glob("*.npz"))) == store.KEPT_FOR_A_MODEL + 1 and not index.notes


def test_a_folder_that_cannot_be_written_stops_index_but_not_search(cli, corpus):
    flags = "--corpus", corpus, "--index_dir", corpus / "below", "--local"
    code, out, err = cli("retriever", "search", "tide", *flags)
    assert (code, len(json.loads(out)["hits"])) == (0, 5) and "the index is not saved" in err
    assert cli("retriever", "index", *flags)[0] == 2


def test_the_command_embeds_only_what_a_second_source_adds(cli, tmp_path, tiny):
    def embedded(*flags):
        return json.loads(cli("retriever", "index", "--local", *flags)[1])["embedded"]

    first, second = write_json(tmp_path / "a.json", APIS[:6]), write_json(tmp_path / "b.json", APIS[5:])
    assert [embedded("--corpus", *files) for files in ([first], [second, first], [first, second])] == [6, 3, 0]
    assert embedded("--corpus", first, "--retrieval_model_path", tiny) == 6


@pytest.mark.parametrize("width", [64, 33])
def test_approximate_search_keeps_the_exact_top_five(width, monkeypatch):
    monkeypatch.setattr(vectors, "MAX_EXACT", 1000)
    points = np.random.default_rng(0).standard_normal((20_050, width), np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    questions, index = points[:50], VectorIndex(points[50:])
    exact = np.argsort(-questions @ points[50:].T)[:, :5]
    assert not index.exact and (VectorIndex(points[50:], exact=True).nearest(questions, 5) == exact).all()
    assert np.mean([len(np.intersect1d(*pair)) for pair in zip(index.nearest(questions, 5), exact, strict=True)]) > 4.75
    assert sorted(index.nearest(questions[:1], 10**6)[0]) == list(range(20_000))


def test_two_builds_of_faiss_are_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"faiss": ["faiss-cpu", "faiss-gpu"]})
    with pytest.raises(InputError, match="pip uninstall faiss-cpu faiss-gpu"):
        vectors.load_faiss.__wrapped__()
