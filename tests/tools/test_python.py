import asyncio
import datetime
import json
import pickle
import threading
from typing import Literal

import pydantic
import pytest

from engine.core.errors import InputError
from engine.core.plugins import Reference
from engine.core.tools import Code
from engine.tools.function import Function
from engine.tools.python import PythonTools
from tests.support.searching import toolbox


class Leg(pydantic.BaseModel):
    port: str


def book(legs: list[Leg], day: datetime.date, deck: Literal["top", "low"] = "top", schema: int = 1):
    """Book a ferry.

    Args:
        legs: The ports in order.
    """
    return {"last": legs[-1], "weekday": day.weekday(), "deck": deck, "schema": schema}


def use(box, name, **arguments):
    return asyncio.run(box.call(name, arguments))


def test_the_schema_comes_from_hints_and_the_docstring():
    spec = Function(book).spec
    assert (spec.description, spec.parameters["required"]) == ("Book a ferry.", ["legs", "day"])
    assert spec.parameters["properties"]["legs"]["description"] == "The ports in order."
    assert spec.parameters["properties"]["deck"]["enum"] == ["top", "low"]
    assert "Leg" in spec.parameters["$defs"]


def test_arguments_arrive_as_the_hinted_types():
    result = use(toolbox(book), "book", legs=[{"port": "Tromsø"}], day="2024-03-01", schema=2)
    assert json.loads(result.text)["response"] == {"last": {"port": "Tromsø"}, "weekday": 4, "deck": "top", "schema": 2}
    wrong = use(toolbox(book), "book", legs=[], day="soon")
    assert wrong.code == Code.BAD_INPUT and "day" in wrong.text


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit("no"), StopIteration("no"), TimeoutError("no")])
def test_an_exception_becomes_an_observation(error):
    def fail():
        raise error

    result = use(toolbox(fail), "fail")
    assert result.code == Code.TOOL_ERROR and f"{type(error).__name__}: no" in result.text


def test_a_hung_function_times_out():
    release = threading.Event()

    def hang():
        release.wait(30)

    assert use(toolbox(hang, timeout=0.05), "hang").code == Code.TIMEOUT
    release.set()


def test_a_file_offers_its_own_public_functions_and_travels_without_the_file(tmp_path):
    path = tmp_path / "tools.py"
    path.write_text("\ufefffrom os import getcwd\ndef _hidden(): ...\nasync def a(): ...\ndef b(): ...\n")
    whole, one = Reference.parse(str(path)), Reference.parse(f"{path}:b")
    path.unlink()
    assert list(PythonTools([pickle.loads(pickle.dumps(whole))]).functions) == ["a", "b"]
    assert list(PythonTools([one]).functions) == ["b"]
    with pytest.raises(InputError, match="two tools are named b"):
        PythonTools([whole, one])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(:", "SyntaxError"),
        ("x = 1", "expected functions"),
        ("def f(a: 'Nope'): ...", "tool f"),
        ("def Finish(): ...", "Finish"),
    ],
)
def test_a_bad_tool_file_is_named(tmp_path, source, cause):
    (tmp_path / "t.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        PythonTools([Reference.parse(str(tmp_path / "t.py"))])
