import math
import threading
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from engine.core.calls import answering
from engine.core.model import Completion, Message
from engine.inference.plan import Settings
from engine.inference.sources import plan_tools
from engine.models.loading import build_model
from tests.support.browser import chromium, opened, overflows, shown
from tests.support.chats import Chats, ask, start_payment
from tests.support.payments import pay
from tests.support.scripted import Script, answer, call, reply
from tests.support.serving import KEY, MARKUP, echo, metric, service, tide

ROWS = '[{"id": 12345678901234567890, "port": "Oban"}, {"id": 2, "depth": {"low": 1.50}}]'
PROSE = """# Tides\u2028today
Use **tide_table_now** or `echo`, at 2*3*4 m: [chart](https://charts.example/a) [run](javascript:alert(1))
![pixel](https://charts.example/p.png) <img src=x>

1. Oban
   - north
2. Brest

| Port | High |
|---|--:|
| Oban | *noon* |

```
**as typed**
```"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client():
    with service(tools=[echo, tide, pay]) as client:
        yield client


class TestTheChat(Chats):
    def test_the_keyboard_leads_to_a_dead_end_and_markup_stays_text(self, page):
        ask(page, "detour markup")
        expect(page.locator(".reply")).to_have_text(MARKUP)
        expect(page.locator(".map-node.chosen b")).to_have_text(["tide", "Answer"])
        expect(page.locator(".map-node.dead-end b")).to_have_text(["Give up"])
        expect(page.locator(".chosen > .tree-cost").first).to_contain_text("10 tokens in (4 cached) · 2 out")
        expect(page.locator(".chosen > .tree-result")).to_have_text(MARKUP)
        assert page.locator("main img, main script").count() == 0 and page.title() == "Toolgrove"
        expect(page.get_by_text("The model gave up on this branch.")).to_be_hidden()
        for _ in range(20):
            if not page.locator(".map-node:focus").count():
                page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".tree-step[aria-current] .tree-end")).to_have_text("The model gave up on this branch.")
        expect(page.locator(".tree-step[aria-current]")).to_be_in_viewport()

        page.get_by_role("button", name="Fold branches").press("Enter")
        expect(page.locator(".map-end")).to_have_text(["+1 step · gave up"])
        expect(page.locator(".map-node")).to_have_count(3)
        page.locator(".map-node").first.press("Enter")
        expect(page.locator(".map-node")).to_have_count(4)
        page.get_by_role("button", name="Hide map").press("Enter")
        expect(page.locator(".map")).to_be_hidden()


def test_json_tables_and_markdown_are_readable_and_safe_and_can_be_seen_raw(browser):
    model = Script(reply(call("echo", text=ROWS)), Completion(Message("assistant", None, (answering(PROSE),))))
    with service(model) as client, opened(browser, client.base_url, 375) as page:
        ask(page, "Tides?")
        said, result = page.locator(".reply"), page.locator(".tree-result")
        expect(said.locator(".title, b, code, ol > li > p, ul li, th, td i, pre")).to_have_text(
            ["Tides today", "tide_table_now", "echo", "Oban", "north", "Brest", "Port", "High", "noon", "**as typed**"]
        )
        expect(said).to_contain_text("at 2*3*4 m: chart [run](javascript:alert(1)) Image: pixel <img src=x>")
        links = page.locator("main a").evaluate_all("links => links.map(link => link.origin + ' ' + link.rel)")
        assert set(links) == {"https://charts.example noopener noreferrer"} and not page.locator("main img").count()
        expect(result.locator("th, td")).to_have_text(
            ["id", "port", "depth", "12345678901234567890", "Oban", "", "2", "", "low1.50"]
        )
        expect(page.locator(".tree-step.answer .tree-cost")).not_to_contain_text("tokens")
        assert not overflows(page)
        page.get_by_role("button", name="Raw text").click()
        expect(result.first).to_contain_text('{"error": "", "response": "[{\\"id\\": 12345678901234567890')


def test_the_time_limit_is_named_and_the_call_that_it_cut_off_is_possibly_done(browser, tmp_path):
    with service(tools=[echo, pay], max_seconds=5) as client, opened(browser, client.base_url) as page:
        start_payment(page, tmp_path)
        expect(page.locator(".reply")).to_have_text("No answer. The search reached its time limit.")
        expect(page.locator(".map-end")).to_have_text("possibly done · time limit")
        expect(shown(page, "Tokens")).to_have_text("12")


def test_an_infinite_default_and_a_large_top_k_break_no_turn_and_retry_names_what_was_done(browser):
    def book(seats: float = math.inf) -> str:
        """Book seats."""
        return "booked"

    model = Script(reply(call("book")), replace(answer("It is"), cut=True))
    with service(model, tools=[book]) as client, opened(browser, client.base_url) as page:
        info = client.get("/info").json() | {"top_k": 60}
        page.route("**/info", lambda route: route.fulfill(json=info))
        page.reload()
        assert ask(page, "Book")["top_k"] is None
        expect(page.locator(".remark")).to_contain_text(["cut short", "Called before the end: book."])
        page.get_by_label("Top-k").fill("7")
        assert ask(page, "Again")["top_k"] == 7


def test_a_request_that_is_tried_again_says_so_and_why(browser, serve):
    seen = threading.Event()

    def endpoint(body):
        if not replies:
            seen.wait(60)
        return replies.pop() if replies else {"choices": [{"message": {"role": "assistant", "content": "Hello."}}]}

    replies = [(503, {"error": f"busy, {KEY}"}, {"Retry-After": "0"})]
    remote = {"backbone_model": None, "remote_model": "m", "base_url": serve(endpoint).url, "openai_key": KEY}
    model = build_model(plan_tools(Settings.load(remote)).with_model().model)
    with service(model, **remote) as client, opened(browser, client.base_url) as page:
        ask(page, "hello")
        expect(page.locator(".reply")).to_contain_text("is being tried again: the model endpoint failed")
        expect(page.locator(".reply")).to_contain_text("busy, [key]")
        seen.set()
        expect(page.locator(".reply")).to_have_text("Hello.")


def test_a_service_that_dies_is_told_in_plain_words_and_retry_asks_again(browser):
    with service(sample_questions=["hello"]) as client, opened(browser, client.base_url) as page:
        page.route("**/search/stream", lambda route: route.abort(), times=1)
        page.get_by_role("button", name="hello").dblclick()
        expect(page.locator(".reply")).to_contain_text("The service cannot be reached.")
        page.route("**/search/stream", lambda route: route.fulfill(body='{"tools": []}\n{"st'), times=1)
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".reply")).to_contain_text("The connection to the service was lost.")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".asked .text, .reply .markdown")).to_have_text(["hello", "hello"])


def test_a_wrong_token_in_any_script_is_asked_for_again_and_the_theme_is_followed(browser):
    token = "a-token-of-enough-length"
    with (
        service(Script(answer("Hello.")), token=token) as client,
        opened(browser, client.base_url, color_scheme="dark") as page,
    ):
        page.get_by_label("needs a token").fill("鍵")
        page.keyboard.press("Escape")
        expect(page.get_by_label("not accepted")).to_be_visible()
        page.reload()
        page.get_by_label("not accepted").fill(token)
        page.keyboard.press("Enter")
        ask(page, "你好")
        expect(page.locator(".reply")).to_have_text("Hello.")
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 23)")
        page.get_by_role("button", name="Light theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 245)")


def test_a_page_at_another_address_cannot_start_a_search(browser, client):
    before = metric(client, 'errors_total{status="403"}'), metric(client, "prompt_tokens_total")
    with service() as other:
        page = browser.new_page(bypass_csp=True)
        page.goto(str(other.base_url))
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: JSON.stringify({text: 'hi'})}).catch(String)"
        page.evaluate(send, f"{client.base_url}/stream")
        page.close()
    assert (metric(client, 'errors_total{status="403"}') - 1, metric(client, "prompt_tokens_total")) == before


def test_the_docs_list_every_route(browser, client):
    paths = client.get("/openapi.json").json()["paths"]
    with opened(browser, f"{client.base_url}/docs") as page:
        expect(page.locator("#Question")).to_contain_text("≤ 50")
        assert set(page.locator("h4 code").all_inner_texts()) == set(paths)
