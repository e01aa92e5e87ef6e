import asyncio

from engine.core.task import Task
from engine.core.tools import Binding
from engine.formats.pack import load_pack
from engine.search.expand import Search
from engine.search.rules import Budget, Rules
from engine.search.strategies import solve, strategy_for
from engine.toolbench.answers import answer_file
from engine.tools.python import PythonTools
from engine.tools.toolbox import Toolbox
from tests.support import scripted

PACK = load_pack()
OWN = PACK.settled(own=True)


def toolbox(*functions, timeout=5):
    tools = PythonTools(functions or (scripted.tide, scripted.depth))
    bindings = [Binding(function.spec, "python", (name,)) for name, function in tools.functions.items()]
    return Toolbox(bindings, {"python": tools}, timeout=timeout)


def run_search(model, method="DFS_woFilter_w2", *, environment=None, task=None, pack=PACK, budget=None, **rules):
    """Returns the search, its trajectory and its answer file."""
    task = task or Task("7", "When is high tide?", ())
    search = Search(task, model, environment or toolbox(), pack, Rules(budget=Budget(**budget or {}), **rules))
    strategy = strategy_for(method)
    outcome = asyncio.run(solve(search, strategy))
    return search, outcome, answer_file(outcome)
