"""ToolFuse's surface, and objects of the real package."""

import asyncio
import datetime
import json
import subprocess
import sys
import textwrap

import pytest

from engine import Action, InputError, MultiTool, Observation, Tool, action, observation, tool
from engine.core.plugins import Reference
from engine.core.tools import Effect
from engine.tools.python import PythonTools
from engine.tools.settings import Overrides
from tests.support.toolfuse_package import PAPER, install_toolfuse


class Log(Tool):
    """A ship's log."""

    def __init__(self):
        super().__init__()
        self.lines = []

    @action(irreversible=False)
    def write(self, text: str, day: datetime.date | None = None) -> int:
        """Add a line.

        Args:
            text: What happened.
        """
        self.lines.append((text, day))
        return len(self.lines)

    @action(irreversible=True)
    async def radio(self):
        return "sent"

    @observation
    def count(self) -> int:
        return len(self.lines)

    @property
    def broken(self):
        raise AssertionError("a property was evaluated")


def names(entries):
    return [entry["name"] for entry in entries]


def effects(*sources, rules=()):
    return {binding.spec.name: binding.spec.effect for binding in PythonTools(sources, Overrides(rules)).bindings}


def test_schemas_and_look_up():
    log = Log()
    assert names(log.json_schema()) == ["write", "radio", "count"]
    assert names(log.json_schema(actions_only=True, exclude_names=["radio"])) == ["write"]
    write, _, count = log.json_schema()
    assert write["description"] == "Add a line." and write["parameters"]["required"] == ["text"]
    assert write["parameters"]["properties"]["text"] == {"type": "string", "description": "What happened."}
    assert count == {"name": "count", "parameters": {"type": "object", "properties": {}, "required": []}}
    assert (type(log.find_action("write")), type(log.find_action("count"))) == (Action, Observation)
    assert (log.find_action("lines"), log.context(), log.type()) == (None, "A ship's log.", "Log")


def test_use_checks_and_converts_arguments():
    log = Log()
    write = log.find_action("write")
    assert log.use(write, "calm", day="2024-03-01") == log.observe(log.find_action("count")) == 1
    assert log.lines == [("calm", datetime.date(2024, 3, 1))]
    assert asyncio.run(log.use(log.find_action("radio"))) == "sent"
    for wrong in ({}, {"text": 5}, {"text": "a", "wind": 3}):
        with pytest.raises(ValueError, match=r"write: .*(text|wind)"):
            log.use(write, **wrong)
    with pytest.raises(ValueError, match="is an action"):
        log.observe(write, text="a")
    assert len(log.lines) == 1


def test_adding_merging_and_wrapping():
    def write(text: str):
        return "other"

    def depth(metres: float = 1):
        return metres

    other = Tool()
    other.add_action(write)
    other.add_observations([depth])
    assert other.json_schema()[1]["parameters"]["properties"] == {"metres": {"type": "number", "default": 1}}
    merged, wrapping = Log(), Log()
    merged.merge(other)
    wrapping.wraps = other
    for both in (merged, wrapping, MultiTool([Log(), other])):
        assert names(both.json_schema()) == ["write", "radio", "count", "depth"]
        assert both.use(both.find_action("write"), text="a") == 1


def test_tool_takes_a_function_a_class_or_an_object():
    class Counter:
        def __init__(self, start=0):
            self.value = start

        def add(self, amount: int):
            self.value += amount

        @observation
        def close(self):
            return self.value

        def _hidden(self): ...

    made, counter = tool(Counter)(5), Counter()
    made.use(made.find_action("add"), amount=2)
    tool(counter).find_action("add")(amount=3)
    assert (isinstance(made, Tool), made.value, counter.value) == (True, 7, 3)
    assert effects(made) == effects(counter) == effects(Counter) == {"add": Effect.IRREVERSIBLE, "close": Effect.READ}
    assert names(tool(names)().json_schema()) == ["names"]


def test_the_user_can_overrule_an_effect():
    assert list(effects(Log).values()) == [Effect.WRITE, Effect.IRREVERSIBLE, Effect.READ]
    assert list(effects(Log, rules=["radio=read", "*=irreversible"]).values()) == [
        "irreversible",
        "read",
        "irreversible",
    ]


def test_a_file_offers_each_tool_once(tmp_path):
    source = """
        from engine import MultiTool, Tool, action, observation, tool
        class Base(Tool):
            @observation
            def a(self): ...
        class Derived(Base):
            @action(irreversible=False)
            def b(self): ...
        class Sized(Tool):
            def __init__(self, size): ...
            @observation
            def c(self): ...
        def d(): ...
        D = tool(d)
        sized = Sized(3)
        both = MultiTool([sized])
    """
    (tmp_path / "t.py").write_text(textwrap.dedent(source))
    assert list(effects(Reference.parse(str(tmp_path / "t.py")))) == ["b", "a", "d", "c"]
    with pytest.raises(InputError, match=r"Sized\(\) failed: TypeError"):
        effects(Reference.parse(f"{tmp_path / 't.py'}:Sized"))


def test_an_object_that_cannot_be_copied_is_refused_before_the_run(tmp_path):
    log = Log()
    with (tmp_path / "log").open("w") as log.file, pytest.raises(InputError, match="give a class or a file"):
        effects(log)


def test_objects_of_the_real_toolfuse_package(tmp_path):
    install_toolfuse(tmp_path)
    source = """
        def shout(text: str) -> str:
            '''Shout.'''
            return text.upper()

        def main():
            import json, engine
            from tests.support.scripted import Script, answer, call, give_up, reply
            typed = [reply(call("type_letter", letter=letter)) for letter in "cxa"]
            steps = *typed[:2], give_up(), typed[2], reply(call("read"), call("shout", text="hi")), answer()
            shouter = toolfuse.tool(shout)
            for tools, effects in [
                ([Paper, shouter], []),
                ([toolfuse.MultiTool([Paper(), shouter()])], ["type_letter=write"]),
            ]:
                run = engine.infer(
                    "q", tools=tools, effects=effects, backbone_model=lambda: Script(*steps), local=True,
                    method="DFS_woFilter_w2", single_chain_max_step=30, output_answer_file=FOLDER + str(len(tools)),
                )
                path = run.answer(0)["compare_candidates"][0]
                print(json.dumps([json.loads(node["observation"])["response"] for node in path[-5:-2:2]]))
        main()
    """
    script = f"import sys; sys.path.append({str(tmp_path)!r}); FOLDER = {str(tmp_path / 'run')!r}"
    result = subprocess.run(
        [sys.executable, "-c", script + PAPER + textwrap.dedent(source)], capture_output=True, text=True
    )
    assert list(map(json.loads, result.stdout.splitlines())) == [["cxa", "HI"], ["ca", "HI"]], result.stderr
