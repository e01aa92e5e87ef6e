import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from engine import infer
from engine.core.errors import InputError
from engine.core.trajectory import Trajectory
from engine.reinforcement.output import RlFolder
from engine.toolbench.importer import import_answer
from engine.web.options import Address
from engine.web.viewer import Finished, build_viewer
from tests.support.browser import chromium
from tests.support.harbour import serving
from tests.support.processes import wait_until
from tests.support.serving import MARKUP, Guide, command, echo, metric, service, tide

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client():
    with service() as client:
        yield client


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    queries = [{"query": "detour markup"}, {"query": "hello", "expected": "hello"}, {"query": "outage"}]
    for name, method in [("tree", "DFS_woFilter_w2"), ("chain", "CoT@1")]:
        settings = {"backbone_model": Guide, "tools": [echo, tide], "local": True, "disable_tqdm": True}
        infer(queries, output_answer_file=folder / name, method=method, **settings)
    return [str(folder / "tree"), str(folder / "chain")]


@contextmanager
def opened(browser, url, width=1400, **options):
    """A page that must raise no error, and ask no other address for anything."""
    page, faults = browser.new_page(viewport={"width": width, "height": 850}, **options), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(str(url).removesuffix("/docs")) or faults.append(request))
    page.goto(str(url))
    yield page
    page.close()
    assert not faults


def ask(page, text):
    expect(page.locator("#method option").first).to_be_attached()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def assert_markup_stayed_text(page):
    expect(page.locator(".tree-chosen .tree-result").first).to_contain_text("<script>document.title=2</script>")
    assert page.locator("main img, main script").count() == 0 and page.title().startswith("Toolgrove")


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_chat_by_keyboard_shows_the_dead_end_the_path_and_markup_as_text(browser, client):
    with opened(browser, client.base_url) as page:
        ask(page, "detour markup")
        expect(page.locator(".reply")).to_have_text(MARKUP)
        expect(page.locator(".map-node.chosen b")).to_have_text(["tide", "Answer"])
        expect(page.locator(".map-node.dead-end b")).to_have_text(["Give up"])
        expect(page.locator(".tool")).to_have_text(["echo", "tide"])
        expect(page.locator(".tree-chosen small").first).to_contain_text("10 tokens in (4 cached) · 2 out")
        assert_markup_stayed_text(page)
        expect(page.get_by_text("This leads nowhere.", exact=True).last).to_be_hidden()
        for _ in range(12):
            if not page.locator(".map-node:focus").count():
                page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".tree [aria-current]")).to_contain_text("This leads nowhere.")
        expect(page.locator(".tree [aria-current]")).to_be_visible()

        page.select_option("#method", "CoT@1")
        page.focus("#text")
        with page.expect_request("**/search/stream") as sent:
            ask(page, "lost")
        (turn,) = sent.value.post_data_json["history"]
        assert (turn["text"], turn["answer"]) == ("detour markup", MARKUP)
        assert [(step["name"], step["arguments"]) for step in turn["steps"]] == [("tide", '{"port": "markup"}')]
        assert sent.value.post_data_json["method"] == "CoT@1"
        expect(page.locator(".reply").last).to_contain_text("No answer.")
        page.locator(".reply").first.click()
        expect(page.locator(".map-node")).to_have_count(4)


def test_the_tree_grows_live_and_stop_cancels_the_search(browser, client):
    with opened(browser, client.base_url, 375) as page:
        ask(page, "hang " + "x" * 200)
        expect(page.locator(".map-node b")).to_have_text(["echo", "Thinking…"])
        assert not overflows(page)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".reply")).to_have_text("Stopped.")
        wait_until(lambda: metric(client, 'searches_total{stop="cancelled"}') == 1, 30)
        page.focus("#text")
        ask(page, "outage")
        expect(page.locator(".reply").last).to_have_text("Error: the endpoint refused [key]")


def test_the_page_asks_for_the_token_and_follows_the_theme(browser):
    token = "a-token-of-enough-length"
    with service(token=token) as client, opened(browser, client.base_url, color_scheme="dark") as page:
        for attempt, label in [("wrong", "needs a token"), (token, "not accepted")]:
            page.get_by_label(label).fill(attempt)
            page.keyboard.press("Enter")
        ask(page, "hello")
        expect(page.locator(".reply")).to_have_text("hello")
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 23)")
        page.get_by_role("button", name="Light theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 245)")


