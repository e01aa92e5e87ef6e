"""A model's own protocol: what a search offers and shows, how an attempt ends, and who keeps Finish."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.core.literals import dump
from engine.core.tools import clipped, unwrapped
from engine.data.preprocess import preprocess
from engine.data.rows import read_header, read_pairs, read_rows
from engine.formats.base import FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.native import Native
from engine.inference.plan import Settings
from engine.inference.sources import plan_tools
from engine.models.text import Prompter
from engine.tasks.suites.maths import SUITE
from tests.support import scripted
from tests.support.scripted import Script, answer, call, reply
from tests.support.searching import OWN
from tests.support.servers import chat_reply, in_turn, tool_call
from tests.support.templates import family

DFS = "DFS_woFilter_w2"
BREST, OBAN, LOST = (reply(call("tide", port=port)) for port in ("Brest", "Oban", "Atlantis"))
GIVE_UP, SAID = reply(call("give_up")), reply(thought="It is high at Oban.")
CHAT = {"backbone_model": "chatgpt_function", "base_url": "http://127.0.0.1:1"}
TEXT = {"backbone_model": "davinci", "base_url": "http://127.0.0.1:1", "chatgpt_model": "served"}


@pytest.fixture
def search(tmp_path):
    def run(*replies, tools=(scripted.tide,), **settings):
        model = Script(*replies)
        settings |= {"protocol": "own", "tools": list(tools), "output_answer_file": tmp_path / "run", "local": True}
        result = engine.infer(["When?"], backbone_model=lambda: model, **settings)
        assert not model.replies
        return result.records[0], model.requests

    return run


def planned(**given):
    return plan_tools(Settings.load(given)).with_model()


@pytest.mark.parametrize(
    ("settings", "protocol"),
    [
        (CHAT, "own"),
        (TEXT | {"format": "hermes"}, "own"),
        (CHAT | {"task": "maths"}, "own"),
        (TEXT, "finish"),
        (CHAT | {"compat": "toolbench"}, "finish"),
        (CHAT | {"text_is_answer": False}, "finish"),
        (CHAT | {"protocol": "finish"}, "finish"),
        (CHAT | {"task": replace(SUITE, coached=False)}, "finish"),
        ({"backbone_model": Script}, "finish"),
    ],
)
def test_who_keeps_finish(settings, protocol):
    pack = planned(**settings).pack
    assert (pack.protocol, "Finish" in pack.system) == (protocol, protocol == "finish")
    assert bool(pack.examples) == ("task" in settings and protocol == "finish")


@pytest.mark.parametrize(
    ("text", "protocol"),
    [
        ("system: Be brief.", "own"),
        ('system: "Be brief.\\nFinish ends it."', "finish"),
        ("finish: Stop here.", "finish"),
        ("examples: [{query: Hi, steps: [{name: Finish}]}]", "finish"),
        ("protocol: finish", "finish"),
    ],
)
def test_a_pack_that_was_made_with_finish_keeps_it(tmp_path, text, protocol):
    (tmp_path / "pack.yaml").write_text(text)
    assert planned(**CHAT, prompt_pack=tmp_path / "pack.yaml").pack.protocol == protocol


def test_a_run_that_names_no_protocol_resumes_with_finish(serve, tmp_path):
    server = serve(in_turn(chat_reply(tool_calls=[tool_call("Finish", answer().message.calls[0].arguments)])))
    settings = CHAT | {"base_url": server.url, "tools": [scripted.tide], "output_answer_file": tmp_path, "local": True}
    engine.infer(["One.", "Two."], limit=1, protocol="finish", **settings)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["settings"]["protocol"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    summary = engine.infer(["One.", "Two."], **settings).summary
    assert (summary["resumed"], summary["answered"], summary["protocol"]) == (1, 2, "finish")


@pytest.mark.parametrize(
    ("method", "offered"), [("CoT@1", False), ("DFS_woFilter_w1", False), ("CoT@2", True), (DFS, True)]
)
def test_only_a_method_that_can_use_a_dead_end_offers_to_give_up(search, method, offered):
    record, (request,) = search(answer("06:10"), method=method)
    assert [tool.name for tool in request.tools] == ["tide", "give_up"][: 1 + offered]
    assert (record.final_answer, [message.role for message in request.messages]) == ("06:10", ["user"])


def test_a_tool_of_the_users_may_be_named_give_up(search):
    @engine.observation
    def give_up() -> str:
        return "not yet"

    record, requests = search(GIVE_UP, SAID, tools=[give_up], method=DFS)
    assert (record.counts.tool_calls, requests[1].messages[-1].content, len(requests[0].tools)) == (1, "not yet", 1)


def test_only_retries_must_differ(search):
    _, requests = search(LOST, GIVE_UP, OBAN, SAID, method="CoT@2")
    assert [request.retry for request in requests] == [False, False, True, True]
    assert requests[1].messages[-1].content == "Error: LookupError: no such port"


def test_a_call_repeated_to_no_effect_is_a_dead_end(search):
    record, requests = search(BREST, BREST, BREST, SAID, method=DFS)
    assert (record.status, record.counts.loops) == ("answered", 1)
    assert "Take a different next step" in requests[-1].messages[-1].content


def test_a_call_that_changes_something_may_be_repeated(search):
    @engine.action(irreversible=True)
    def ring() -> str:
        return "rung"

    assert search(*[reply(call("ring")), BREST] * 4, SAID, tools=[ring, scripted.tide], method=DFS)[0].counts.loops == 0


@given(st.text() | st.integers() | st.lists(st.text()), st.integers(28, 90))
def test_a_result_is_shown_without_its_envelope_even_when_clipped(value, limit):
    text, bare = dump({"error": "", "response": value}), value if isinstance(value, str) else dump(value)
    shown = unwrapped(clipped(text, limit))
    assert shown == bare if len(text) <= limit else shown.endswith("...") and bare.startswith(shown[:-3])


def test_rows_keep_the_runs_protocol(search, tmp_path):
    _, requests = search(LOST, GIVE_UP, OBAN, SAID, method=DFS)
    out, format = str(tmp_path / "rows.jsonl"), Hermes(OWN, FormatOptions())
    preprocess(tool_data_dir=tmp_path / "run", output_file=out)
    assert (read_header(out).format, read_header(out).pack) == ("hermes", OWN)
    assert [row.prompt for row in read_rows(out)] == [Prompter(format).prompt(request) for request in requests[2:]]
    assert [row.reply for row in read_rows(out)] == [format.supervise(each.message) for each in (OBAN, SAID)]

    preprocess(tool_data_dir=tmp_path / "run", output_file=out, pairs=True)
    assert [("Oban" in pair.chosen, "Atlantis" in pair.rejected) for pair in read_pairs(out)] == [(True, True)]

    preprocess(tool_data_dir=tmp_path / "run", output_file=out, format="toolllama")
    last = list(read_rows(out))[-1]
    assert 'Function: {"error": "", "response": "high at Oban"}' in last.prompt and "'name': 'Finish'" in last.prompt
    assert "Action: Finish" in last.reply and "'give_up'" not in last.prompt


def test_rows_keep_the_runs_own_template_and_its_reasoning(serve, tmp_path):
    words = family("qwen3_5_think")
    words.hf.save_pretrained(tmp_path / "model")
    format = Native(OWN, FormatOptions(template=words))
    texts = [format.supervise(replace(each.message, reasoning="So.")) for each in (OBAN, SAID)]
    server = serve(in_turn(*({"choices": [{"text": text}]} for text in texts)))
    settings = TEXT | {"base_url": server.url, "format": "native", "model_path": tmp_path / "model", "local": True}
    run = engine.infer(["When?"], tools=[scripted.tide], output_answer_file=tmp_path / "run", **settings)
    assert (run.records[0].final_answer, run.summary["format"]) == ("It is high at Oban.", "native")
    preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "rows.jsonl")
    rows = list(read_rows(str(tmp_path / "rows.jsonl")))
    assert [(row.prompt, row.reply) for row in rows] == [
        (b["prompt"], t) for b, t in zip(server.bodies, texts, strict=True)
    ]


def test_a_suites_reference_rows_end_in_plain_text(tmp_path):
    preprocess(task="maths", task_cases=1, format="hermes", output_file=tmp_path / "rows.jsonl")
    last = list(read_rows(str(tmp_path / "rows.jsonl")))[-1]
    assert last.reply == SUITE.cases(1, "train")[0].answer
    assert f"<tool_response>\n{last.reply}\n" in last.prompt and "Finish" not in last.prompt
