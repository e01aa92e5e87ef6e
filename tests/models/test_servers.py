"""What we send to vLLM and SGLang, and how any server is kept running, against stand-ins."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

import engine
from engine.core.concurrency import run_to_end
from engine.core.errors import ContextOverflow, InputError, Outage
from engine.core.folder import Folder
from engine.core.model import Message, Request, Weights, close
from engine.formats.base import Markers
from engine.models.checkpoint import fingerprint
from engine.models.loading import build_model
from engine.models.plan import plan_model
from engine.models.servers import keeper, server
from engine.models.servers.adapters import Adapters
from engine.models.settings import ModelSettings
from engine.models.text import Reasoning, TextRequest, searches_in
from tests.support import scripted
from tests.support.processes import wait_until
from tests.support.runtimes import StandIn, generate, lives, start_backend
from tests.support.serving import service
from tests.support.store import BUCKET
from tests.support.tiny import save_tiny, tokenizer
from tests.web.test_api import CALL, said
from tests.web.test_openai import ASKED, TOOLS, official

END = 2
both = pytest.mark.parametrize("runtime", ["vllm", "sglang"])


def ids(text):
    return tokenizer().hf.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "eos_token_id": [END, 0]}
    Path(folder, "generation_config.json").write_text(json.dumps(own))
    return folder


@pytest.fixture
def runtime():
    return "vllm"


@pytest.fixture
def program(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.models.servers.process.cache_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(server, "RESTART_SECONDS", 0)
    monkeypatch.setattr("engine.core.concurrency.backoff", lambda *_: 0)
    return StandIn(runtime, tmp_path)


@pytest.fixture
def start(model, program):
    """Afterwards, no process of any server that was started is left."""
    started = []

    def start(**more):
        started.append(start_backend(tokenizer(), model_path=model, **program.settings | more))
        return started[-1]

    yield start
    for backend in started:
        run_to_end(backend.aclose())
    wait_until(lambda: not any(lives(pid) for each in program.noted("starts") for pid in each["pids"]), 20)


@both
def test_ids_go_out_and_come_back_with_their_logprobs_and_cache_hits(runtime, program, start):
    backend = start()
    program.will([*ids(" high tide"), END])
    text = generate(backend, "When is it?", temperature=None, stop=("\n",), logprobs=True)
    assert (text.text, text.runner, text.cut, text.usage.cached) == (" high tide", runtime, False, 1)
    assert (text.tokens.reply, text.tokens.logprobs) == ((*ids(" high tide"), END), (-0.5,) * 3)
    generate(backend, seed=0)
    generate(backend, seed=1)
    sent, greedy, other = program.noted("requests")
    assert sent["prompt" if runtime == "vllm" else "input_ids"] == ids("When is it?")
    own = {"temperature": 0.6, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "stop_token_ids": [END, 0]}
    assert sent.items() >= {**own, "stop": ["\n"], "skip_special_tokens": False}.items() and not greedy["temperature"]
    seed = "seed" if runtime == "vllm" else "sampling_seed"
    assert sent[seed] == greedy[seed] != other[seed]
    assert backend.capacity == 10_000 // 2048
    with pytest.raises(ContextOverflow):
        generate(backend, "tide " * 2040)


def test_a_long_context_does_not_starve_a_paged_cache_of_searches():
    assert [searches_in(200_000, context) for context in (2048, 8192, 131_072)] == [97, 48, 48]


@both
def test_the_server_gets_the_grammar_and_is_held_to_it(runtime, program, start):
    backend, grammar = start(), 'start: "[" /[a-z]+/ "]"'
    program.will(ids("[") + ids("tide") + ids("]"))
    assert generate(backend, grammar=grammar, lead=" So").text == " So[tide]"
    (sent,) = program.noted("requests")
    assert (sent["structured_outputs"]["grammar"] if runtime == "vllm" else sent["ebnf"]) == grammar
    assert sent["prompt" if runtime == "vllm" else "input_ids"] == ids("Hello So")
    program.will(ids("[") + ids("a") * 9)
    cut = generate(backend, max_tokens=3, grammar=grammar)
    assert (cut.text, cut.cut) == ("[aa]", True)
    for wrong in (ids("[") + ids("7"), [*ids("["), END]):
        program.will(wrong)
        with pytest.raises(Outage, match="did not keep to the grammar"):
            generate(backend, grammar=grammar)


def test_reasoning_is_closed_at_its_budget_and_the_reply_has_its_own_tokens(program, start):
    backend, reasoning = start(), Reasoning(markers=Markers("<think>", "</think>"), tokens=3, begun=True)
    program.will(ids(" so") * 99, ids(" yes") * 99)
    text = generate(backend, max_tokens=4, reasoning=reasoning)
    assert (text.text, text.cut) == (" so so so</think> yes yes yes yes", True)
    assert [sent["max_tokens"] for sent in program.noted("requests")] == [3, 4]
    program.will(ids(" so") * 99, ids(" yes") * 99)
    heard = []
    assert generate(backend, max_tokens=4, reasoning=reasoning, listener=heard.append) == text
    assert "".join(heard) == text.text


@both
def test_the_api_streams_and_scores_a_reply_while_the_server_writes_it(runtime, program, model):
    """The server holds its last token back until the client has the call's arguments."""
    text = f"<think>Tides turn.</think>Let me see.\n{CALL}"
    program.will([*ids(text), "wait", END])
    settings = {"backbone_model": "toolllama", "model_path": model, "format": "hermes", **program.settings}
    built, arguments = build_model(plan_model(ModelSettings.load(settings)), 1), ""
    asked = {"model": "model", "messages": ASKED, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}
    try:
        with service(built, model_name="model", **settings) as client:
            api = official(client).with_options(timeout=30)
            with api.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
                for event in stream:
                    arguments = getattr(event, "arguments", arguments)
                    if arguments.endswith("}"):
                        program.go()
                streamed = stream.get_final_completion()
            whole = api.chat.completions.create(**asked)
    finally:
        run_to_end(close(built))
    ours, theirs = streamed.choices[0], whole.choices[0]
    assert said(ours) == said(theirs) == ("Tides turn.", "Let me see.", [("tide", arguments)], "tool_calls")
    assert (ours.logprobs, streamed.usage) == (theirs.logprobs, whole.usage)
    scores, best = ours.logprobs.content, [-0.1, -0.11 if runtime == "vllm" else -9999]
    assert b"".join(bytes(each.bytes) for each in scores).decode() == text and scores[0].logprob == -0.5
    likeliest = [(tokenizer().decode([100 + rank]), logprob) for rank, logprob in enumerate(best)]
    assert all([(other.token, other.logprob) for other in each.top_logprobs] == likeliest for each in scores)