def test_a_page_at_another_address_cannot_start_a_search(browser, client, runs):
    before = metric(client, 'errors_total{status="403"}'), metric(client, "prompt_tokens_total")
    with serving(build_viewer(Finished(runs), Address())) as other:
        page = browser.new_page(bypass_csp=True)
        page.goto(other)
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: JSON.stringify({text: 'hi'})}).catch(String)"
        page.evaluate(send, f"{client.base_url}/stream")
        page.close()
    assert (metric(client, 'errors_total{status="403"}') - 1, metric(client, "prompt_tokens_total")) == before


def test_the_docs_list_every_route(browser, client):
    paths = client.get("/openapi.json").json()["paths"]
    with opened(browser, f"{client.base_url}/docs") as page:
        expect(page.locator("#Question")).to_contain_text("≤ 50")
        assert set(page.locator("h4 code").all_inner_texts()) == set(paths)


def test_the_viewer_filters_two_runs_side_by_side(browser, runs, tmp_path):
    with command(tmp_path, "view", *runs) as client, opened(browser, client.base_url) as page:
        expect(page.locator("#queries .outcome")).to_have_text(
            ["answered", "gave up", *["solved"] * 2, *["failed"] * 2]
        )
        expect(page.locator(".explorer h2")).to_have_text(["A: tree answered", "B: chain gave up"])
        assert [each.locator(".map-node").count() for each in page.locator(".explorer").all()] == [4, 2]
        assert_markup_stayed_text(page)
        page.locator("#queries button").first.press("ArrowDown")
        expect(page.locator("#query")).to_have_text("hello")
        page.get_by_label("A: Outcome").select_option("failed")
        expect(page.locator("#count")).to_have_text("1 of 3 queries")
        expect(page.locator(".explorer-note").first).to_contain_text("the endpoint refused")
        assert client.get("/queries/3").status_code == 404


def test_the_viewer_shows_the_scores_of_sample_trees(browser, runs, tmp_path):
    tree = Trajectory.decode(json.loads(Path(runs[0], "trajectories/0.json").read_text()))
    for node, score in zip(tree.nodes[1:], [0, None, 2 / 3, 1], strict=True):
        node.score = score
    RlFolder(str(tmp_path)).save_samples(1, [tree])
    finished = Finished([str(tmp_path / "samples/step-1")])
    with serving(build_viewer(finished, Address())) as url, opened(browser, url) as page:
        expect(page.locator(".map-node small")).to_have_text(["0.00", "0.67", "1.00"])
        expect(page.locator(".tree-chosen small").first).to_contain_text("score 0.67")


def test_the_viewer_shows_the_largest_real_tree_whole(browser, shared):
    files = (shared / "data").glob("*/answer/**/*_w2.json")
    trees = {path: import_answer(json.loads(path.read_text())).rows(None) for path in files}
    path = max(trees, key=lambda path: len(trees[path]))
    calls = [entry for entry in trees[path] if entry.name]
    longest = max((entry.observation or "" for entry in calls), key=len)
    with (
        serving(build_viewer(Finished([str(path.parent)]), Address())) as url,
        opened(browser, url) as page,
    ):
        page.get_by_label("Search", exact=True).fill(path.name.partition("_")[0] + " ")
        page.locator("#queries button").first.click()
        expect(page.locator(".tree-head b")).to_have_count(len(calls))
        assert longest in page.locator(".tree-result").all_text_contents()
        page.locator(".map-node.dead-end").last.click()
        expect(page.locator(".tree [aria-current]")).to_be_in_viewport()
        page.set_viewport_size({"width": 375, "height": 700})
        assert not overflows(page)


def test_upstreams_folders_files_and_converted_answers_all_open(shared, tmp_path):
    data = shared / "data"
    subsets = Finished([str(data / "toolbench/answer")]).index()["queries"]
    assert len(subsets) == len(list(data.glob("toolbench/answer/*/*.json")))
    pair = Finished([str(data / f"stabletoolbench/{kind}/virtual_chatgpt_dfs") for kind in ("answer", "converted")])
    for row in range(len(pair)):
        whole, converted = pair.attempts(row)
        assert whole["answer"] == converted["answer"] and whole["steps"] and converted["steps"]
        assert any(step["chosen"] for step in whole["steps"]) == (whole["answer"] is not None)
    file = shutil.copy(data / "toolbench/answer/G1_answer/57_ChatGPT_DFS_woFilter_w2.json", tmp_path / "saved.json")
    assert Finished([str(file)]).attempts(0) == Finished([str(data / "toolbench/answer/G1_answer")]).attempts(2)
    file.write_text('{"answer_generation": 3}')
    with pytest.raises(InputError, match=r"saved\.json: not an answer file"):
        Finished([str(file)])
