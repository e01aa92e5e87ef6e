"""Real LangChain tools."""

import asyncio
import datetime
import json
import sys
from typing import Annotated

import cloudpickle
import pydantic
import pydantic.v1
import pytest
from langchain_core.callbacks import CallbackManagerForToolRun
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    BaseToolkit,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    tool,
)

import engine
from engine import action, observation
from engine.core.errors import InputError
from engine.core.plugins import Reference, code_digest
from engine.core.tools import Change, Code
from engine.tools.python import SOURCE, PythonTools, code_of, portable
from engine.tools.settings import Overrides
from engine.tools.toolbox import Toolbox
from tests.support import scripted


def box(*sources, effects=()):
    """The tools as a worker gets them."""
    overrides = Overrides(effects)
    tools = PythonTools(cloudpickle.loads(cloudpickle.dumps(portable(sources, overrides))), overrides)
    return Toolbox(tools.bindings, {SOURCE: tools}, timeout=20)


def use(source, /, **arguments):
    tools = box(source)
    result = asyncio.run(tools.call(tools.tools[0].name, arguments))
    reply = json.loads(result.text)
    return result.code, reply["error"] or reply["response"]


def parameters(source):
    return box(source).tools[0].parameters


FILE = '''
from langchain_core.tools import BaseTool, BaseToolkit, StructuredTool, Tool, tool

@tool(parse_docstring=True)
def tide(port: str, days: int = 1) -> str:
    """The time of high tide.

    Args:
        port: The port's name.
    """
    return f"06:10 at {port}"

def add(a: int, b: int): "Add."
def apologise(error): ...
def search(text): ...
def plain(): ...
adder = StructuredTool.from_function(add, name="sum", handle_tool_error=apologise)
both = [tide, Tool("search", lambda text: search(text), "Search.")]

class Base(BaseTool):
    description: str = "Sound."

class Depth(Base):
    name: str = "depth"
    def _run(self, port: str): ...

class Wind(Base):
    name: str = "wind"
    station: str
    def _run(self): ...

class Weather(BaseToolkit):
    def get_tools(self):
        return [Wind(station="Oban"), adder]

kit = Weather()
'''


def test_a_file_names_one_tool_with_its_schema(tmp_path, cli):
    (tmp_path / "t.py").write_text(FILE)
    _, listed, _ = cli("tools", "list", "--json", "--tools", f"{tmp_path}/t.py:tide")
    properties = {
        "port": {"type": "string", "description": "The port's name."},
        "days": {"type": "integer", "default": 1},
    }
    assert json.loads(listed) == [
        {
            "name": "tide",
            "description": "The time of high tide.",
            "parameters": {"type": "object", "properties": properties, "required": ["port"]},
            "effect": "irreversible",
            "source": "python",
        }
    ]


@pytest.mark.parametrize(
    ("ending", "name", "offered"),
    [
        ("", "", "tide plain search depth wind sum"),
        ("del kit", "", "tide plain search depth wind sum"),
        ("chosen = kit.get_tools()", "", "tide plain sum search depth wind"),
        ("__all__ = ['both', 'tide', 'Depth']", "", "tide search depth"),
        ("", ":both", "tide search"),
        ("", ":kit", "wind sum"),
        ("", ":Weather", "wind sum"),
        ("", ":Depth", "depth"),
    ],
)
def test_what_a_file_offers(tmp_path, ending, name, offered):
    (tmp_path / "t.py").write_text(FILE + ending)
    assert [spec.name for spec in box(Reference.parse(f"{tmp_path}/t.py{name}")).tools] == offered.split()


def test_a_run_takes_the_objects(tmp_path):
    @tool
    def double(number: int) -> int:
        """Double."""
        return 2 * number

    question = json.dumps({"name": "double", "number": 21})
    model = f"{scripted.__file__}:Obedient"
    engine.infer(question=question, tools=[double], backbone_model=model, local=True, output_answer_file=tmp_path / "r")
    assert any('\\"response\\": 42' in file.read_text() for file in (tmp_path / "r").rglob("*.json"))
    assert code_digest(code_of(double)) != code_digest(code_of(tool(scripted.tide)))