def test_a_stream_that_breaks_off_goes_on_from_what_was_heard(program, start):
    backend = start()
    for replies, expected in [
        ([[*ids(" high"), "die"], [*ids(" high tide"), END]], " high tide"),
        ([[*ids(" high"), "fail"], [*ids(" low water"), END], [*ids(" sea"), END]], " high sea"),
    ]:
        program.will(*replies)
        heard = []
        assert generate(backend, listener=heard.append).text == "".join(heard) == expected
    assert program.noted("requests")[-1]["prompt"] == ids("Hello high")
    program.will(["fail"])
    with pytest.raises(Outage, match=r"failed 3 times .*no luck for \[key\]"):
        generate(backend, listener=heard.append)


@both
def test_the_settings_reach_the_server_which_is_private(runtime, program, start, tmp_path):
    (adapter := tmp_path / "lora").mkdir()
    (adapter / "adapter_config.json").write_text('{"r": 24}')
    (adapter / "adapter_model.safetensors").write_text("weights")
    settings = {"tensor_parallel": 2, "dtype": "bfloat16", "max_batch_size": 5, "cache_gb": 1, "lora_path": adapter}
    backend = start(**settings, max_sequence_length=4096, server_flags="--quantization 'f p8'")
    program.will([END])
    generate(backend)
    ((started,), (sent,)) = program.noted("starts"), program.noted("requests")
    flags, environment = started["flags"], started["environment"]
    if runtime == "vllm":
        wanted = {"tensor_parallel_size": "2", "max_num_seqs": "5", "kv_cache_memory_bytes": str(2**29)}
        wanted |= {"max_lora_rank": "32", "lora_modules": json.dumps({"name": sent["model"], "path": str(adapter)})}
        wanted |= {"structured_outputs_config": '{"backend": "guidance"}', "max_model_len": "4096"}
        wanted |= {"logprobs_mode": None, "gpu_memory_utilization": None}
        assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]) == ("1", "0")
    else:
        wanted = {"tp_size": "2", "max_running_requests": "5", "max_total_tokens": str(2**30 // 512)}
        wanted |= {"lora_paths": f"{sent['lora_path']}={adapter}", "grammar_backend": "llguidance"}
        assert not os.path.exists(flags["config"])
    assert flags.items() >= {**wanted, "dtype": "bfloat16", "quantization": "f p8", "host": "127.0.0.1"}.items()
    rope = json.loads(flags["hf_overrides" if runtime == "vllm" else "json_model_override_args"])["rope_parameters"]
    assert (rope["rope_type"], rope["factor"]) == ("linear", 2)
    assert started["key"] not in json.dumps(flags) and environment["DO_NOT_TRACK"] == "1"


@pytest.fixture
def live(model, program):
    plan = plan_model(ModelSettings(model_path=model, format="hermes", **program.settings))
    built = build_model(replace(plan, live=True, gpu_share=0.4, lora_rank=24), threads=1)
    program.will([END])
    yield built
    run_to_end(close(built))


def version(location, name, rank=24):
    weights = Weights(name, str(location))
    with Folder(weights.location).writing(weights.subfolder) as folder:
        Path(folder, "adapter_config.json").write_text(json.dumps({"r": rank}))
    return weights


async def ask(model, weights=None, **more):
    return await model.complete(Request((Message("user", "When?"),), weights=weights, **more))


def changes(program):
    return [("+" if "lora_path" in each else "-") + each["lora_name"] for each in program.noted("adapters")]


def test_a_live_server_samples_on_policy_and_only_choices_have_logprobs(program, live):
    program.will(ids("[") + ids("tide") + ids("]"))
    backend, grammar = live._inner._backend, 'start: "[" /[a-z]+/ "]"'
    text = generate(backend, grammar=grammar, temperature=0.7, on_policy=True, logprobs=True)
    assert text.tokens.logprobs == (None, *[-0.5] * len(ids("tide")), -0.5) and text.tokens.grammar == grammar
    ((started,), (sent,)) = program.noted("starts"), program.noted("requests")
    assert sent.items() >= {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}.items()
    wanted = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm", "gpu_memory_utilization": "0.4"}
    assert started["flags"].items() >= wanted.items()
    # The trainer's mask has only the usual spelling of a forced text.
    program.will(spelt := [token for letter in " tide" for token in ids(letter)])
    text = generate(backend, grammar='start: " tide"', on_policy=True, logprobs=True)
    assert (text.tokens.reply, set(text.tokens.logprobs)) == (tuple(spelt), {None})


def test_a_live_version_is_loaded_once_in_each_life_of_the_server(program, live, tmp_path):
    first, second = version(tmp_path, "a"), version(tmp_path, "b")

    async def train():
        await ask(live)
        await asyncio.gather(*(ask(live, first) for _ in range(3)))
        await ask(live, second)
        await ask(live)

    run_to_end(train())
    assert [sent["model"] for sent in program.noted("requests")] == ["model", "a", "a", "a", "b", "b"]
    program.will("die", [END])
    run_to_end(ask(live))
    assert changes(program) == ["+a", "+b", "-a", "+b"] and len(program.noted("starts")) == 2


def test_a_live_version_and_its_copy_stay_until_their_last_request_ends(program, live, s3):
    first, second = version(f"{BUCKET}/run", "a"), version(f"{BUCKET}/run", "b")
    program.will("hang", [END])

    async def overlap():
        slow = asyncio.create_task(ask(live, first))
        await asyncio.to_thread(wait_until, lambda: program.noted("requests"), 20)
        await ask(live, second)
        await ask(live, second)
        copies = [Path(each["lora_path"], "adapter_config.json") for each in program.noted("adapters")[:2]]
        assert changes(program) == ["+a", "+b"] and all(copy.exists() for copy in copies)
        slow.cancel()
        await asyncio.to_thread(wait_until, lambda: not copies[0].exists(), 20)
        assert changes(program) == ["+a", "+b", "-a"] and copies[1].exists()
        await close(live)
        assert not copies[1].exists()

    run_to_end(overlap())


def test_a_live_load_may_lose_its_reply_but_no_other_version_stands_in_for_one(program, live, tmp_path, monkeypatch):
    post = Adapters._post

    def lost(*arguments, **body):
        monkeypatch.setattr(Adapters, "_post", post)
        post(*arguments, **body)
        raise httpx.ReadError("lost")

    monkeypatch.setattr(Adapters, "_post", lost)
    run_to_end(ask(live, version(tmp_path, "a")))
    for weights, cause in [(Weights("b", str(tmp_path)), "No adapter found"), (version(tmp_path, "c", 64), "rank 64")]:
        with pytest.raises(Outage, match=cause):
            run_to_end(ask(live, weights))
    run_to_end(ask(live))
    assert [sent["model"] for sent in program.noted("requests")] == ["a", "a"]


@pytest.mark.parametrize("fault", ["die", "sicken"])
def test_a_request_outlasts_the_server(fault, program, start):
    backend = start()
    program.will(fault, [*ids(" tide"), END])
    assert generate(backend).text == " tide"
    first, second = program.noted("starts")
    assert first["key"] != second["key"]
    wait_until(lambda: not any(map(lives, first["pids"])), 20)


def test_tries_are_bounded_and_only_a_server_that_cannot_start_again_is_sick(program, start):
    backend = start()
    for reply, tries, message in [(400, 1, r"refused .*no luck for \[key\]"), ("die", 3, "failed 3 times")]:
        program.will(reply)
        with pytest.raises(Outage, match=message):
            generate(backend)
        assert len(program.noted("requests")) == tries
        backend.check_health()
    program.will([END])
    generate(backend)
    program.will("die", start="OSError: the GPU is gone")
    with pytest.raises(Outage, match=r"3 starts failed: .* the GPU is gone"):
        generate(backend)
    with pytest.raises(Outage, match="the GPU is gone"):
        backend.check_health()


def test_a_server_that_stops_answering_is_replaced_unasked(program, start, monkeypatch):
    monkeypatch.setattr(server, "CHECK_SECONDS", 0.01)
    start()
    monkeypatch.setattr("engine.models.servers.process.HEALTH_SECONDS", 0.2)
    monkeypatch.setattr("engine.models.servers.process._GRACE_SECONDS", 0.1)
    os.kill(program.noted("starts")[0]["pids"][0], signal.SIGSTOP)
    wait_until(lambda: len(program.noted("starts")) > 1, 20)


def test_a_cancelled_request_is_dropped_at_the_server(program, start):
    backend = start()
    program.will("hang", [END])

    async def cancel():
        asked = asyncio.create_task(backend.generate(TextRequest(prompt="Hello", max_tokens=4)))
        await asyncio.to_thread(wait_until, lambda: program.noted("requests"), 20)
        asked.cancel()
        await asyncio.to_thread(wait_until, lambda: program.noted("dropped"), 20)

    run_to_end(cancel())
    assert generate(backend).text == "" and len(program.noted("starts")) == 1


def test_a_server_and_its_workers_end_with_an_owner_that_is_killed(program):
    command = [sys.executable, keeper.__file__, str(program.program), "serve", "m", "--host=127.0.0.1", "--port=0"]
    hold = f"import subprocess as s, time; p = s.Popen({command}, stdin=s.PIPE, start_new_session=True); time.sleep(99)"
    owner = subprocess.Popen([sys.executable, "-c", hold], env=os.environ | {"VLLM_API_KEY": "key"})
    try:
        wait_until(lambda: program.noted("starts"), 20)
        pids = program.noted("starts")[0]["pids"]
        assert all(map(lives, pids))
    finally:
        owner.kill()
        owner.wait()
    wait_until(lambda: not any(map(lives, pids)), 20)


@pytest.mark.parametrize("runtime", ["sglang"])
def test_a_failed_start_names_its_cause_in_one_line(program, start, tmp_path):
    last = "RuntimeError: Engine core initialization failed. See root cause above."
    program.will(start=f"INFO loading\n(EngineCore) ERROR ValueError: no memory for {{key}}\n{last}")
    with pytest.raises(InputError, match=r"^sglang did not start: ValueError: no memory for \[key\] \(exit code 1\)"):
        start()
    assert "INFO loading" in (tmp_path / "servers/sglang.log").read_text()
    program.will()
    with pytest.raises(InputError, match="unrecognized arguments: --no-such"):
        start(server_flags="--no-such")
    with pytest.raises(InputError, match="has room for 1018 tokens, less than one context of 2048"):
        start(cache_gb=2**-11)
    with pytest.raises(InputError, match="no such program"):
        start(server_program=tmp_path / "absent")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 2}, "--tensor_parallel needs --runtime"),
        ({"gguf": "a.gguf"}, "--gguf needs --runtime llama-server"),
        ({"runtime": "vllm", "backbone_model": "davinci"}, "no other --backbone_model"),
        ({"runtime": "vllm", "dtype": "int8"}, "--dtype int8 is the built-in"),
        ({"runtime": "vllm", "device": "cpu"}, "its build decides"),
        ({"runtime": "sglang", "speculate": True}, "--speculate is the built-in"),
        ({"runtime": "sglang", "gguf": "a.gguf"}, "--gguf is for llama-server"),
        ({"runtime": "sglang", "server_flags": "--api_key=mine"}, "cannot hold --api_key, since"),
        ({"runtime": "sglang", "server_flags": "'open"}, "--server_flags: No closing"),
        ({"runtime": "llama-server"}, "--gguf is needed"),
        ({"runtime": "llama-server", "gguf": __file__}, "not a GGUF file"),
        ({"runtime": "llama-server", "gguf": "absent.gguf"}, "absent.gguf: No such file"),
        ({"runtime": "llama-server", "gguf": "a.gguf", "dtype": "float16"}, "decides the precision"),
        ({"runtime": "llama-server", "gguf": "a.gguf", "lora_path": "lora"}, "cannot read a PEFT adapter"),
    ],
)
def test_what_a_runtime_cannot_honour_is_refused_before_it_starts(model, settings, message):
    with pytest.raises(InputError, match=message):
        plan_model(ModelSettings(model_path=model, format="toolllama", **settings))


