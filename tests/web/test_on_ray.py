"""`toolgrove serve` on an embedded Ray."""

import asyncio
import json
import os
import signal
import socket
import threading

import pytest
from playwright.sync_api import expect

from tests.support import payments, serving
from tests.support.browser import chromium
from tests.support.chats import Chats, ask, start_payment
from tests.support.processes import wait_until
from tests.support.serving import assert_whole_and_unmixed, command, crowd, metric

CAPACITY = 8 + 200


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = ["--backbone_model", f"{serving.__file__}:Guide", "--tools", serving.__file__, payments.__file__]
    sizes = ["--num_thread", 8, "--max_queue", 200, "--ray_address", "local"]
    with command(tmp_path_factory.mktemp("ray"), "serve", *flags, *sizes) as client:
        yield client


def idle(client):
    return metric(client, "queue_running") + metric(client, "queue_waiting") == 0


def test_a_killed_model_replica_is_replaced_and_its_search_finishes(client, tmp_path):
    (marker := tmp_path / "held").touch()
    with client.stream("POST", "/stream", json={"text": f"hold {marker}"}) as reply:
        wait_until(marker.read_text)
        killed = int(marker.read_text())
        os.kill(killed, signal.SIGKILL)
        assert client.get("/healthz").status_code == 200
        wait_until(lambda: len(marker.read_text().split()) == 2)
        assert int(marker.read_text().split()[1]) != killed
        marker.unlink()
        last = json.loads(reply.read().splitlines()[-1])
    assert (last["method_name"], last["stop"]) == ("on_request_end", "answer")
    assert client.get("/readyz").json() == {"ready": True, "waiting_for": []}


def test_200_clients_each_get_a_whole_stream_of_their_own(client):
    assert_whole_and_unmixed(client.base_url, 200)


def test_a_client_that_leaves_cancels_its_search(client):
    with client.stream("POST", "/stream", json={"text": "hang"}):
        wait_until(lambda: metric(client, "queue_running") == 1, 30)
    wait_until(lambda: metric(client, 'searches_total{stop="cancelled"}') == 1 and idle(client), 30)


def test_the_guards_hold_behind_the_proxy(client):
    assert client.post("/stream", json={"text": "x" * (2 << 20)}).status_code == 413
    assert client.post("/stream", json={"text": "hi"}, headers={"Origin": "https://other.example"}).status_code == 403
    assert "chat.js" in client.get("/").text


def test_past_the_queues_limit_a_client_is_refused(client, tmp_path):
    (marker := tmp_path / "held").touch()
    replies = []
    texts = [f"hold {marker}"] * CAPACITY
    filler = threading.Thread(target=lambda: replies.extend(asyncio.run(crowd(client.base_url, texts))))
    filler.start()
    try:
        wait_until(lambda: metric(client, "queue_waiting") == 200)
        refusal = client.post("/stream", json={"text": "hi"})
        assert refusal.status_code == 429 and int(refusal.headers["Retry-After"]) >= 1
    finally:
        marker.unlink()
        filler.join()
    assert [status for status, _ in replies] == [200] * CAPACITY


@pytest.fixture(scope="class")
def browser():
    """It lasts for one class, since this thread can run no event loop of its own meanwhile."""
    with chromium() as browser:
        yield browser


class TestTheChat(Chats):
    def test_a_killed_agent_is_told_in_plain_words_and_the_chat_goes_on(self, page, client, tmp_path):
        os.kill(int(start_payment(page, tmp_path).read_text()), signal.SIGKILL)
        expect(page.locator(".reply")).to_contain_text("The connection to the service was lost.")
        expect(page.locator(".remark")).to_contain_text("Possibly done: pay.")
        wait_until(lambda: client.get("/readyz").status_code == 200)
        ask(page, "hello")
        expect(page.locator(".reply").last).to_have_text("hello")


def test_the_models_cache_bounds_the_searches_and_a_sick_replica_is_replaced(tmp_path, monkeypatch):
    """The user's proxy refuses every connection, and none of Serve's own traffic may go there."""
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "")
    flags = ["--backbone_model", f"{serving.__file__}:Frail", "--tools", serving.__file__, "--ray_address", "local"]
    with command(tmp_path, "serve", *flags) as client:

        def answering(text):
            return client.post("/search", json={"text": text}).json()["answer"]

        wait_until(lambda: client.get("/info").json()["limits"]["running"] == 3, 30)
        first = answering("hello")
        assert "slower way: it is frail" in (tmp_path / "server.log").read_text()
        assert answering("sicken") == first
        wait_until(lambda: answering("hello") != first, 60, pause=0.5)
