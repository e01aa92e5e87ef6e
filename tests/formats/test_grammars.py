"""Whatever a grammar lets through must parse to a valid call. Random logits stand in for the worst model."""

import functools

import pytest
import torch

from engine.core.calls import check_arguments
from engine.core.model import Call, Request, assistant
from engine.formats.base import FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.inference.plan import Settings
from engine.inference.sources import plan_tools
from engine.inference.tasks import resolve_tasks
from engine.models.constraint import Grammars
from engine.models.local.generation import Generation
from engine.models.local.sampling import Sampler
from engine.models.text import TextRequest
from engine.toolbench.queries import read_queries
from tests.support.scripted import tide
from tests.support.searching import PACK, toolbox
from tests.support.templates import carrying
from tests.support.tiny import tokenizer


def depth(metres: int, exact: bool = False, ports: list[str] | None = None): ...


REQUEST = Request(PACK.opening("When?", ""), (*toolbox(tide, depth).tools, PACK.finish_tool()), max_tokens=60)


@functools.cache
def setup(name):
    """The markers are single added tokens, as they are in real models."""
    words = carrying("", "<tool_call></tool_call>") if name == "hermes" else tokenizer()
    template = None if name == "xlam" else words
    kind = {"toolllama": ToolLlama, "hermes": Hermes, "xlam": Xlam}[name]
    return kind(PACK, FormatOptions(template=template, max_calls=2)), words, Grammars(words.hf, len(words.hf), [2])


NAMES = ["toolllama", "hermes", "xlam"]


@pytest.mark.parametrize("name", NAMES)
def test_random_logits_give_valid_calls_even_when_cut(name):
    format, words, grammars = setup(name)
    specs = {tool.name: tool for tool in REQUEST.tools}
    torch.manual_seed(0)
    cut = 0
    for seed in range(8):
        request = TextRequest(prompt="", max_tokens=60, temperature=1, seed=seed)
        generation = Generation(
            request,
            [1],
            max_tokens=60,
            constraint=grammars.start(format.grammar(REQUEST)),
            decode=words.decode,
            end_tokens=[2],
            sampler=Sampler(request),
        )
        while not generation.done:
            generation.advance(torch.randn(len(words.hf)))
        result = generation.result()
        completion = format.parse(result.text)
        assert completion.problem is None and completion.message.calls, result.text
        assert all(check_arguments(specs[c.name], c.values())[1] == "" for c in completion.message.calls)
        cut += result.cut
    assert cut


@pytest.mark.parametrize("name", NAMES)
def test_the_supervised_reply_is_in_the_grammar_and_an_invented_name_is_not(name):
    format, words, grammars = setup(name)
    thought = None if name == "hermes" else "Look it up."

    def accept(call):
        text = format.supervise(assistant(thought, call))
        constraint = grammars.start(format.grammar(REQUEST))
        constraint.accept(words.hf.encode(text, add_special_tokens=False))
        assert constraint.close() == []
        return format.parse(text).message.calls

    call = Call("tide", '{"port": "Tromsø \\" <b>"}')
    assert accept(call) == (call,)
    unordered = Call("depth", '{"ports": ["Oban"], "exact": true, "metres": 3}')
    assert accept(unordered) == (unordered,)
    for wrong in (
        Call("depth", '{"exact": true}'),
        Call("tides", '{"port": "x"}'),
        Call("tide", '{"port": 5}'),
        Call("tide", "{}"),
    ):
        with pytest.raises(RuntimeError):
            accept(wrong)


def test_real_queries_have_grammars(shared):
    format, _, grammars = setup("toolllama")
    queries = [q for path in (shared / "data/stabletoolbench/queries").iterdir() for q in read_queries(str(path))]
    for task in resolve_tasks(queries, plan_tools(Settings()), ""):
        request = Request(REQUEST.messages, tuple(binding.spec for binding in task.bindings))
        assert grammars.start(format.grammar(request)).forced(10)
