import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from engine.core.trajectory import TreeRow
from engine.evaluation.page.document import render
from engine.evaluation.results import Rate, Results, Row, Score, Tally
from tests.support.browser import chromium
from tests.support.reports import attempt, results

MARKUP = "</script><img src=x onerror=alert(1)><b class=\"injected\">&amp; '{{ 7*7 }}' <!--<script>"
IMPORTED = Row(name="published", judge="theirs", overall=Score(win_rate=Rate(70.4)), subsets={}, imported=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report from its file. The page must ask for nothing else, and log no error."""
    pages, faults = [], []

    def start(shown, fragment="", **options):
        path = tmp_path / "report.html"
        path.write_text(render(shown), encoding="utf-8")
        page = browser.new_page(**options)
        pages.append(page)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))
        page.goto(path.as_uri() + fragment)
        return page

    start.faults = faults
    yield start
    for page in pages:
        page.close()
    assert not faults


def names(page):
    return page.locator("#leaderboard tbody bdi").all_inner_texts()


def test_the_leaderboard_sorts_numbers_by_keyboard_with_unknowns_last(show):
    shown = results()
    page = show(replace(shown, rows=(*shown.rows, IMPORTED)))
    assert names(page) == ["tree", "retries", "chain", "published"]
    cells = page.locator("#leaderboard td:nth-child(2)").all_inner_texts()
    assert [cells[0].split("\n")[-2:], cells[3].strip()] == [["70.0", "52.1 to 83.3"], "\N{EN DASH}"]

    page.locator("#leaderboard").get_by_role("button", name="Solved").press("Enter")
    assert names(page) == ["tree", "retries", "chain", "published"]
    page.keyboard.press("Space")
    assert names(page) == ["chain", "retries", "tree", "published"]
    expect(page.locator("#leaderboard th[aria-sort=ascending]")).to_have_text("Solved")
    page.locator("#cost").get_by_role("button", name="Tokens").click()
    assert page.locator("#cost td:nth-child(2)").all_inner_texts() == ["100,000", "21,000", "9,000"]


def test_the_charts_draw_the_values(show):
    page = show(results())
    view = page.locator(".view:visible")
    track, bar = (rect.bounding_box()["width"] for rect in view.locator(".bar").first.locator("rect").all())
    assert bar / track == pytest.approx(0.8, abs=0.01)
    assert view.locator(".shape path").first.get_attribute("d") == "M0.0,-80.0 60.6,35.0 -52.0,30.0Z"
    view.get_by_role("checkbox", name="tree").press("Space")
    assert view.locator(".shape:visible title").all_text_contents() == ["retries", "chain"]
    page.get_by_label("Metric").select_option("Win rate")
    assert set(view.locator(".bars .value").all_inner_texts()) == {"50.0"}

    point = page.locator(".point", has_text="retries").locator("circle")
    tick = page.locator(".plot text", has_text="100k")
    assert float(point.get_attribute("cx")[:-1]) == float(tick.get_attribute("x")[:-1])
    assert point.get_attribute("cy") == "50.00%"


def test_the_keyboard_leads_from_a_cause_to_a_querys_tree_and_back(show):
    page = show(results())
    page.locator("#failures figure", has_text="tree").get_by_role("button", name="Gave up").press("Enter")
    expect(page.locator("#count")).to_have_text("1 to 5 of 5 attempts")
    page.keyboard.press("Enter")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("says tree of near 9.")
    assert dialog.locator(".tree-result:visible").all_inner_texts() == ["high at noon"]
    expect(dialog.locator("summary")).to_have_text("Branch 1 of 2 tide · 2 steps · gave up")
    dialog.locator("summary").press("Enter")
    assert dialog.locator(".tree-result:visible").all_inner_texts() == ["no such port", "high at noon"]

    dialog.get_by_role("button", name="chain").press("Enter")
    expect(dialog).to_contain_text("says chain of near 9.")
    dialog.get_by_role("button", name="Next").press("Enter")
    expect(dialog).to_contain_text("says tree of far 7.")
    page.keyboard.press("Escape")
    expect(page.locator("#attempts button").first).to_be_focused()


def test_markup_is_shown_as_text_everywhere(show):
    shown = results({MARKUP: (5, 10), "other": (2, 20)}, subsets=(MARKUP, "b", "c"), size=1)
    step = TreeRow(id=0, parent=None, thought=MARKUP, name=MARKUP, arguments=MARKUP, observation=MARKUP, code=11)
    texts = dict.fromkeys(["query", "final_answer", "reason", "cause"], MARKUP)
    row = replace(shown.rows[0], judge=MARKUP, failures={MARKUP: 1})
    page = show(
        replace(
            shown,
            rows=(
                replace(row, overall=replace(row.overall, rates={MARKUP: Rate(1)}, means={MARKUP: 1})),
                shown.rows[1],
            ),
            warnings=(MARKUP, "half a pair: \ud800"),
            queries=(attempt(MARKUP, MARKUP, 0, False, tree=(step,), **texts), *shown.queries[1:]),
        )
    )
    assert names(page)[0] == page.locator(".warnings li").first.inner_text() == MARKUP
    page.locator("#failures button").first.click()
    expect(page.locator("#attempts .query")).to_have_text([MARKUP])
    page.locator("#attempts button").click()
    expect(page.locator("dialog :is(.clamp > .window, .tree-head b)")).to_have_text([MARKUP] * 7)
    assert page.locator("img, .injected").count() == 0


def test_the_policy_stops_markup_that_did_get_in(show, tmp_path):
    page, path = show(results()), tmp_path / "report.html"
    added = '<script>document.title = "ran"</script><p id="added" style="display: none">Added</p><main>'
    path.write_text(path.read_text("utf-8").replace("<main>", added), encoding="utf-8")
    page.reload()
    assert page.title() == "Toolgrove evaluation" and page.locator("#added").is_visible()
    assert len(show.faults) == 2 and all("Content Security Policy" in fault for fault in show.faults)
    show.faults.clear()


def test_thousands_of_attempts_are_listed_a_page_at_a_time(show):
    page = show(results(size=800), "#query=799&in=deep&of=retries")
    expect(page.get_by_role("dialog")).to_contain_text("says retries of deep 799.")
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Next page").click()
    expect(page.locator("#count")).to_have_text("21 to 40 of 7,200 attempts")
    assert page.locator("*").count() < 2000
    page.get_by_label("Search", exact=True).fill("DAY 798")
    page.locator("select[name=subset]").select_option("far")
    expect(page.locator("#attempts small")).to_contain_text(["chain · far · 798", "tree · far", "retries · far"])
    page.get_by_label("Search", exact=True).fill("low tide")
    expect(page.locator("#count")).to_have_text("No attempt matches.")


def contrast(*colours):
    def brightness(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.05 + sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    return max(map(brightness, colours)) / min(map(brightness, colours))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_narrow_screen_scrolls_only_down_and_stays_legible(show, scheme):
    shown = results({f"{number}-{'long' * 15}": (number, 3**number) for number in range(10)}, size=2)
    chain = tuple(
        TreeRow(id=index, parent=index - 1 if index else None, name="f", observation="x" * 600) for index in range(300)
    )
    shown = replace(shown, queries=(replace(shown.queries[0], tree=chain), *shown.queries[1:]))
    page = show(shown, viewport={"width": 340, "height": 700}, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    def colours(selector):
        read = "all => all.map(getComputedStyle).map(style => [style.color, style.backgroundColor])"
        return page.locator(selector).evaluate_all(read)

    (ink, paper), *_ = colours("body")
    assert (contrast(paper, "rgb(0, 0, 0)") < 2) == (scheme == "dark")
    pairs = [*colours("#leaderboard .badge"), (ink, paper), (colours(".lead")[0][0], paper)]
    assert min(contrast(*pair) for pair in pairs) >= 4.5
    page.locator("#attempts button").first.click()
    expect(page.locator(".tree-step")).to_have_count(300)
    assert page.locator("#attempt-body").evaluate("body => body.scrollWidth <= body.clientWidth")


def test_what_is_unknown_is_never_drawn_as_zero(show):
    shown = results()
    chain, tree, retries = shown.rows
    rows = (
        replace(chain, overall=Score(tally=Tally(judge_errors=30)), subsets={}),
        replace(tree, subsets={"near": tree.subsets["near"], "far": tree.subsets["far"]}),
        replace(retries, overall=replace(retries.overall, tally=Tally(solved=15, unsolved=13, failed=2))),
    )
    page = show(replace(shown, rows=rows, comparisons=(replace(shown.comparisons[0], undecided=1),)))
    assert page.locator("#leaderboard td:nth-child(3) .value").all_inner_texts()[:2] == ["≥ 50.0", "50.0"]
    assert page.locator("#leaderboard td:nth-child(2) .value").all_inner_texts() == ["70.0", "≥ 50.0", "\N{EN DASH}"]
    assert page.locator("#leaderboard .remark").first.inner_text() == "2 of 3 subsets"
    assert page.locator(".point title").all_text_contents() == ["retries", "tree"]
    assert page.locator(".view:visible .shape path").first.get_attribute("d") == "M0.0,-80.0 60.6,35.0"


def test_imported_rows_alone_make_a_page(show):
    page = show(Results(rows=(IMPORTED,), subsets=()))
    assert page.locator("h2").all_inner_texts() == page.locator("nav a").all_inner_texts() == ["Leaderboard"]
    assert page.locator("thead th").all_inner_texts() == ["Run", "Win rate, %"]


def test_the_address_holds_the_attempt_and_the_filters_through_back_and_a_reload(show):
    page = show(results())
    dialog = page.get_by_role("dialog")
    page.locator("select[name=run]").select_option("tree")
    page.get_by_label("Search", exact=True).press_sequentially("day 3")
    page.get_by_role("link", name="Cost").click()
    page.locator("#attempts button").last.click()
    page.reload()
    expect(dialog).to_contain_text("says tree of deep 3.")
    saved = "#" + page.url.partition("#")[2]
    page.go_back()
    expect(dialog).to_be_hidden()
    expect(page.locator("#count")).to_have_text("1 to 3 of 3 attempts")
    page.go_back()
    page.go_back()
    expect(page.locator("#count")).to_have_text("1 to 20 of 30 attempts")

    page = show(results({"chain": (4, 9), "other": (5, 9)}), saved)
    expect(page.get_by_role("alert")).to_contain_text("“tree” as its run")
    expect(page.get_by_role("alert")).to_contain_text("This report has no query “deep · 3” of tree.")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_one_sentence_says_which_run_is_better_and_how_sure_that_is(show):
    shown = results()
    sure, unsure = shown.comparisons[0], replace(shown.comparisons[1], difference=Rate(-5, -20, 9), p_value=0.42)
    page = show(replace(shown, comparisons=(sure, unsure)))
    assert page.locator("#conclusions li").all_inner_texts() == [
        "“tree” is better than “chain”: its pass rate is 20.0 points higher on 30 shared queries, and chance alone "
        "would give a gap that large less than 0.1% of the time.",
        "“chain” is not shown to be better than “retries”: its pass rate is 5.0 points higher on 30 shared queries, "
        "but chance alone would give a gap that large 42% of the time.",
    ]
    assert replace(sure, difference=Rate(-20)).sentence.startswith("“chain” is better than “tree”")
    assert "the same pass rate" in replace(sure, difference=Rate(0), p_value=1).sentence
    assert "too few queries" in replace(sure, difference=None).sentence
