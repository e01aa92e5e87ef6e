"""What the searches of one process share: reads in flight, rate limits, and the event loop."""

import asyncio
import sys
import threading
import time
from itertools import pairwise

import pytest

from engine import observation
from engine.core.concurrency import LocalPacer
from engine.core.tools import Binding, Code, Effect, Observation, ToolSpec
from engine.tools.python import PythonTools
from engine.tools.settings import RateLimits, parse_rate
from engine.tools.toolbox import SharedReads, Toolbox
from tests.support.searching import toolbox


class Gate:
    """A source whose reads wait until it is opened."""

    def __init__(self):
        self.requests = []
        self.open = asyncio.Event()
        reads = SharedReads()
        bindings = [Binding(ToolSpec(effect, "", {}, effect), "gate", (effect,)) for effect in Effect]
        self.search = lambda: Toolbox(bindings, {"gate": self}, timeout=5, reads=reads)

    async def call(self, address, arguments, timeout, reads):
        self.requests.append(arguments)
        number = len(self.requests)
        if address == ("read",):
            await self.open.wait()
        return Observation(str(number))

    async def begin(self, name, **arguments):
        task = asyncio.create_task(self.search().call(name, arguments))
        await asyncio.sleep(0.01)
        return task


def test_equal_reads_in_flight_share_one_request_which_outlives_its_first_caller():
    async def run():
        gate = Gate()
        first, *rest = [await gate.begin("read", **given) for given in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2})]
        first.cancel()
        await asyncio.sleep(0.01)
        gate.open.set()
        return [(await task).text for task in rest], (await gate.search().call("read", {"a": 2})).text

    assert asyncio.run(run()) == (["1", "2"], "3")


def test_a_read_after_a_write_is_sent_anew_and_writes_are_never_shared():
    async def run():
        gate = Gate()
        tasks = [await gate.begin(name) for name in ("read", "irreversible", "irreversible", "read")]
        gate.open.set()
        return [(await task).text for task in tasks]

    assert asyncio.run(run()) == ["1", "2", "3", "4"]


def test_rules_pick_the_host_and_the_interval():
    rates = RateLimits(["Api.test:8080=2/s", "*.test = 30/min", "[[]::1]=0.5/h"])
    found = [rates.find(host) for host in ("api.test:8080", "API.test:81", "b.test", "[::1]:9", "other")]
    assert found == [("api.test:8080", 0.5), ("api.test", 2), ("b.test", 2), ("[::1]", 7200), None]
    for rule in ("5/s", "a=0/s", "a=-1/s", "a=5", "a=nan/s"):
        with pytest.raises(ValueError, match="is not HOST=N/s"):
            parse_rate(rule)


def test_calls_to_one_host_are_spaced_and_hold_up_no_other_host():
    async def run():
        pacer, passed = LocalPacer(), []

        async def go(host, interval):
            await pacer.wait(host, interval)
            passed.append((host, time.monotonic()))

        stuck = [asyncio.create_task(go("slow", 600)) for _ in range(2)]
        await asyncio.gather(*(go("fast", 0.05) for _ in range(4)))
        stuck[1].cancel()
        return passed

    passed = asyncio.run(run())
    assert [host for host, _ in passed] == ["slow", *["fast"] * 4]
    assert all(later - earlier > 0.045 for (_, earlier), (_, later) in pairwise(passed[1:]))


def test_an_async_tool_that_blocks_times_out_and_holds_up_no_other_search():
    release = threading.Event()

    async def block():
        release.wait(30)

    def quick():
        return 1

    async def run():
        blocked = asyncio.create_task(toolbox(block, timeout=0.3).call("block", {}))
        await asyncio.sleep(0.05)
        return (await toolbox(quick).call("quick", {})).code, (await blocked).code

    codes = asyncio.run(run())
    release.set()
    assert codes == (Code.OK, Code.TIMEOUT)


def test_an_async_tool_that_exits_ends_only_its_own_call():
    async def leave():
        sys.exit("bye")

    for _ in range(2):
        assert "SystemExit: bye" in asyncio.run(toolbox(leave).call("leave", {})).text


def test_a_reply_over_the_size_limit_is_an_error_and_still_commits():
    def dump():
        return "ø" * 60

    @observation
    def small():
        return "o" * 60

    tools = PythonTools([dump, small])
    box = Toolbox(tools.bindings, {"python": tools}, timeout=5, max_bytes=100)
    large = asyncio.run(box.call("dump", {}))
    assert (large.code, large.effect) == (Code.BAD_REPLY, Effect.IRREVERSIBLE)
    assert asyncio.run(box.call("small", {})).code == Code.OK
