import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from engine import evaluate, infer
from engine.core.errors import InputError
from engine.core.model import Usage
from engine.core.trajectory import Trajectory
from engine.inference.reading import StoredRun
from engine.reinforcement.output import RlFolder
from engine.toolbench.importer import import_answer
from engine.web.options import Address
from engine.web.viewer import Finished, build_viewer
from tests.support.browser import chromium, opened, overflows, shown
from tests.support.harbour import serving
from tests.support.processes import wait_until
from tests.support.scripted import answer
from tests.support.serving import MARKUP, Guide, command, echo, tide

DASH = "\N{EN DASH}"
WRONG = {
    "query": "detour markup",
    "expected": "noon",
    "expected_calls": [{"name": "tide", "arguments": {"port": "Oban"}}],
}
QUERIES = [{"query": "hello", "expected": "hello"}, WRONG, {"query": "outage"}]


class Uncounted(Guide):
    async def complete(self, request):
        return replace(await super().complete(request), usage=Usage())


class Terse:
    async def complete(self, request):
        return answer("No.")


def run(folder, queries=QUERIES, **more):
    settings = {"backbone_model": Guide, "tools": [echo, tide], "method": "DFS_woFilter_w2"} | more
    infer(queries, output_answer_file=folder, local=True, disable_tqdm=True, **settings)
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(folder / "a-tree")
    run(folder / "b-chain", method="CoT@1", backbone_model=Uncounted)
    run(folder / "c-other", [{"query": "another task", "expected": "another task"}])
    return folder


@contextmanager
def viewing(browser, *places, fragment=""):
    with (
        serving(build_viewer(Finished(list(map(str, places))), Address())) as url,
        opened(browser, url + fragment) as page,
    ):
        yield page


def test_a_folder_of_runs_shows_each_with_its_own_questions_verdicts_and_failures(browser, runs, tmp_path):
    with command(tmp_path, "view", runs) as client, opened(browser, client.base_url) as page:
        outcomes = ["solved", "solved", "wrong", "gave up", "failed to run", "failed to run"]
        expect(page.locator("#queries .outcome")).to_have_text(outcomes)
        expect(page.locator("#queries .outcome.apart")).to_have_count(2)
        expect(page.locator("#count")).to_have_text("3 of 3 queries · 1 failed to run")
        expect(shown(page, "Tokens")).to_have_text(["24", DASH])
        page.locator("#queries button").first.press("ArrowDown")
        expect(page.locator(".explorer h2")).to_have_text(["A: a-tree wrong", "B: b-chain gave up"])
        wrong = page.locator(".explorer").first
        for title, text in {
            "Expected answer": "noon",
            "Given answer": MARKUP,
            "Reason": "The answer does not state noon.",
            "Expected calls": "Oban",
            "Calls made": "markup",
        }.items():
            expect(shown(wrong, title)).to_contain_text(text)
        assert page.locator("main img, main script").count() == 0
        page.keyboard.press("ArrowDown")
        expect(page.locator("#query")).to_have_text("outage")
        expect(shown(page, "Cause").first).to_contain_text("the endpoint refused")
        expect(shown(page, "No verdict").first).to_contain_text("This query failed to run")

        page.get_by_label("Run B").select_option("c-other")
        expect(page.locator("#queries button")).to_have_count(4)
        expect(page.locator(".explorer h2")).to_have_text(["A: a-tree solved"])
        page.locator("#queries button").last.click()
        expect(page.locator("#query .text")).to_have_text("another task")
        expect(page.locator(".explorer h2")).to_have_text(["B: c-other solved"])
        assert client.get("/queries/3").status_code == 404


