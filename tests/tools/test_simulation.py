import asyncio
import json

import pytest
from jsonschema import Draft202012Validator

from engine.core.errors import Outage
from engine.core.folder import Folder
from engine.core.tools import Binding, Observation, ToolSpec
from engine.toolbench.schemas import read_samples, sample_of
from engine.tools.recording import Key, Recording
from engine.tools.replay import Replies, Simulator
from tests.support.scripted import Script, call, reply

PARAMETERS = {"properties": {"port": {"type": "string", "description": "The name of a port."}}}
TIDE = Binding(ToolSpec("tide", "The time of high tide.", PARAMETERS), "toolbench", ("Sea", "tides", "tide"))


def ask(replies, port="Oban"):
    return asyncio.run(replies.tape(port).call(TIDE, {"port": port}))


def shape_of(request):
    return request.tools[0].parameters["properties"]["response"]


def test_a_simulated_reply_is_marked_and_stays_so(tmp_path):
    recording = Recording(Folder(str(tmp_path)))
    real = Observation(json.dumps({"error": "", "response": "{'high': '05:55', 'metres': 4.2}"}))
    recording.add(Key(TIDE.source, TIDE.address, {"port": "Brest"}), real)
    model = Script(*(reply(call("respond", response={"high": time})) for time in ("06:10", "07:20")))

    def replies():
        return Replies(replay=recording, record=recording, simulator=Simulator(model))

    assert ask(replies(), "Brest") == real
    made_up = Observation('{"error": "", "response": {"high": "06:10"}}', simulated=True)
    assert ask(replies()) == ask(replies()) == ask(Replies(replay=recording)) == made_up

    ask(replies(), "Mull")
    question = model.requests[1].messages[-1].content
    for part in ("The time of high tide.", "The name of a port.", "Brest", "05:55", "Mull"):
        assert part in question
    assert "06:10" not in question
    assert shape_of(model.requests[1])["properties"]["metres"] == {"type": "number"}

    recording.add(Key(TIDE.source, TIDE.address, {"port": "Oban"}), real)
    assert recording.find(Key(TIDE.source, TIDE.address, {"port": "Oban"}), "tide") == real


@pytest.mark.parametrize(
    "written",
    [
        reply(call("respond", high=6)),
        reply(call("respond", response='{"high": 6}')),
        reply(thought='Here:\n```json\n{"error": "", "response": {"high": 6}}\n```'),
    ],
)
def test_replies_of_a_model_without_a_grammar(written):
    result = ask(Replies(simulator=Simulator(Script(reply(thought="Hm."), written))))
    assert json.loads(result.text) == {"error": "", "response": {"high": 6}}


def test_seeds_follow_the_call_and_a_useless_model_is_an_outage():
    model = Script(*[reply(thought="{")] * 9)
    for port in ("Oban", "Mull", "Oban"):
        with pytest.raises(Outage, match="no usable reply for tide in 3 tries"):
            ask(Replies(simulator=Simulator(model)), port)
    seeds = [request.seed for request in model.requests]
    assert seeds[:3] == seeds[6:]
    assert len(set(seeds)) == 6


def test_a_template_gives_the_shape():
    template = {
        "days": [{"metres": "float", "_list_length": 7}],
        "tags": ["list of int with length 8"],
        "x": "NoneType",
    }
    model = Script(reply(call("respond", response={"x": ""})))
    ask(Replies(simulator=Simulator(model, samples={TIDE.address: sample_of(template)})))
    shape = Draft202012Validator(shape_of(model.requests[0]))
    assert shape.is_valid({"days": [{"metres": 4.2}], "tags": [1], "x": ""})
    assert not shape.is_valid({"days": [{"metres": "4"}], "tags": [1], "x": ""})
    assert sample_of('{"a": "int", "b": {"c": "bool", "d": "st') == {"a": 0, "b": {"c": False}}
    assert sample_of({"message": "str"}) is None


def test_real_templates_give_bounded_shapes(shared):
    def values(schema):
        if "items" in schema:
            return schema["maxItems"] * values(schema["items"])
        return sum(map(values, schema.get("properties", {}).values())) or 1

    samples = read_samples([shared / "data/stabletoolbench/queries/G3_instruction.json"])
    model = Script(*[reply(call("respond", response=[1]))] * len(samples))
    for sample in samples.values():
        ask(Replies(simulator=Simulator(model, samples={TIDE.address: sample})))
    assert len(samples) > 10
    assert max(values(shape_of(request)) for request in model.requests) <= 72
