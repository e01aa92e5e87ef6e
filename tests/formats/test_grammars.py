"""Whatever a grammar lets through must parse to a valid call. Random logits stand in for the worst model."""

import functools

import pytest
import torch

from engine.core.errors import InputError
from engine.core.messages import Call, Message, assistant
from engine.core.model import Request
from engine.formats.base import FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.native import Native
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.local.constraint import Grammars
from engine.models.local.generation import Generation
from engine.models.text import TextRequest
from engine.models.tokenizer import Tokenizer
from engine.runs.plan import plan_tools
from engine.runs.settings import Settings
from engine.runs.tasks import resolve_tasks
from engine.search.validation import check_arguments
from engine.toolbench.queries import read_queries
from tests.support.scripted import tide
from tests.support.searching import PACK, toolbox
from tests.support.tiny import SMALL, tokenizer


def depth(metres: int, exact: bool = False, ports: list[str] | None = None): ...


REQUEST = Request(PACK.opening("When?", ""), (*toolbox(tide, depth).tools, PACK.finish_tool()), max_tokens=60)

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}CALLS{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EACH = "{% for c in m.tool_calls %}BODY{% endfor %}"
DIALECTS = {
    "tagged": EACH.replace("BODY", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    "bare": EACH.replace(
        "BODY", '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    ),
    "listed": "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
}


@functools.cache
def native_tokenizer(dialect):
    """The markers are single added tokens, as they are in real models."""
    result = Tokenizer(SMALL)
    result.hf.add_tokens(["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>"])
    result.added_tokens = result.hf.get_added_vocab()
    result.hf.chat_template = TEMPLATE.replace("CALLS", DIALECTS.get(dialect, dialect))
    return result


@functools.cache
def setup(name):
    words = native_tokenizer(name) if name in DIALECTS else tokenizer()
    kind = {"toolllama": ToolLlama, "hermes": Hermes, "xlam": Xlam}.get(name, Native)
    return kind(PACK, FormatOptions(template=words, max_calls=2)), words, Grammars(words.hf, len(words.hf), [2])


NAMES = ["toolllama", "hermes", "xlam", *DIALECTS]


@pytest.mark.parametrize("name", NAMES)
def test_random_logits_give_valid_calls_even_when_cut(name):
    format, words, grammars = setup(name)
    specs = {tool.name: tool for tool in REQUEST.tools}
    torch.manual_seed(0)
    cut = 0
    for seed in range(8):
        generation = Generation(
            TextRequest(prompt="", max_tokens=60, temperature=1, seed=seed),
            [1],
            max_tokens=60,
            constraint=grammars.start(format.grammar(REQUEST)),
            decode=words.decode,
            end_tokens=[2],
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
    thought = None if name in DIALECTS else "Look it up."

    def accept(call):
        text = format.supervise(assistant(thought, call))
        constraint = grammars.start(format.grammar(REQUEST))
        constraint.accept(words.hf.encode(text, add_special_tokens=False))
        assert constraint.close() == []
        return format.parse(text).message.calls

    call = Call("tide", '{"port": "Tromsø \\" <b>"}')
    assert accept(call) == (call,)
    for wrong in (Call("tides", '{"port": "x"}'), Call("tide", '{"port": 5}'), Call("tide", "{}")):
        with pytest.raises(RuntimeError):
            accept(wrong)


def test_a_native_prompt_holds_the_tools_and_the_history():
    format, _, _ = setup("bare")
    call = Call("tide", '{"port": "Brest"}', "call00001")
    history = (*REQUEST.messages, assistant(None, call), Message("tool", "06:10", answers=call))
    prompt = format.render(Request(history, REQUEST.tools))
    assert '"name": "depth"' in prompt
    assert '{"name": "tide", "parameters": {"port": "Brest"}}<|im_end|>\n<|im_start|>tool\n06:10' in prompt


def test_a_template_that_cannot_serve_is_refused():
    with pytest.raises(InputError, match="ignores tools"):
        Native(PACK, FormatOptions(template=tokenizer()))
    with pytest.raises(InputError, match="as JSON"):
        Native(PACK, FormatOptions(template=native_tokenizer("<call>{{ m.tool_calls[0].function.name }}</call>")))


def test_real_queries_have_grammars(shared):
    format, _, grammars = setup("toolllama")
    queries = [q for path in (shared / "data/stabletoolbench/queries").iterdir() for q in read_queries(str(path))]
    for task in resolve_tasks(queries, plan_tools(Settings()), ""):
        request = Request(REQUEST.messages, tuple(binding.spec for binding in task.bindings))
        assert grammars.start(format.grammar(request)).forced(10)