def test_the_list_sorts_and_the_address_holds_the_run_the_query_and_the_filters(browser, runs):
    with viewing(browser, runs) as page:
        ids, question = page.locator(".row-text small"), page.locator("#query .text")
        for order in ("steps", "tokens"):
            page.get_by_label("Sort by").select_option(order)
            expect(ids).to_have_text(["1", "0", "2"])
        page.get_by_label("Run B").select_option("(none)")
        page.get_by_label("Sort by").select_option("time")
        seconds = [json.loads((runs / f"a-tree/trajectories/{key}.json").read_text())["seconds"] for key in "01"]
        expect(ids).to_have_text(["0", "1", "2"] if seconds[0] >= seconds[1] else ["1", "0", "2"])
        page.get_by_label("Run A").select_option("b-chain")
        page.locator("#queries button", has_text="hello").click()
        page.locator("[name=outcome]").select_option("gave up")
        page.reload()
        expect(ids).to_have_text(["1"])
        expect(page.locator(".explorer h2")).to_have_text(["b-chain gave up"])
        page.go_back()
        expect(question).to_have_text("hello")
        expect(ids).to_have_count(3)
        expect(page.get_by_label("Sort by")).to_have_value("time")

        page.goto(page.url.partition("#")[0] + "#run=gone&query=77")
        expect(page.locator("#notice")).to_have_text(
            "There is no run “gone” here. There is no query “77” in a-tree or b-chain."
        )
        expect(page.locator(".explorer")).to_have_count(0)
        page.locator("#queries button").first.click()
        expect(page.locator("#notice")).to_be_hidden()


def test_a_failed_query_with_a_system_text_is_paired_with_its_answer(browser, tmp_path):
    queries = [{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "outage"}]}]
    places = run(tmp_path / "a", queries), run(tmp_path / "b", queries, backbone_model=Terse)
    with viewing(browser, *places) as page:
        expect(page.locator(".explorer h2")).to_have_text(["A: a failed to run", "B: b answered"])
        expect(page.locator("#query .text")).to_have_text("system: Be brief. user: outage")
        page.get_by_role("button", name="tide").click()
        expect(page.locator(".tool-about")).to_contain_text("tide(port)")


def catch_up(page, outcomes):
    """A slow reading puts the next one off for up to 30 seconds."""
    listed = page.locator("#queries .outcome")
    wait_until(lambda: page.clock.fast_forward(30_000) or listed.all_text_contents() == outcomes, pause=0.5)


def test_it_follows_a_run_on_s3_as_it_grows_and_is_run_again(browser, s3):
    place = run("s3://bucket/run", QUERIES[:2], limit=1)
    with viewing(browser, place) as page:
        expect(page.locator("#queries .outcome")).to_have_text(["solved"])
        run(place, QUERIES[:2])
        catch_up(page, ["solved", "wrong"])
        run(place, [{"query": "lost", "expected": "hello"}], overwrite=True)
        catch_up(page, ["gave up"])
        expect(page.locator(".explorer h2")).to_have_text("run gave up")
        expect(page.locator(".map-node b")).to_have_text(["Give up"])


def test_only_the_files_that_changed_are_read_again(runs, tmp_path, monkeypatch):
    finished, read, original = (
        Finished([str(shutil.copytree(runs / "a-tree", tmp_path / "run"))]),
        [],
        StoredRun.trajectory,
    )
    monkeypatch.setattr(StoredRun, "trajectory", lambda run, key: read.append(key) or original(run, key))
    before = finished.index()
    assert not read
    shutil.copy(runs / "c-other/trajectories/0.json", tmp_path / "run/trajectories")
    assert finished.index()["version"] != before["version"] and read == ["0"]


