"""How a local model's reply is made: freely first, with reasoning apart, and under the grammar only to repair it."""

import asyncio
import json
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

from engine.core.calls import flaw
from engine.core.model import Call, Message, Request
from engine.formats.base import THINK, FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.toolllama import ToolLlama
from engine.models.local import runtime
from engine.models.local.sampling import Sampler
from engine.models.reply import Reply
from engine.models.text import TextModel, TextRequest
from engine.models.tokenizer import Tokenizer
from engine.toolbench.importer import read_steps
from tests.models.test_local import SYSTEM, running
from tests.support.scripted import Texts
from tests.support.searching import OWN, PACK, toolbox
from tests.support.tiny import plain_model, save_tiny, tokenizer

REQUEST = Request((Message("user", "When?"),), tuple(toolbox().tools), max_tokens=60, reasoning_tokens=40)
HERMES = Hermes(OWN, FormatOptions())
BREST = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def wanting(llama, monkeypatch):
    """The real runtime, with a model that writes each of `texts` in turn, as far as the grammar lets it."""

    def complete(*texts, request=REQUEST):
        scripts = [[*tokenizer().encode(text), 2] for text in texts]

        class Wilful(Sampler):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.script, self.start = scripts.pop(0), None

            def choose(self, logits, tokens, allowed):
                wanted = self.script.pop(0) if self.script else 2
                return wanted if allowed is None or allowed[wanted] else super().choose(logits, tokens, allowed)

        monkeypatch.setattr(runtime, "Sampler", Wilful)

        async def main():
            async with running(llama, speculate=False) as backend:
                return await TextModel(backend, HERMES, constrain=True, markers=THINK).complete(request)

        return asyncio.run(main())

    return complete


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("Since 3 < 4, it is 06:10.", 0),
        ("", 0),
        ("Now. <tool_call>{'arguments':{'exact':True,'metres':2},'name':'depth'}</tool_call> Wait.", 1),
        ('<tool_call>{"name": "Finish", "arguments": {"return_type": "give_up_and_restart"}}</tool_call>', 1),
    ],
)
def test_a_valid_reply_is_never_changed(wanting, text, calls):
    completion = wanting(text)
    assert (completion.message, completion.repaired) == (HERMES.parse(text).message, False)
    assert (len(completion.message.calls), completion.problem) == (calls, None)


def test_recorded_calls_after_a_thought_of_several_lines_are_never_changed(shared):
    steps = [step for path in (shared / "data/toolbench/answer").rglob("*.json") for step in read_steps(str(path))]
    format, several_lines = ToolLlama(PACK, FormatOptions()), 0
    for request, said in steps:
        if not said.calls or flaw(said.calls, request.tools):
            continue
        reply = format.supervise(replace(said, content=f"{said.content or 'I go on.'}\n\n1. Call it."))
        message = format.parse(reply).message
        completion = asyncio.run(TextModel(Texts(reply), format, constrain=True).complete(request))
        assert (completion.message, completion.repaired) == (message, False)
        several_lines += "\n" in (message.content or "")
    assert several_lines > 10


@pytest.mark.parametrize(
    "bad", ['{"name": "tides", "arguments": {}}', '{"name": "tide", "arguments": {"port": 5}}', "tide"]
)
def test_invalid_calls_are_written_again_after_the_same_reasoning_and_prose(wanting, bad):
    request = replace(REQUEST, max_tokens=200)
    completion = wanting(f"<think>Hm.</think>I look.\n<tool_call>\n{bad}\n</tool_call>", "", request=request)
    message = completion.message
    assert (message.reasoning, message.content, completion.repaired) == ("Hm.", "I look.", True)
    assert message.calls and flaw(message.calls, REQUEST.tools) is None


def test_a_call_that_the_token_limit_ends_is_not_made_into_a_whole_one(wanting):
    completion = wanting(BREST, "", request=replace(REQUEST, max_tokens=9))
    assert (completion.cut, completion.repaired, completion.message.calls) == (True, False, ())


