import asyncio
import threading

import pytest

from engine.core.concurrency import run_to_end


def test_an_interrupt_while_the_thread_starts_leaves_no_work_running(monkeypatch):
    start, begun = threading.Thread.start, threading.Event()

    def interrupted(thread):
        monkeypatch.undo()
        start(thread)
        begun.wait(0.2)
        raise KeyboardInterrupt

    async def work():
        begun.set()
        await asyncio.sleep(0.5)

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_to_end(coroutine := work())
    coroutine.close()
    assert not begun.is_set()
