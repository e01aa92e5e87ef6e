"""However a reply is split, it streams to the calls and the text that it has when it is not streamed."""

import asyncio
import random
import time
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from engine.core.calls import flaw
from engine.core.errors import ContextOverflow
from engine.core.literals import dump
from engine.core.model import Call, Message, Request, Usage, assistant
from engine.core.streams import StopFilter, merged, until_stop
from engine.formats.base import MARKERS, FormatOptions, read_reply
from engine.formats.dialects import DIALECTS, Marked
from engine.formats.following import Follower
from engine.formats.hermes import Hermes
from engine.formats.native import Habits, Native
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.text import Text, TextModel
from engine.web.choices import Ending, Outlet, pieces
from tests.formats.test_families import TOOLS, VALUES
from tests.support.searching import OWN

REQUEST = Request((Message("user", "Plan it."),), TOOLS, streamable=True)
WORDS = ["Tromsø", "😀", " ", "\n", "3 < 4", '"a"', "it's", "[1]", "{x}", "\\", ", ", "<tool", "Act", "tide"]
NOISE = [*WORDS, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|channel|>", "</think>", "```", "}", "\nAction: x"]


def native(dialect):
    """With a dialect's habits, and no template to learn them from."""
    format = Native.__new__(Native)
    format.pack, format.habits, format._max_calls = OWN, Habits(dialect=dialect), 2
    format._template, format.render = SimpleNamespace(added_tokens={}), lambda request: ""
    return format


FORMATS = {kind.__name__: kind(OWN, FormatOptions()) for kind in (Hermes, ToolLlama, Xlam)}
FORMATS |= {f"native {name}": native(dialect) for name, dialect in DIALECTS.items()}


def written(format, prose, *calls):
    if not isinstance(format, Native):
        return format.supervise(assistant(prose, *calls))
    dialect = format.habits.dialect
    if isinstance(dialect, Marked) and not dialect.opener:
        return (prose or "") + (dialect.write(calls) if calls else "")
    return dialect.write(calls if getattr(dialect, "begin", "") else calls[:1]) if calls else prose


def words(dice):
    return "Now " + "".join(dice.choices(WORDS, k=dice.randrange(6))) + "."


def some_reply(dice, format):
    keys = ["port", "days", *dice.sample(sorted(VALUES.keys() - {"port", "days"}), dice.randrange(5))]
    dice.shuffle(keys)
    trip = Call("plan.trip", dump({key: (VALUES | {"port": words(dice)})[key] for key in keys}))
    calls = dice.choice([[], [trip], [trip], [trip, Call("plan")], [Call("plan"), trip]])
    markers = dice.choice(MARKERS)
    reasoning = dice.choice(["", f"{markers.open}\n{words(dice)}\n{markers.close}\n"])
    return reasoning + written(format, words(dice), *calls)


class Splitting:
    """Writes `text` in pieces that end at `cuts`. Under a grammar it writes the next of `repairs`, or overflows."""

    def __init__(self, text, cuts, *repairs):
        self.text, self.cuts, self.repairs = text, cuts, list(repairs)

    async def generate(self, request):
        if request.grammar:
            if (repair := self.repairs.pop(0)) is None:
                raise ContextOverflow("there is no room")
            return Text(request.lead + repair, Usage())
        for start, end in pairwise([0, *self.cuts]) if request.listener else ():
            request.listener(self.text[start:end])
        return Text(self.text, Usage())


async def both_ways(format, text, cuts, *repairs, request=REQUEST, stops=()):
    """The message, once its pieces are found to be the same; and those of them that were sent before it ended."""

    async def ending(listener):
        model = TextModel(Splitting(text, cuts, *repairs), format, constrain=bool(repairs))
        return Ending.of(await model.complete(replace(request, listener=listener)), stops)

    sent = []
    outlet = Outlet(sent.append, stops)
    streamed, early = await ending(outlet.hear), list(sent)
    outlet.finish(streamed.message)
    assert streamed == await ending(None), text
    assert parts(sent) == parts(pieces(streamed.message)), text
    assert stops or merged(sent) == list(pieces(streamed.message, streamed.lead)), text
    return streamed.message, early


def parts(deltas):
    return merged(sorted(deltas, key=lambda delta: {"reasoning": 0, "text": 1}.get(delta.kind, 2)))


def anywhere(dice, text):
    return sorted(dice.sample(range(len(text) + 1), dice.randrange(len(text) + 1)))


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_split_anywhere_streams_to_the_same_calls_and_text(name):
    format, dice = FORMATS[name], random.Random(name)

    async def main():
        for _ in range(12):
            text = some_reply(dice, format)
            parsed = read_reply(format, text, TOOLS)
            message, _ = await both_ways(format, text, anywhere(dice, text))
            assert parsed.problem is None and message == parsed.message, text
            _, early = await both_ways(format, text, range(1, len(text) + 1))
            assert parts(early) == parts(pieces(message)), f"some of this was not sent in time: {text}"
            await both_ways(format, text, anywhere(dice, text), request=replace(REQUEST, tools=()), stops=["3 <", ","])

    asyncio.run(main())


@pytest.mark.parametrize("name", FORMATS)
def test_nothing_is_taken_back_from_a_reply_that_goes_wrong(name):
    format, dice = FORMATS[name], random.Random(name)
    trip, plan = (written(format, None, call) for call in (Call("plan.trip", dump(VALUES)), Call("plan")))

    async def main():
        for _ in range(20):
            text = some_reply(dice, format)
            at = dice.randrange(len(text))
            text = text[:at] + dice.choice(NOISE) + text[at + dice.choice([0, 3, len(text)]) :]
            await both_ways(format, text, anywhere(dice, text))
            message, _ = await both_ways(format, text, anywhere(dice, text), trip, plan)
            assert flaw(message.calls, TOOLS) is None, text

    asyncio.run(main())


@pytest.mark.parametrize(
    ("draft", "repairs", "arguments"),
    [
        ({"port": "Oban", "days": "two"}, [{"days": 2, "port": "Mull"}], '{"port": "Oban", "days": 2}'),
        ({"port": "Oban"}, [None, {"port": "Mull", "days": 2}], '{"port": "Oban", "days": 2}'),
        ({"unit": "yd", "port": "Oban"}, [{"days": 2, "port": "Mull"}], '{"days": 2, "port": "Mull"}'),
    ],
)
def test_a_repair_finishes_the_call_that_was_begun(draft, repairs, arguments):
    format = FORMATS["Hermes"]
    calls = (Call("plan.trip", dump(values)) if values else Call("plan") for values in (draft, *repairs))
    text, *again = (written(format, None, call) for call in calls)
    message, _ = asyncio.run(both_ways(format, f"Now.\n{text}", range(len(text)), *again))
    assert message == assistant("Now.", Call("plan.trip", arguments))


def test_a_repair_without_room_leaves_the_reply_as_it_was_sent():
    text = written(FORMATS["Hermes"], "Now.", call := Call("plan.trip", '{"port": "Oban"}'))
    assert asyncio.run(both_ways(FORMATS["Hermes"], text, range(len(text)), None))[0] == assistant("Now.", call)


@pytest.mark.parametrize("name", ["Xlam", "native Llama", "Hermes"])
@pytest.mark.parametrize(
    "draft", ['{"name": "Ada"}', '{"name": "A plan", "days": 3}', '{"name": "x", "parameters": {}}']
)
def test_an_answer_in_json_is_not_turned_into_a_call(name, draft):
    request = replace(REQUEST, json_schema={"type": "object"})
    message, _ = asyncio.run(both_ways(FORMATS[name], draft, (), '{"held": 1}', request=request))
    assert message == assistant('{"held": 1}')


def test_the_earliest_stop_counts_in_any_order():
    assert until_stop("One.\n\nUser: two", ["User:", "\n\nUser:"]) == "One."


def test_escapes_are_sent_as_whole_characters():
    text = r'<tool_call>{"name":"plan.trip","arguments":{"port":"\ud83d\ude00\u00f8\n","days":1}}</tool_call>'
    _, early = asyncio.run(both_ways(FORMATS["Hermes"], text, range(len(text))))
    assert merged(early)[1].text == '{"port": "😀ø\\n", "days": 1}'


def test_a_stop_is_never_sent():
    dice = random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(dice.choices("ab.", k=size)) for size in (12, 2, 4))
        passing, cuts = StopFilter(stops), [0, *anywhere(dice, text), len(text)]
        sent = "".join(passing.passed(text[start:end]) for start, end in pairwise(cuts))
        assert until_stop(text, stops).startswith(sent) and len(until_stop(text, stops)) - len(sent) < 4


def test_the_cost_grows_with_the_reply_and_no_faster():
    def seconds(size):
        values = {"port": "ab " * size, "stops": ["ab"] * size}
        text = written(FORMATS["Hermes"], "ab " * size, Call("plan.trip", dump(values)))
        follower, started = Follower(FORMATS["Hermes"], TOOLS), time.process_time()
        assert sum(len(delta.text) for character in text for delta in follower.feed(character)) > 12 * size
        return time.process_time() - started

    assert seconds(4000) < 30 * seconds(250)