def test_a_required_call_is_forced_only_where_none_was_made(wanting):
    required = replace(REQUEST, calls="required")
    assert not wanting(BREST, request=required).repaired
    assert wanting("No.", "", request=required).message.calls


def test_a_less_than_sign_or_a_draft_does_not_end_the_reasoning(wanting):
    reasoning = 'Since 3 < 4, <tool_call>{"name": "depth"}</tool_call> is wrong.'
    message = wanting(f"<think>{reasoning}</think>{BREST}").message
    assert (message.reasoning, message.content, message.calls) == (
        reasoning,
        None,
        (Call("tide", '{"port": "Brest"}'),),
    )


def test_reasoning_has_its_own_budget(wanting):
    completion = wanting("<think>" + " very" * 30 + "</think>" + " so" * 55)
    assert (completion.message.content.count("so"), completion.cut) == (55, False)
    endless = wanting("<think>" + " very" * 500)
    assert (endless.message.reasoning.count("very"), endless.message.content.count("very")) == (37, 60)
    assert wanting(" so" * 100).usage.completion == 60
    assert wanting("<think> very", request=replace(REQUEST, reasoning=False)).message.reasoning is None


def test_reasoning_that_shares_the_limit_is_never_the_answer(wanting):
    completion = wanting("<think>" + " very" * 500, request=replace(REQUEST, reasoning_tokens=None))
    assert (completion.message.content, completion.cut, completion.usage.completion) == ("", True, 60)
    assert completion.problem


def test_with_byte_fallback_a_stream_is_the_start_of_a_reply_wherever_that_is_cut(tmp_path):
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "a"]
    words = tokenizers.Tokenizer(tokenizers.models.BPE({n: id for id, n in enumerate(names)}, [], byte_fallback=True))
    words.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    in_bytes, written = Tokenizer(str(tmp_path)), "潮\n😀".encode() + b"\x80" + "ø!".encode()
    for size in range(1, len(written) + 1):
        heard = []
        request = TextRequest(prompt="a" * 4, max_tokens=size, listener=heard.append)
        reply = Reply.within(99, request, in_bytes, constraint=None, end_tokens=())
        for byte in written[:size]:
            reply.take(byte)
        text = reply.result().text
        assert (text, "".join(heard)) == (written[:size].decode(errors="replace"), text.rstrip("\ufffd"))


def replies(path, *requests):
    async def main():
        async with running(path) as backend:
            return [(await backend.generate(request)).text for request in requests]

    return asyncio.run(main())


def test_the_first_attempt_follows_the_generation_config_and_a_retry_differs(tmp_path):
    path = save_tiny(tmp_path, initializer_range=0.02, tie_word_embeddings=True)
    first = TextRequest(prompt=SYSTEM, max_tokens=12, temperature=None)
    retries = [replace(first, retry=True, seed=seed) for seed in (1, 2)]
    greedy, again, *others = replies(path, first, replace(first, seed=1), *retries)
    assert greedy == again and len({greedy, *others}) == 3
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3.0, "eos_token_id": 2}))
    ids = torch.tensor([tokenizer().encode(SYSTEM)])
    penalised = tokenizer().decode(plain_model(path).generate(ids, max_new_tokens=12)[0, ids.shape[1] :].tolist())
    assert replies(path, first) == [penalised] != [greedy]


@pytest.mark.parametrize(
    ("config", "possible"),
    [
        ({}, {0, 1, 2, 3}),
        ({"top_k": 2}, {0, 1}),
        ({"top_p": 0.8}, {0, 1, 2}),
        ({"min_p": 0.6}, {0, 1}),
        ({"temperature": 0.01}, {0}),
    ],
)
def test_a_config_that_samples_is_followed(config, possible):
    request = TextRequest(prompt="", max_tokens=1, temperature=None)
    sampler = Sampler(request, transformers.GenerationConfig(do_sample=True, **config))
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().numpy()
    assert {sampler.choose(logits, [0] * place) for place in range(200)} == possible