def test_langchain_is_not_needed_for_other_tools(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if "langchain" in name and "test" not in name]:
        monkeypatch.setitem(sys.modules, name, None)
    (tmp_path / "t.py").write_text("ports = ['Oban']\ndef tide(): return ports")
    assert use(Reference.parse(f"{tmp_path}/t.py")) == (0, ["Oban"])


class Leg(pydantic.BaseModel):
    port: str
    then: "Leg | None" = None


class Trip(pydantic.BaseModel):
    start: Leg = pydantic.Field(alias="from", description="The first leg.")
    day: datetime.date
    seats: int = pydantic.Field(2, ge=1, examples=[4])


def test_a_model_keeps_its_aliases_nesting_defaults_and_types():
    @tool(args_schema=Trip)
    def book(start, day, seats):
        """Book."""
        return {"last": start.then, "weekday": day.weekday(), "seats": seats}

    schema = parameters(book)
    assert schema["required"] == ["from", "day"]
    assert schema["properties"]["seats"] == {"type": "integer", "minimum": 1, "default": 2, "examples": [4]}
    assert list(schema["$defs"]["Leg"]["properties"]) == ["port", "then"]
    trip = {"from": {"port": "Oban", "then": {"port": "Mull"}}, "day": "2024-03-01"}
    assert use(book, **trip) == (0, {"last": {"port": "Mull", "then": None}, "weekday": 4, "seats": 2})
    code, error = use(book, **trip, seats=0)
    assert code == Code.BAD_INPUT and "seats" in error


class Old(pydantic.v1.BaseModel):
    port: str
    user: Annotated[str, InjectedToolArg] = "nobody"


class Sounder(BaseTool):
    name: str = "sound"
    description: str = "Sound."

    def _run(self, port: str, config: RunnableConfig, run_manager: CallbackManagerForToolRun | None = None):
        return port

    async def _arun(self, port: str): ...


class Waiter(Sounder):
    def _run(self, *args, **kwargs):
        raise NotImplementedError

    async def _arun(self, port: str):
        return port


class Idler(Waiter):
    def _run(self):
        """Use `_arun`."""


async def echo(port: str, type: str = ""):
    """Echo."""
    return port


DRAFT_7 = {"properties": {"port": {"$ref": "#/definitions/Port"}}, "definitions": {"Port": {"type": "string"}}}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (Sounder(), "port"),
        (Waiter(), "port"),
        (Idler(), "port"),
        (Sounder, "port"),
        (StructuredTool(name="old", func=lambda port, user: port, args_schema=Old), "port"),
        (StructuredTool(name="Sea level", func=lambda port: port, args_schema=DRAFT_7), "port"),
        (Tool("simple", lambda text: text, "Echo."), "tool_input"),
        (Tool("simple", None, "Echo.", coroutine=echo), "tool_input"),
    ],
)
def test_every_kind_of_tool_has_its_parameter(source, name):
    assert parameters(source)["properties"] == {name: {"type": "string"}}
    assert use(source, **{name: "Oban"}) == (0, "Oban")


def test_arguments_that_look_like_a_call_are_arguments():
    assert use(tool(echo), port="Oban", type="tool_call") == (0, "Oban")


class Database: ...


def test_injected_arguments_are_hidden_and_cannot_be_given(capsys):
    @tool
    def pay(
        amount: int,
        call: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
        books: Annotated[Database | None, InjectedToolArg] = None,
    ):
        """Pay."""
        return {"amount": amount, "called": bool(call), "books": books}

    @tool
    def whoami(user: Annotated[str, InjectedToolArg]):
        """Tell."""

    assert list(parameters(pay)["properties"]) == ["amount"]
    assert use(pay, amount=3) == (0, {"amount": 3, "called": True, "books": None})
    assert use(pay, amount=3, books="mine") == (Code.BAD_INPUT, "Invalid arguments: unknown parameter books")
    assert use(whoami) == (Code.BAD_INPUT, "The tool cannot run, since nothing injects user.")
    assert "Every call of whoami will fail" in capsys.readouterr().err


