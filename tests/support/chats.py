"""What the chat page must do wherever it is served. The service has `Guide`, and the tools `echo`, `tide` and `pay`."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import opened, overflows, shown
from tests.support.processes import wait_until
from tests.support.serving import metric


def ask(page, text):
    """Returns the body of the request."""
    expect(page.locator("#method option").first).to_be_attached()
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#text", text)
    with page.expect_request("**/search/stream") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def start_payment(page, folder):
    """Returns the account, once the money is in it."""
    ask(page, f"pay {(account := folder / 'account')}")
    expect(page.locator(".tree-head b")).to_have_text("pay")
    wait_until(lambda: account.exists() and account.read_text())
    return account


class Chats:
    @pytest.fixture
    def page(self, browser, client):
        with opened(browser, client.base_url) as page:
            yield page

    def test_it_opens_with_the_tools_and_samples_and_a_reload_keeps_the_trees(self, page):
        expect(page.locator(".catalog code")).to_have_text(["echo(text)", "tide(port)", "pay(account)"])
        expect(page.locator(".catalog .outcome")).to_have_text(["only reads", "only reads", "cannot be undone"])
        page.get_by_role("button", name="The time of high tide").click()
        page.keyboard.type("Oban")
        expect(page.locator("#text")).to_have_value("The time of high tide at a port (port: Oban)")
        page.select_option("#method", "DFS_woFilter_w2")
        ask(page, "detour Brest")
        ask(page, "hang")
        expect(page.locator(".map-node b")).to_have_text(["echo", "Thinking…"])
        page.fill("#text", "a draft")
        page.reload()
        expect(page.locator(".reply")).to_contain_text(["high at Brest", "the page was left or reloaded"])
        expect(page.locator("#text")).to_have_value("a draft")
        page.locator(".show-tree").first.click()
        expect(page.locator(".map-node b")).to_have_text(["tide", "Give up", "tide", "Answer"])
        (turn,) = ask(page, "hello")["history"]
        assert (turn["answer"], [step["arguments"] for step in turn["steps"]]) == (
            "high at Brest",
            ['{"port": "Brest"}'],
        )
        page.get_by_role("button", name="New chat").click()
        page.reload()
        expect(page.locator("#welcome")).to_be_visible()

    def test_escape_keeps_an_irreversible_call_as_possibly_done_and_the_model_hears_of_it(self, page, client, tmp_path):
        start_payment(page, tmp_path)
        page.keyboard.press("Escape")
        expect(page.locator(".reply")).to_have_text("Stopped.")
        expect(page.locator(".remark")).to_contain_text("Possibly done: pay.")
        expect(page.locator(".tree-status")).to_have_text("possibly done")
        expect(shown(page, "Steps")).to_have_text("1")
        wait_until(lambda: metric(client, "queue_running") == 0)
        (turn,) = ask(page, "hello")["history"]
        assert "may have taken effect" in turn["steps"][0]["observation"]
        expect(page.locator(".reply").last).to_have_text("hello")

    def test_the_clock_runs_while_the_model_hangs_and_a_failure_can_be_retried(self, page):
        page.set_viewport_size({"width": 375, "height": 700})
        expect(page.locator(".catalog")).to_be_visible()
        page.fill("#text", "hang " + "x" * 200)
        page.get_by_role("button", name="Send").dblclick()
        expect(page.locator(".map-node b")).to_have_text(["echo", "Thinking…"])
        page.clock.fast_forward(300_000)
        expect(page.get_by_role("timer")).to_have_text(re.compile(r"^3\d\d\.\d s"))
        expect(shown(page, "Time")).to_have_text(re.compile(r"^3\d\d\.\d s"))
        expect(page.locator(".reply")).to_have_text("Waiting for the model…")
        assert not overflows(page)
        page.get_by_role("button", name="Stop").click()
        ask(page, "outage")
        expect(page.locator(".reply").last).to_contain_text("The search failed: the endpoint refused")
        with page.expect_request("**/search/stream") as sent:
            page.get_by_role("button", name="Retry").last.click()
        assert sent.value.post_data_json["text"] == "outage"
        expect(page.locator(".asked")).to_have_count(2)

    def test_a_limit_a_cut_and_an_empty_or_long_answer_are_each_told_as_they_are(self, page):
        reply = page.locator(".reply").last
        page.select_option("#method", "CoT@1")
        ask(page, "deep")
        expect(reply).to_have_text("No answer. The only branch reached the limit on its depth or its steps.")
        expect(page.locator(".map-end")).to_have_text("depth limit")
        ask(page, "cut The tide is")
        expect(page.locator(".explorer-head .outcome")).to_have_text("cut short")
        expect(page.locator(".remark")).to_have_text("The reply reached its token limit, so it is cut short.")
        ask(page, "repeat 0 nothing")
        expect(reply).to_have_text("The model's answer is empty.")
        ask(page, "repeat 9000 潮汐です。")
        reply.get_by_role("button", name="Show all").click()
        assert reply.bounding_box()["height"] > 5000
        assert [len(turn["answer"]) for turn in ask(page, "hello")["history"]][-1] == 45_000
        expect(reply).to_have_text("hello")
