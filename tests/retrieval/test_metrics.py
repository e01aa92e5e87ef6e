import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from engine.retrieval.metrics import estimate, measure, ndcg
from tests.support.apis import APIS, queries, write_json


# The gains at ranks 1 to 5 are 1, 0.6309, 0.5, 0.4307 and 0.3869.
@pytest.mark.parametrize(
    ("ranked", "relevant", "k", "expected"),
    [
        ("AXY", "AB", 3, 1 / 1.6309),
        ("AXY", "AB", 1, 1),
        ("XAB", "AB", 3, (0.6309 + 0.5) / 1.6309),
        ("XYZWA", "A", 5, 0.3869),
        ("XYZWA", "A", 3, 0),
        ("ABC", "ABCDEF", 3, 1),
        ("A", "ABC", 5, 1 / 2.1309),
        ("AAX", "AB", 3, 1 / 1.6309),
        ("AX", "AA", 3, 1),
        ("", "A", 5, 0),
    ],
)
def test_ndcg_of_worked_cases(ranked, relevant, k, expected):
    assert ndcg(list(ranked), list(relevant), k) == pytest.approx(expected, abs=1e-4)


def test_the_shared_case(shared):
    case = r"relevant `\{(.+)\}`, ranked `\[(.+)\]` \| NDCG@(\d) = ([\d.]+)"
    relevant, ranked, k, expected = re.search(case, (shared / "cases/README.md").read_text()).groups()
    assert round(ndcg(ranked.split(","), relevant.split(","), int(k)), 4) == float(expected)


@given(st.permutations(range(8)), st.sets(st.integers(0, 7), min_size=1), st.integers(1, 8))
def test_ndcg_is_scikit_learns(ranked, relevant, k):
    expected = ndcg_score([[item in relevant for item in ranked]], [range(8, 0, -1)], k=k)
    assert ndcg(ranked, relevant, k) == pytest.approx(expected)


def test_recall_and_completeness():
    at_three, at_four = (measure("AXYB", "AB", k) for k in (3, 4))
    assert (at_three["recall@3"], at_three["complete@3"]) == (0.5, 0)
    assert (at_four["recall@4"], at_four["complete@4"]) == (1, 1)


def test_an_interval_is_as_wide_as_the_normal_one():
    figure = estimate([0, 1] * 200)
    assert figure == pytest.approx({"value": 50, "low": 50 - 1.96 * 2.5, "high": 50 + 1.96 * 2.5}, abs=0.6)
    assert estimate([1]) == {"value": 100, "low": None, "high": None}


def test_a_relevant_api_that_the_corpus_lacks_counts_as_missed(cli, tmp_path):
    corpus = write_json(tmp_path / "corpus.json", APIS[2:3])
    file = write_json(tmp_path / "trips.json", queries()[1:2])
    code, out, err = cli("retriever", "eval", "--corpus", corpus, "--queries", file, "--json")
    subset = json.loads(out)["subsets"]["trips"]
    assert (code, subset["retriever"]["ndcg@3"]["value"], subset["bm25"]["recall@5"]["value"]) == (0, 61.31, 50)
    assert "1 relevant API(s) are not in the corpus" in err
    assert re.search(
        r"retriever +100.0 +61.3 +61.3 +50.0 +0.0", cli("retriever", "eval", "--corpus", corpus, "--queries", file)[1]
    )


def test_a_query_without_relevant_apis_is_refused(refused, tmp_path):
    file = write_json(tmp_path / "q.json", [queries()[0] | {"relevant APIs": []}])
    assert "q.json: query 1: relevant APIs" in refused("retriever", "eval", "--queries", file)


def test_on_real_queries_the_default_beats_bm25_by_ten_points(cli, shared, tmp_path):
    every = json.loads((shared / "data/stabletoolbench/queries/G2_instruction.json").read_text())
    code, out, err = cli("retriever", "eval", "--queries", write_json(tmp_path / "half.json", every[::2]), "--json")
    assert code == 0, err
    subset = json.loads(out)["subsets"]["half"]
    bm25, retriever = (subset[name]["ndcg@5"]["value"] for name in ("bm25", "retriever"))
    assert subset["queries"] == 53 and bm25 > 65 and retriever >= bm25 + 10


def test_several_files_are_measured_apart_and_together(cli, tmp_path):
    files = write_json(tmp_path / "a.json", queries()[:2]), write_json(tmp_path / "b.json", queries()[2:])
    subsets = json.loads(cli("retriever", "eval", "--queries", *files, "--json")[1])["subsets"]
    assert {name: subset["queries"] for name, subset in subsets.items()} == {"a": 2, "b": 4, "all": 6}
