"""An outage is never a score, a comparison is over what both runs attempted, and a verdict is its own judge's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.evaluation import stats
from tests.evaluation.scripted import save_run, verdict
from tests.support import scripted
from tests.support.store import BUCKET


def run(folder, texts, **settings):
    """The model answers with each text, which is right, or meets an outage where that is `fail`."""
    queries = [{"query": text, "expected": text} for text in texts]
    settings |= {"backbone_model": scripted.Obedient, "tools": [scripted.tide], "local": True}
    engine.infer(queries, output_answer_file=folder, **settings)
    return folder


@pytest.mark.parametrize("ending", ["json", "csv"])
def test_score_says_what_evaluate_says_of_outages(judged, score, tmp_path, ending):
    results = judged(None, run(tmp_path / "a", ["yes"] * 3 + ["fail"] * 7))
    (tmp_path / "ids.json").write_text(json.dumps(dict.fromkeys(range(10), 0)))
    scores = score(tmp_path / f"out/pass_rate/a/all_a.{ending}", "--test_ids", tmp_path / "ids.json")
    assert results.rows[0].overall.pass_rate is scores["pass_rate"] is scores["sopr"] is None and scores["solved"] == 3


def test_a_comparison_leaves_out_what_one_run_did_not_attempt(cli, tmp_path):
    runs = run(tmp_path / "a", ["yes"] * 300), run(tmp_path / "b", ["yes"] * 300, limit=270)
    _, out, err = cli("evaluate", *runs, "--output", tmp_path / "out", "--local", "--json")
    (compared,), (_, row) = json.loads(out)["comparisons"], json.loads(out)["rows"]
    assert (compared["queries"], compared["difference"]["value"], compared["p_value"], compared["losses"]) == (
        270,
        0,
        1,
        0,
    )
    assert (compared["left_out"], row["overall"]["win_rate"]["value"]) == (30, 50) and "30 queries left out" in err


def test_every_rate_of_a_run_with_outages_is_marked_as_a_floor(cli, tmp_path):
    def suite(broken):
        cases = [engine.Case("fail" if n < broken else f"yes {n}", f"yes {n}", setup={"n": n}) for n in range(20)]
        return engine.Suite(draw=lambda dice, split: cases, environment=lambda case: scripted.tide)

    class Wrong:
        async def complete(self, request):
            return scripted.answer("no")

    engine.infer(task=suite(4), backbone_model=Wrong, output_answer_file=tmp_path / "a", local=True)
    engine.infer(task=suite(4), backbone_model=scripted.Obedient, output_answer_file=tmp_path / "b", local=True)
    _, out, _ = cli("evaluate", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "out", "--local")
    lines = [line for line in out.splitlines() if line.split()[:1] in (["sowr"], ["exact_answer"])]
    assert len(lines) == 2 and all("≥ 80.0" in line for line in lines)
    assert ">80.0<" not in (tmp_path / "out/report.html").read_text()


def test_five_wins_in_forty_are_no_proof_by_the_test_or_by_the_interval():
    changes = [[1] * 5 + [0] * 35]
    assert stats.paired_p_value(changes) == 0.0625 and stats.difference(changes).low < 0


@given(st.lists(st.lists(st.sampled_from([-1, -0.5, 0, 0, 1, 1, 1]), min_size=1, max_size=60), min_size=1, max_size=3))
def test_the_interval_and_the_test_agree(changes):
    gain = stats.difference(changes)
    assert (gain.low > 0 or gain.high < 0) == (
        stats.paired_p_value(changes) < 0.05
    ) and gain.low <= gain.value <= gain.high


def test_a_judge_of_the_same_name_at_another_endpoint_is_asked(judged, serve, tmp_path):
    folder = save_run(tmp_path / "m", ["x"])
    first, second, moved = (
        serve(lambda body, said=said: verdict(body, said)) for said in ("Solved", "Unsolved", "Unsure")
    )
    assert [judged(server, folder).queries[0].outcome for server in (first, second, first)] == [
        "solved",
        "unsolved",
        "solved",
    ]
    assert len(first.bodies) == 1 and judged(moved, folder, unchanged="endpoint").judging.asked == 0


def test_pass_rates_are_read_from_a_uri_whose_key_is_never_shown(judged, cli, serve, s3, tmp_path):
    folder = save_run(tmp_path / "m", ["x"])
    judged(serve(lambda body: verdict(body, "Solved")), folder, output=f"{BUCKET}/first")
    for place, status in (("first/pass_rate", 0), ("absent", 2)):
        flags = "--pass_rate_result_path", f"s3://id:hush-hush@bucket/{place}", "--output", tmp_path / "out", "--local"
        code, out, err = cli("evaluate", folder, *flags)
        assert code == status and "hush" not in out + err, err
