import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.tools import Binding, Code, Effect, Observation, ToolSpec
from engine.tools.recording import Key, Recording
from engine.tools.replay import Miss, Replies

TIDE = Binding(ToolSpec("tide", "High tide.", {"type": "object"}, Effect.READ), "mcp", ("harbour", "tide"))


def opened(location):
    recording = Recording(Folder(str(location)))
    recording.open(create=True)
    return recording


@pytest.fixture
def recording(tmp_path):
    return opened(tmp_path / "recording")


def ok(response):
    return Observation(json.dumps({"error": "", "response": response}))


def call(tape, arguments, reply=None, writes=()):
    async def live():
        return reply

    return asyncio.run(tape.call(TIDE, arguments, writes=writes, live=live if reply else None))


def test_a_reply_serves_any_query_and_a_miss_is_an_error(recording):
    call(Replies(record=recording).tape("1"), {"port": "Tromsø \ud800", "days": 2.0}, ok("06:10 \ud800"))
    tape = Replies(replay=recording).tape("2")
    assert call(tape, {"days": 2, "port": "Tromsø \ud800"}) == ok("06:10 \ud800")
    with pytest.raises(Miss, match=r'no reply to tide \{"port": "Oban"\}'):
        call(tape, {"port": "Oban"})


def test_a_reply_depends_on_the_writes_before_it(recording):
    tape = Replies(record=recording).tape("1")
    a, b = (("type",), {"letter": "a"}), (("type",), {"letter": "b"})
    for writes, paper in ([], ""), ([a, b], "ab"), ([b, a], "ba"):
        call(tape, {}, ok(paper), writes)
    tape = Replies(replay=recording).tape("2")
    assert [call(tape, {}, writes=writes) for writes in ([b, a], (), [a, b])] == [ok("ba"), ok(""), ok("ab")]
    with pytest.raises(Miss):
        call(tape, {}, writes=[a])


@pytest.mark.parametrize(
    "failure",
    [Observation.failure("Rate limit error...", code) for code in (Code.OK, Code.TIMEOUT, Code.TOOL_ERROR)],
)
def test_a_failure_replays_only_to_the_query_that_met_it(recording, failure):
    call(Replies(record=recording).tape("1"), {}, failure)
    assert call(Replies(replay=recording).tape("1"), {}) == failure
    with pytest.raises(Miss):
        call(Replies(replay=recording).tape("2"), {})


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2), st.booleans()), max_size=12))
def test_each_query_replays_what_it_saw_of_a_changing_tool(tmp_path_factory, calls):
    recording = opened(tmp_path_factory.mktemp("recording"))
    seen = [ok(n) if works else Observation.failure(str(n), Code.TIMEOUT) for n, (_, _, works) in enumerate(calls)]
    tapes = {query: Replies(record=recording).tape(query) for query in "abc"}
    for (query, port, _), reply in zip(calls, seen, strict=True):
        call(tapes[query], {"port": port}, reply)
    tapes = {query: Replies(replay=recording).tape(query) for query in "abc"}
    by_query = sorted(zip(calls, seen, strict=True), key=lambda pair: pair[0][0])
    assert [call(tapes[query], {"port": port}) for (query, port, _), _ in by_query] == [r for _, r in by_query]


def test_keys_tell_values_apart():
    values = [1, "1", True, 1.5, [1], {"1": 1}, None, ""]
    assert len({Key("s", ("t",), {"v": value}).call for value in values}) == len(values)


def test_many_writers_lose_nothing_and_readers_see_whole_files(tmp_path):
    keys = [Key("s", (str(n % 5),), {"n": n}) for n in range(40)]

    def write(_):
        recording = opened(tmp_path)
        for key in keys:
            recording.add(key, ok(key.call * 500))
            assert recording.find(key, "f") == ok(key.call * 500)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert len(list(tmp_path.glob("replies/*/*.json"))) == len(keys)


def test_in_an_object_store(s3):
    recording = Recording(Folder("s3://bucket/recording"))
    recording.open(create=True)
    call(Replies(record=recording).tape("1"), {}, ok(1))
    assert call(Replies(replay=recording).tape("2"), {}) == ok(1)


def test_keys_are_not_stored(recording, tmp_path):
    secret = "a-long-key"
    call(Replies(record=recording, secrets=[secret]).tape("1"), {"auth": [secret]}, ok(f"hello {secret}"))
    recording.save_tools("mcp", [f"server --token {secret}"], [TIDE])
    assert not any(secret in path.read_text() for path in tmp_path.rglob("*.json"))
    assert call(Replies(replay=recording).tape("2"), {"auth": [secret]}) == ok("hello [key]")


def test_tool_lists_come_back_as_they_were(recording):
    with pytest.raises(InputError, match="has no mcp tools"):
        recording.tools("mcp", ["a.json"])
    other = replace(TIDE, address=("other",), renamed=(("a", "b"),))
    recording.save_tools("mcp", ["a.json"], [TIDE, other])
    assert repr(recording.tools("mcp", ["moved.json"])) == repr([TIDE, other])
    recording.save_tools("mcp", ["b.json"], [other])
    assert recording.tools("mcp", ["b.json"]) == [other]
    with pytest.raises(InputError, match="2 lists of mcp tools, none for this --mcp"):
        recording.tools("mcp", ["moved.json"])


def test_a_folder_that_is_no_recording(recording, tmp_path):
    with pytest.raises(InputError, match="not a recording"):
        Recording(Folder(str(tmp_path))).open()
    call(Replies(record=recording).tape("1"), {}, ok(1))
    next(tmp_path.glob("*/replies/*/*.json")).write_text("{")
    with pytest.raises(InputError, match=r"replies/.*json: the file is damaged"):
        call(Replies(replay=recording).tape("2"), {})
    (tmp_path / "recording/recording.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version 2; expected 1"):
        recording.open(create=True)
