"""The real llama-server, with a tiny random model, beside transformers and the built-in runtime."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from engine.core.concurrency import run_to_end
from engine.core.errors import InputError
from engine.core.model import Message, Request
from engine.core.tools import ToolSpec, exactly
from engine.models.loading import build_model
from engine.models.plan import plan_model
from engine.models.servers.server import Server
from engine.models.settings import ModelSettings
from engine.models.tokenizer import Tokenizer
from tests.support.runtimes import generate, llama_servers, needs_llama, start_backend, write_gguf
from tests.support.tiny import plain_generate, plain_model, save_tiny, tokenizer

pytestmark = needs_llama
PROMPT = "The tide at the old harbour turns when the moon is over the hill, and"
TIDE = ToolSpec("tide", "The next high tide.", exactly(port={"enum": ["Hull", "Leith"]}, note={"type": "string"}))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    exact = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
    gguf = write_gguf(folder, Path(folder).parent / "tiny.gguf")
    return {"model_path": folder, "runtime": "llama-server", "gguf": gguf, "server_flags": exact, "max_batch_size": 2}


@pytest.fixture(scope="module")
def backend(settings):
    yield (backend := start_backend(tokenizer(), **settings))
    run_to_end(backend.aclose())


def test_tokens_and_logprobs_are_the_models_own(backend, settings):
    model = plain_model(settings["model_path"])
    expected = plain_generate(model, PROMPT, 40)
    text = generate(backend, PROMPT, 40, logprobs=True)
    assert (text.text, text.cut, text.runner, backend.capacity) == (expected, True, "llama-server", 2)
    sampled = generate(backend, PROMPT, 8, temperature=0.5, logprobs=True).tokens
    logits = model(torch.tensor([sampled.prompt + sampled.reply[:-1]])).logits[0, -8:].detach()
    assert sampled.logprobs == pytest.approx(logits.log_softmax(1)[range(8), sampled.reply].tolist(), abs=0.01)
    for logprobs in (False, True):
        stopped = generate(backend, PROMPT, 40, stop=(expected[30:42],), logprobs=logprobs)
        assert (stopped.text, stopped.cut, stopped.usage.cached) == (expected[:30], False, stopped.usage.prompt - 1)
    assert None not in stopped.tokens.logprobs


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_stream_comes_in_runs_and_is_the_reply_that_nobody_hears(backend, temperature, monkeypatch):
    asked, heard, runs, write = {"temperature": temperature, "streamable": True, "logprobs": True}, [], [], Server.write
    whole = generate(backend, PROMPT, 20, **asked)
    monkeypatch.setattr(Server, "write", lambda *given: runs.append(given[1].limit) or write(*given))
    streamed = generate(backend, PROMPT, 20, **asked, listener=lambda text: heard.append((len(runs), text)))
    assert (streamed.text, streamed.tokens.reply) == (whole.text, whole.tokens.reply)
    assert "".join(text for _, text in heard) == whole.text.rstrip("\ufffd")
    assert runs[0] == 8 and heard[0][0] == 1


def test_scores_are_the_models_own_and_keep_the_tokens_inside_a_character(backend, settings):
    logits = plain_model(settings["model_path"])(torch.tensor([tokenizer().encode(PROMPT)])).logits[0, -1].detach()
    best = logits.log_softmax(0).topk(3)
    first, *others = generate(backend, PROMPT, grammar='start: "a𝄞"', alternatives=3, logprobs=True).tokens.scores
    assert first.logprob == pytest.approx(float(logits.log_softmax(0)[tokenizer().encode("a")[0]]), abs=0.01)
    assert [each.text for each in first.alternatives] == [tokenizer().decode([id]) for id in best.indices.tolist()]
    assert [each.logprob for each in first.alternatives] == pytest.approx(best.values.tolist(), abs=0.01)
    assert b"".join(each.spelt for each in others).decode() == "𝄞"
    assert (others[0].logprob, others[0].alternatives) == (-9999, ())


def test_a_retry_samples_by_its_seed(backend):
    first, again, other = (generate(backend, temperature=None, retry=True, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other


def test_it_listens_on_loopback_for_its_owner_alone_and_comes_back_when_killed(backend, settings):
    before = generate(backend).text
    (server,) = llama_servers(settings["gguf"])
    (address,) = [each.laddr for each in server.net_connections() if each.status == psutil.CONN_LISTEN]
    assert address.ip == "127.0.0.1" and server.environ()["LLAMA_API_KEY"] not in " ".join(server.cmdline())
    unkeyed = httpx.post(f"http://127.0.0.1:{address.port}/completion", json={"prompt": "a"}, trust_env=False)
    assert unkeyed.status_code == 401
    server.kill()
    assert generate(backend).text == before


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_replies_under_the_grammar_equal_the_built_in_runtimes(settings, penalty, tmp_path):
    """With stretched RoPE, and a prompt beyond the context that the GGUF names."""
    folder = shutil.copytree(settings["model_path"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": penalty}))
    shared = {"model_path": folder, "format": "hermes", "max_sequence_length": 4096}
    query = (Message("user", "When is the tide? " * (420 if penalty == 1 else 1)),)
    repaired = Request(query, (TIDE,), max_tokens=48, calls="required", logprobs=True)
    requests = [repaired, replace(repaired, calls="only"), Request(query, choices=("Solved", "Unsure"), logprobs=True)]

    async def replies(**chosen):
        model = build_model(plan_model(ModelSettings(**chosen)), threads=1)
        try:
            return [await model.complete(request) for request in requests]
        finally:
            await model.aclose()

    served, built_in = run_to_end(replies(**settings | shared)), run_to_end(replies(**shared))
    assert served[0].repaired and served[0].message.calls[0].name == "tide"
    for ours, theirs in zip(served, built_in, strict=True):
        assert (ours.message, ours.cut, ours.tokens.reply) == (theirs.message, theirs.cut, theirs.tokens.reply)
        assert ours.tokens.logprobs == pytest.approx(theirs.tokens.logprobs, abs=0.02)


def test_a_gguf_that_is_damaged_or_of_another_model_is_refused(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.models.servers.process.cache_folder", lambda name: tmp_path / name)
    (damaged := tmp_path / "damaged.gguf").write_bytes(Path(settings["gguf"]).read_bytes()[:-9999])
    with pytest.raises(InputError, match=r"^llama-server did not start: .*corrupted or incomplete"):
        start_backend(tokenizer(), **settings | {"gguf": damaged})
    words = json.loads(Path(settings["model_path"], "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["Ġthe"], vocabulary["Ġof"] = vocabulary["Ġof"], vocabulary["Ġthe"]
    (folder := shutil.copytree(settings["model_path"], tmp_path / "other")).joinpath("tokenizer.json").write_text(
        json.dumps(words)
    )
    with pytest.raises(InputError, match="its vocabulary is not that of"):
        start_backend(Tokenizer(str(folder)), **settings)