def fail(port: str):
    """Fail."""
    raise ToolException("no such port") if port == "Atlantis" else Leg()


@pytest.mark.parametrize(
    ("handlers", "port", "code", "text"),
    [
        ({}, "Atlantis", Code.TOOL_ERROR, "no such port"),
        ({"handle_tool_error": True}, "Atlantis", Code.TOOL_ERROR, "no such port"),
        ({"handle_tool_error": lambda error: f"sorry, {error}"}, "Atlantis", Code.TOOL_ERROR, "sorry, no such port"),
        ({}, 3, Code.BAD_INPUT, "port: Input should be a valid string"),
        ({"handle_validation_error": "name a port"}, 3, Code.BAD_INPUT, "name a port"),
        # A validation that fails inside the tool may follow a write.
        ({}, "Oban", Code.TOOL_ERROR, "Field required"),
        ({"handle_validation_error": True}, "Oban", Code.TOOL_ERROR, "validation error"),
    ],
)
def test_errors_are_observations(handlers, port, code, text):
    result = use(StructuredTool.from_function(fail, **handlers), port=port)
    assert result[0] == code and text in result[1]


IMAGE = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}


@pytest.mark.parametrize("handles", [False, True])
@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("2 rows", "2 rows"),
        ({"rows": 2}, {"rows": 2}),
        ([{"type": "text", "text": "A chart."}, IMAGE], "A chart.\n(image: image/png)"),
        ([{"type": "file", "name": "a.txt"}], [{"type": "file", "name": "a.txt"}]),
        ([], []),
    ],
)
def test_the_model_sees_the_content_and_not_the_artifact(content, shown, handles):
    given = {"response_format": "content_and_artifact", "handle_tool_error": handles}
    assert use(StructuredTool.from_function(lambda: (content, b"\xff"), name="q", description="Q.", **given)) == (
        0,
        shown,
    )


def test_a_tool_whose_parameters_would_be_lost_is_refused():
    with pytest.raises(InputError, match=r"tool t: .*named config"):
        box(StructuredTool.from_function(lambda config="": config, name="t", description="T."))
    with pytest.raises(InputError, match="tool t: its schema has port outside `properties`"):
        box(StructuredTool(name="t", func=print, args_schema={"port": {"type": "string"}}))


def test_effects():
    def made(name, **more):
        return Tool(name, lambda text: text, "", **more)

    @tool
    @observation
    def below():
        """Read."""

    sources = made("bare"), observation(made("above")), below, made("hinted", metadata={"readOnlyHint": True})
    assert [spec.effect for spec in box(*sources).tools] == ["irreversible", "read", "read", "read"]
    assert [spec.effect for spec in box(*sources, effects=["bare=read", "above=irreversible"]).tools][:2] == [
        "read",
        "irreversible",
    ]


class Basket(BaseTool):
    name: str = "add"
    description: str = "Add."
    items: list[str] = pydantic.Field(default_factory=list)

    def _run(self, item: str):
        self.items.append(item)
        return self.items


def closed_over():
    items = []

    @tool
    @action(irreversible=False)
    def add(item: str):
        """Add."""
        items.append(item)
        return items

    class Kit(BaseToolkit):
        def get_tools(self):
            return [add]

    return Kit()


@pytest.mark.parametrize("source", [Basket(), Basket, closed_over()])
def test_each_branch_has_its_own_writes(source):
    tools = box(source, effects=["add=write"])

    async def search():
        first = Change("add", {"item": "a"}, await tools.call("add", {"item": "a"}))
        paths = {"b": [first], "c": [], "d": [first]}
        return [
            json.loads((await tools.call("add", {"item": i}, after)).text)["response"] for i, after in paths.items()
        ]

    assert asyncio.run(search()) == [["a", "b"], ["c"], ["a", "d"]]
