"""The Chromium on PATH, kept off the network."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("the pages are tested only where Chromium is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def opened(browser, url, width=1400, **options):
    """A page that must raise no error, and ask no other address for anything. Its clock runs, and can be moved on."""
    page, faults = browser.new_page(viewport={"width": width, "height": 850}, **options), []
    origin = "/".join(str(url).split("/")[:3])
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request))
    page.clock.install()
    page.goto(str(url))
    try:
        yield page
    finally:
        page.close()
    assert not faults, faults


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def shown(within, title):
    """The value under a title, among a search's totals or in its verdict."""
    return within.locator(f"dt:text-is('{title}') + dd")
