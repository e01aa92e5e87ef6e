"""The native format, with the real chat template of each model family."""

import pytest
import torch

from engine.core.errors import InputError
from engine.core.literals import dump
from engine.core.model import Call, Message, Request, assistant
from engine.core.tools import ToolSpec
from engine.formats.base import FormatOptions, left_open, read_reply
from engine.formats.dialects import DIALECTS, parse_calls
from engine.formats.native import Native, NoTools
from engine.inference.plan import Settings
from engine.models.constraint import Grammars
from engine.models.local.generation import Generation
from engine.models.local.sampling import Sampler
from engine.models.plan import plan_prompts
from engine.models.text import TextModel, TextRequest
from tests.support.scripted import Texts
from tests.support.searching import OWN, run_search
from tests.support.templates import carrying, family

FAMILIES = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "Qwen-QwQ-32B": "Hermes",
    "qwen3_5_think": "Qwen XML",
    "qwen3_5_nothink": "Qwen XML",
    "qwen3_6": "Qwen XML",
    "qwen3_coder": "Qwen XML",
    "llama3_1": "Llama",
    "llama3_2": "Llama",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral list",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3",
    "ibm-granite-granite-4.0": "Hermes",
    "glm4moe": "GLM",
    "glm4_7": "GLM",
    "gptoss": "gpt-oss",
    "gemma4": "Gemma",
    "google-gemma-4-31B-it": "Gemma",
    "nemotron_3_nano": "Qwen XML",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron list",
    "LFM2-8B-A1B": "LFM",
    "LFM2.5-Instruct": "LFM",
    "lfm2_2_5": "LFM",
    "lfm2_2_5_v3": "LFM",
    "deepseekv3": "DeepSeek V3",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "HuggingFaceTB-SmolLM3-3B": "Hermes",
}
KINDS = {"port": "string", "code": "string", "days": "integer", "depth": "number", "exact": "boolean", "boat": "object"}
PROPERTIES = {name: {"type": kind, "description": "A value."} for name, kind in KINDS.items()}
PROPERTIES["stops"] = {"type": "array", "items": {"type": "string"}, "description": "Ports."}
PROPERTIES["unit"] = {"type": "string", "enum": ["m", "ft"], "description": "A unit."}
TOOLS = (
    ToolSpec("plan.trip", "Plan a trip.", {"type": "object", "properties": PROPERTIES, "required": ["port", "days"]}),
    ToolSpec("plan", "List the plans.", {"type": "object", "properties": {}}),
)
# Not in the schema's order. `code` looks like a number, and is text.
VALUES = {"unit": "ft", "days": -3, "stops": ["Oban", "Mull"], "port": 'Tromsø, "3 < 4" (a)', "code": "007"}
VALUES |= {"exact": False, "depth": 1.5, "boat": {"crew": [1, 2], "name": "Tern"}}
TRIP, PLAN = Call("plan.trip", dump(VALUES), "call00001"), Call("plan", "{}", "call00002")
REQUEST = Request((Message("user", "Plan it."),), TOOLS, max_tokens=80)


class Family:
    def __init__(self, name):
        self.name, self.words = name, family(name)
        self.format = Native(OWN, FormatOptions(template=self.words, max_calls=2))
        self.grammars = Grammars(self.words.hf, len(self.words.hf), [2])
        self.opened = left_open(self.format.render(REQUEST))

    def read(self, text):
        return read_reply(self.format, self.opened + text, TOOLS)

    def accepts(self, *calls):
        """Whether the grammar takes the calls as the template writes them, after the reasoning."""
        text = self.format.supervise(assistant(None, *calls))
        text = text.rpartition("</think>")[2]
        constraint = self.grammars.start(self.format.grammar(REQUEST))
        try:
            constraint.accept(self.words.hf.encode(text, add_special_tokens=False))
        except RuntimeError:
            return False
        return constraint.close() == []


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return Family(request.param)


def calls_of(completion):
    assert completion.problem is None
    return [(call.name, call.values()) for call in completion.message.calls]


def test_what_the_template_writes_is_read_back(model):
    assert model.format.habits.dialect is DIALECTS[FAMILIES[model.name]]
    calls = (TRIP, PLAN) if model.format.habits.parallel else (TRIP,)
    text = model.format.supervise(assistant(None, *calls))
    assert calls_of(model.read(text)) == [(call.name, call.values()) for call in calls]
    assert model.read(text).message.content is None
    assert model.read(model.format.supervise(assistant("It is 06:10."))).message == assistant("It is 06:10.")
    # An endpoint that leaves the call in its text does not say which family wrote it.
    assert calls_of(parse_calls(text.rpartition("</think>")[2], TOOLS))[0] == (TRIP.name, VALUES)