def test_the_built_in_runtime_keeps_the_identity_that_stored_runs_have(model):
    plan = plan_model(ModelSettings(model_path=model, format="toolllama"))
    assert plan.identity == fingerprint(model)
    assert not plan.settings.pinned().keys() & {"runtime", "tensor_parallel", "gguf", "server_program", "server_flags"}


def test_every_part_of_a_gguf_counts_and_its_place_does_not(tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def identity(name, last):
        (first := tmp_path / f"{name}-00001-of-00002.gguf").write_text("GGUF one")
        (tmp_path / f"{name}-00002-of-00002.gguf").write_text(last)
        settings = ModelSettings(model_path=tmp_path, format="toolllama", runtime="llama-server", gguf=first)
        return plan_model(settings).identity

    assert identity("a", "GGUF two") == identity("b", "GGUF two") != identity("a", "GGUF 2")


def test_a_run_names_its_runtime_and_resumes_on_no_other(model, program, tmp_path):
    program.will([*ids("At noon."), END])
    run = {"model_path": model, "format": "hermes", "tools": [scripted.tide], "output_answer_file": tmp_path / "run"}
    result = engine.infer(["When?"], local=True, **run, **program.settings)
    assert result.ok and result.summary["runner"] == "vllm"
    assert not lives(program.noted("starts")[0]["pids"][0])
    for changed in ({}, {"runtime": "sglang"}, program.settings | {"server_flags": "--quantization fp8"}):
        with pytest.raises(InputError, match=r"model was \w+ on vllm, now"):
            engine.infer(["When?"], local=True, **run, **changed)
