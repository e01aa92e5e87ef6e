"""Branches do not see each other's writes, and nothing goes back past an irreversible call."""

import asyncio
import dataclasses
import json
import random
import sqlite3
import threading
import time
import uuid
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Tool, ToolgroveError, action, observation, tool
from engine.core.plugins import Reference
from engine.core.task import Task
from engine.core.tools import Code
from engine.tools.python import PythonTools, portable
from engine.tools.toolbox import Toolbox
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.searching import run_search

PAPER = []
FILE = """
from engine import action, observation
paper = ""
@action(irreversible=False)
def type_letter(letter: str):
    global paper
    paper += letter
@observation
def read():
    return paper
"""


class Typewriter(Tool):
    def __init__(self):
        self.paper = ""

    @action(irreversible=False)
    def type_letter(self, letter: str):
        self.paper += letter

    @observation
    def read(self):
        return self.paper


class Franker(Typewriter):
    @action(irreversible=True)
    def post(self):
        self.paper += "|"


class Database(Tool):
    """It cannot be copied."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("create table paper (letter)")

    @action(irreversible=False)
    def type_letter(self, letter: str):
        self.db.execute("insert into paper values (?)", [letter])

    @action(irreversible=True)
    def post(self):
        self.type_letter("|")

    @observation
    def read(self):
        return "".join(letter for (letter,) in self.db.execute("select letter from paper"))

    def close(self):
        self.db.close()


def closures():
    paper = ""

    @action(irreversible=False)
    async def type_letter(letter: str):
        nonlocal paper
        paper += letter

    @action(irreversible=True)
    def post():
        nonlocal paper
        paper += "|"

    @observation
    def read():
        return paper

    return [type_letter, post, read]


@action(irreversible=False)
def type_letter(letter: str):
    PAPER.append(letter)


@observation
def read():
    return "".join(PAPER)


def box(*sources, timeout=5):
    tools = PythonTools(sources)
    return Toolbox(tools.bindings, {"python": tools}, timeout=timeout)


def typing(letters, *more):
    return reply(*(call("type_letter", letter=letter) for letter in letters), *more)


def responses(node):
    return [json.loads(result.text)["response"] for result in node.results]


READ, POST = reply(call("read")), reply(call("post"))
DEEP = {"depth": 60}


def class_in_a_closure(outbox=None):
    paper = []

    class Enclosed(Tool):
        def _add(self, letter):
            paper.append(letter)

        @action(irreversible=False)
        def type_letter(self, letter: str):
            self._add(letter)

        @action(irreversible=True)
        def post(self):
            self._add("|")
            if outbox is not None:
                outbox.append(self.text)

        @property
        def text(self):
            return "".join(paper)

        @observation
        def read(self):
            return self.text

    return Enclosed


@dataclasses.dataclass
class Careless(Typewriter):
    sheet: ClassVar[list[str]] = []

    @action(irreversible=False)
    def type_letter(self, letter: str):
        self.sheet.append(letter)

    @observation
    def read(self):
        super().__init__()
        return "".join(self.sheet)


@pytest.mark.parametrize(
    "kind", ["class", "object", "closures", "enclosed", "attribute", "globals", "file", "module", "database", "adapter"]
)
def test_a_wrong_letter_is_gone_after_giving_up(kind, tmp_path, monkeypatch):
    (tmp_path / "paper_tools.py").write_text(FILE)
    monkeypatch.syspath_prepend(tmp_path)
    original = Typewriter()
    sources = {
        "class": [Typewriter],
        "object": [original],
        "closures": closures(),
        "enclosed": [class_in_a_closure()()],
        "attribute": [Careless],
        "globals": [type_letter, read],
        "file": [Reference.parse(str(tmp_path / "paper_tools.py"))],
        "module": [Reference.parse("paper_tools")],
        "database": [Database],
        "adapter": [tool(type_letter), tool(read)()],
    }[kind]
    tools = PythonTools(sources)
    for _ in range(2):
        model = Script(typing("c"), typing("x"), give_up(), typing("at"), READ, answer())
        toolbox = Toolbox(tools.bindings, {"python": tools}, timeout=5)
        _, outcome, _ = run_search(model, environment=toolbox, budget=DEEP)
        assert responses(outcome.answer.parent) == ["cat"]
    assert (original.paper, PAPER, Careless.sheet) == ("", [], [])


class Typist:
    """Every reply with calls ends in a read, so each node shows the state that it left."""

    def __init__(self, posts):
        self.posts = posts

    async def complete(self, request):
        dice = random.Random(request.seed)
        if not request.tools:
            return reply(thought=dice.choice("AB"))
        steps = [call("type_letter", letter=letter) for letter in "abc"] + [call("read"), call("type_letter")]
        steps += [call("post")] * (self.posts and dice.random() < 0.3)
        acting = reply(*dice.choices(steps, k=dice.randint(1, 3)), call("read"))
        return dice.choices([acting, give_up(), reply(thought="Hm."), answer()], [12, 4, 1, 0.3])[0]


@given(
    st.integers(0, 10**6),
    st.sampled_from(["DFS_woFilter_w2", "DFS_woFilter_w3", "DFS_w2", "CoT@4"]),
    st.sampled_from(
        [lambda: [Franker], lambda: [Franker()], closures, lambda: [Database], lambda: [class_in_a_closure()]]
    ),
    st.booleans(),
)
def test_each_nodes_state_is_its_own_paths_writes(seed, method, sources, posts):
    task, budget = Task(str(seed), "q", ()), {"depth": 24, "model_calls": 30}
    search, outcome, _ = run_search(Typist(posts), method, environment=box(*sources()), task=task, budget=budget)
    paper, posted = {search.root: ""}, []
    for node in list(search.root.walk())[1:]:
        paper[node] = paper[node.parent]
        for step, response in zip(node.reply.calls, responses(node), strict=True):
            paper[node] += "|" if step.name == "post" else step.values().get("letter", "")
            assert step.name != "read" or response == paper[node]
            posted += [node] * (step.name == "post")
    assert set(posted) <= set((outcome.answer or search.floor).path())


@pytest.fixture
def mail():
    sent = []

    def send(to: str):
        sent.append(to)

    return sent, send


SEND = reply(call("send", to="Ada"))


@pytest.mark.parametrize(
    ("method", "replies"),
    [
        ("DFS_woFilter_w2", [READ, SEND, give_up(), give_up()]),
        ("CoT@3", [READ, give_up(), SEND, give_up()]),
        ("DFS_w2", [SEND, give_up(), give_up(), reply(thought="A"), reply(thought="B")]),
        ("DFS_w2", [answer(), SEND, give_up(), give_up(), reply(thought="A"), reply(thought="B")]),
    ],
)
def test_an_undeclared_tool_commits_the_search(mail, method, replies):
    sent, send = mail
    model = Script(*replies)
    search, outcome, _ = run_search(model, method, environment=box(Typewriter(), send))
    assert (sent, outcome.stop, model.replies) == (["Ada"], "committed", [])
    assert search.meter.counts.irreversible_calls == 1


def test_below_an_irreversible_call_the_search_still_backtracks():
    model = Script(typing("a"), POST, typing("x"), give_up(), typing("b"), READ, answer())
    _, outcome, _ = run_search(model, environment=box(Franker), budget=DEEP)
    assert responses(outcome.answer.parent) == ["a|b"]


def test_what_no_write_reaches_is_not_copied():
    outbox = []
    model = Script(typing("a"), POST, typing("x"), give_up(), typing("b"), POST, answer())
    run_search(model, environment=box(class_in_a_closure(outbox)), budget=DEEP)
    assert outbox == ["a|", "a|b|"]


def test_closures_keep_their_shared_variable_on_the_way_to_a_worker():
    from ray import cloudpickle

    sent = cloudpickle.loads(cloudpickle.dumps(portable(closures())))
    search, _, _ = run_search(Script(typing("ab", call("read")), answer()), environment=box(*sent))
    assert responses(search.root.children[0])[-1] == "ab"


def test_a_state_that_cannot_be_copied_after_an_irreversible_call_commits_its_writes_too():
    model = Script(POST, typing("x"), give_up(), READ, answer())
    _, outcome, _ = run_search(model, environment=box(Database), budget=DEEP)
    assert responses(outcome.answer.parent) == ["|x"] and outcome.answer.address() == (0, 0, 1, 0)


def test_a_refused_call_commits_nothing(mail):
    sent, send = mail
    _, outcome, _ = run_search(Script(reply(call("send")), give_up(), answer()), environment=box(send))
    assert outcome.answer.address() == (1,) and not sent


def test_the_tree_keeps_an_irreversible_call_when_a_budget_ends_its_reply(mail):
    sent, send = mail
    model = Script(reply(call("send", to="Ada"), call("send", to="Bo")))
    search, outcome, _ = run_search(model, environment=box(send), budget={"tool_calls": 1})
    assert (outcome.stop, sent, len(search.floor.reply.calls)) == ("tool_calls", ["Ada"], 1)

    async def stall():
        await asyncio.sleep(60)

    search, _, _ = run_search(Script(reply(call("stall"))), environment=box(stall), budget={"seconds": 0.2})
    assert "may have taken effect" in search.floor.results[0].text


def test_a_write_that_raises_counts_and_one_that_hangs_is_undone():
    class Worn(Typewriter):
        @action(irreversible=False)
        def type_letter(self, letter: str):
            self.paper += letter
            if letter == "!":
                raise RuntimeError("jammed")
            if letter == "?":
                time.sleep(3)

    model = Script(typing("a!?b", call("read")), answer())
    search, _, _ = run_search(model, environment=box(Worn, timeout=1), budget=DEEP)
    assert [result.code for result in search.root.children[0].results] == [0, Code.TOOL_ERROR, Code.TIMEOUT, 0, 0]
    assert responses(search.root.children[0])[-1] == "a!b"


def test_a_write_that_does_not_replay_fails_the_query():
    class Lottery(Typewriter):
        @action(irreversible=False)
        def type_letter(self, letter: str):
            return uuid.uuid4().hex

    with pytest.raises(ToolgroveError, match="type_letter gave another result"):
        run_search(Script(typing("a"), typing("b"), give_up(), READ), environment=box(Lottery))


def test_reads_of_one_reply_run_together_and_writes_in_order():
    meeting = threading.Barrier(2, timeout=5)

    class Desk(Typewriter):
        @observation
        def meet(self, who: str):
            meeting.wait()
            return self.paper

    both = call("meet", who="a"), call("meet", who="b")
    model = Script(reply(*both, *typing("abc").message.calls, *both), answer())
    search, _, _ = run_search(model, environment=box(Desk), budget=DEEP)
    assert responses(search.root.children[0]) == ["", "", None, None, None, "abc", "abc"]