def test_the_grammar_takes_those_calls_and_no_invalid_one(model):
    assert model.accepts(TRIP) and model.accepts(PLAN)
    if model.format.habits.parallel:
        assert model.accepts(PLAN, TRIP)
    assert not model.accepts(Call("plan.trips", dump(VALUES), "call00001"))
    for wrong in ({"port": "Oban"}, VALUES | {"days": "x"}, VALUES | {"unit": "km"}, VALUES | {"other": 1}):
        assert not model.accepts(Call(TRIP.name, dump(wrong), "call00001")), wrong


def test_the_worst_model_can_only_write_offered_names(model):
    torch.manual_seed(0)
    asked = TextRequest(prompt="", max_tokens=400, temperature=1)
    request = Request(REQUEST.messages, TOOLS[1:])
    constraint = model.grammars.start(model.format.grammar(request))
    options = {"constraint": constraint, "decode": model.words.decode, "end_tokens": [2], "sampler": Sampler(asked)}
    generation = Generation(asked, [1], max_tokens=400, **options)
    while not generation.done:
        generation.advance(torch.randn(len(model.words.hf)))
    assert calls_of(model.format.parse(generation.result().text, TOOLS))[0] == ("plan", {})


def test_reasoning_is_kept_apart_and_goes_back(model):
    if not model.format.habits.reasoning_key:
        assert "Because" not in model.format.render(Request(step(reasoning="Because 3 < 4."), TOOLS))
        return
    assert "Because 3 < 4." in model.format.render(Request(step(reasoning="Because 3 < 4."), TOOLS))
    read = model.read(model.format.supervise(Message("assistant", None, (PLAN,), reasoning="Because 3 < 4.")))
    assert (read.message.content, calls_of(read)) == (None, [("plan", {})])


def step(**fields):
    return (*REQUEST.messages, Message("assistant", None, (PLAN,), **fields), Message("tool", "none", answers=PLAN))


def test_a_search_backtracks_through_the_template(model):
    def says(*calls, text=None):
        return model.format.supervise(
            assistant(text, *(Call(name, dump(values), "call00001") for name, values in calls))
        )

    brest, oban = ("tide", {"port": "Brest"}), ("tide", {"port": "Oban"})
    hermes = "</think>" * bool(model.opened) + DIALECTS["Hermes"].write(
        [Call(name, dump(v)) for name, v in (brest, oban)]
    )
    both = says(brest, oban) if model.format.habits.parallel else hermes
    deep, give_up = says(("depth", {"metres": 3})), says(("give_up", {}))
    backend = Texts(says(brest), give_up, both, deep, give_up, says(oban), says(text="High at Oban."))
    pack = OWN.model_copy(update={"system": "Be a pilot."})
    search, outcome, _ = run_search(
        TextModel(backend, model.format, constrain=True), pack=pack, dead_ends=True, text_is_answer=True
    )
    assert (outcome.stop, search.meter.counts.malformed, search.meter.counts.repaired_replies) == ("answer", 0, 0)
    prompts = [request.prompt for request in backend.requests]
    assert all("Be a pilot." in prompt and "The time of high tide." in prompt for prompt in prompts)
    assert [index for index, prompt in enumerate(prompts) if "Take a different next step" in prompt] == [2, 5]
    assert prompts[5].count("high at Brest") >= 1 and prompts[6].count("high at Oban") == 2
    assert not any("Finish" in prompt or '"response"' in prompt for prompt in prompts)


def test_the_switch_leaves_no_reasoning_open(model):
    assert not left_open(model.format.render(Request(REQUEST.messages, TOOLS, reasoning=False)))


TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNREADABLE = TEMPLATE.replace("CALL", "RUN {{ c.function.name }} WITH {{ c.function.arguments | tojson }} END")


def test_an_unknown_marker_around_json_is_learned_whole():
    words = carrying(TEMPLATE.replace("CALL", "<use_tool> {{ c.function | tojson }}</use_tool>"))
    format = Native(OWN, FormatOptions(template=words))
    text = 'Now. <use_tool>{"name": "plan", "arguments": {}}</use_tool>'
    assert format.parse(text, TOOLS).message == assistant("Now.", Call("plan"))


def test_a_response_template_that_the_model_ships_is_used():
    words = carrying(UNREADABLE)
    call = {"open_pattern": r"RUN (?P<name>\S+) WITH ", "close": " END", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    words.hf.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    format = Native(OWN, FormatOptions(template=words))
    assert calls_of(format.parse(format.supervise(assistant(None, TRIP)), TOOLS)) == [(TRIP.name, VALUES)]


def test_auto_refuses_a_tool_template_that_it_cannot_read(tmp_path):
    carrying(UNREADABLE).hf.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"cannot read.*chatgpt_function"):
        plan_prompts(Settings(model_path=tmp_path), OWN)


@pytest.mark.parametrize("name", ["smollm2", "gemma3"])
def test_a_template_without_tools_is_no_native_format(name):
    with pytest.raises(NoTools):
        Native(OWN, FormatOptions(template=family(name)))