def test_the_report_of_these_runs_sets_a_failure_apart_and_cuts_no_text(browser, runs, tmp_path):
    long = run(tmp_path / "long", [{"query": "word " * 1000 + "end", "expected": "end"}], max_observation_length=9000)
    results = evaluate([runs / "a-tree", runs / "b-chain", long], output=tmp_path / "report", local=True)
    assert results.comparisons[1].sentence.endswith("cannot be compared, because they were given different queries.")
    with opened(browser, (tmp_path / "report/report.html").as_uri()) as page:
        expect(page.locator("#cost tr", has_text="b-chain").locator("td").first).to_have_text(DASH)
        failed = page.locator("#attempts button:has(.apart)", has_text="failed to run")
        expect(failed.locator(".query")).to_have_text(["outage"] * 2)
        page.locator("#attempts button", has_text="b-chain").first.click()
        expect(shown(page, "Tokens")).to_have_text(DASH)
        page.locator(".sibling", has_text="long").click()
        expect(shown(page, "Expected answer")).to_have_text("end")
        expect(page.locator(".tree-result .markdown")).to_have_text("word " * 1000 + "end")


def test_the_scores_of_sample_trees_are_shown(browser, runs, tmp_path):
    tree = Trajectory.decode(json.loads(Path(runs, "a-tree/trajectories/1.json").read_text()))
    for node, score in zip(tree.nodes[1:], [0, None, 2 / 3, 1], strict=True):
        node.score = score
    RlFolder(str(tmp_path)).save_samples(1, [tree])
    with viewing(browser, tmp_path / "samples/step-1") as page:
        expect(page.locator(".map-node small")).to_have_text(["0.00", "0.67", "1.00"])
        expect(page.locator(".chosen > .tree-cost").first).to_contain_text("score 0.67")


def test_the_largest_real_tree_is_shown_whole(browser, shared):
    files = (shared / "data").glob("*/answer/**/*_w2.json")
    trees = {path: import_answer(json.loads(path.read_text())).rows(None) for path in files}
    path = max(trees, key=lambda path: len(trees[path]))
    calls = [entry for entry in trees[path] if entry.name]
    with viewing(browser, path.parent, fragment="/#sort=steps") as page:
        expect(page.locator(".tree-head b")).to_have_count(len(calls))
        ends = set(page.locator(".tree-end").all_text_contents())
        assert ends == {"The model gave up on this branch.", "This branch reached the limit on its depth or its steps."}
        page.get_by_role("button", name="Raw text").click()
        assert {entry.observation for entry in calls} <= set(page.locator(".tree-result pre").all_text_contents())
        page.locator(".map-node.dead-end").last.click()
        expect(page.locator(".tree-step[aria-current]")).to_be_in_viewport()
        page.set_viewport_size({"width": 375, "height": 700})
        assert not overflows(page)


def test_a_converted_answer_ends_in_a_winner(browser, shared):
    with viewing(browser, shared / "data/stabletoolbench/converted/virtual_chatgpt_dfs") as page:
        expect(page.locator(".map-node.chosen.answer b")).to_have_text("Answer")
        expect(page.locator(".dead-end, .tree-end")).to_have_count(0)


def test_upstreams_folders_files_and_converted_answers_all_open(shared, tmp_path):
    data = shared / "data"
    (subsets,) = Finished([str(data / "toolbench/answer")]).index()["runs"]
    assert len(subsets["queries"]) == len(list(data.glob("toolbench/answer/*/*.json")))
    pair = Finished([str(data / f"stabletoolbench/{kind}/virtual_chatgpt_dfs") for kind in ("answer", "converted")])
    for query in pair.index()["runs"][0]["queries"]:
        whole, converted = pair.attempts(query["id"], subsets=[query["subset"]] * 2)
        assert whole["answer"] == converted["answer"] and whole["steps"] and converted["steps"]
    file = shutil.copy(data / "toolbench/answer/G1_answer/57_ChatGPT_DFS_woFilter_w2.json", tmp_path / "saved.json")
    assert Finished([str(file)]).attempts("saved") == Finished([str(data / "toolbench/answer/G1_answer")]).attempts(
        "57"
    )
    file.write_text('{"answer_generation": 3}')
    with pytest.raises(InputError, match=r"saved\.json: not an answer file"):
        Finished([str(file)])
