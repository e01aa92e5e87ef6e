import asyncio
from contextlib import asynccontextmanager
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch

from engine.core.errors import ContextOverflow, InputError, Outage
from engine.models.checkpoint import Checkpoint, fingerprint
from engine.models.local import scheduler
from engine.models.local.choice import choose_runner
from engine.models.local.generation import advance_together
from engine.models.local.loading import load_model
from engine.models.local.runner import Feed, State
from engine.models.local.runtime import LocalRuntime
from engine.models.text import TextRequest
from tests.support.tiny import ARCHITECTURES, SMALL, plain_generate, plain_model, save_tiny, tokenizer

SYSTEM = "System: You look up tides, depths and ferries for the ports of the north, one step at a time. " * 3
FUSED = ("llama", "qwen3", "granite", "granitemoehybrid")
RUNNERS = dict.fromkeys(FUSED, "FusedRunner") | dict.fromkeys(("gemma2", "bloom", "mamba"), "StockRunner")


@asynccontextmanager
async def running(path, checkpoint=None, **options):
    runtime = LocalRuntime(partial(load_model, Checkpoint(path=path, **checkpoint or {})), tokenizer(), **options)
    try:
        yield runtime
    finally:
        await runtime.aclose()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("gpu_way", [False, True])
def test_samples_of_one_prompt_share_their_steps_and_are_what_each_would_be_alone(llama, monkeypatch, gpu_way):
    if gpu_way:
        monkeypatch.setattr(scheduler, "advance_all", advance_together)
    asked = [
        TextRequest(prompt=SYSTEM, max_tokens=3 + seed, temperature=0.2, seed=seed, logprobs=True, on_policy=True)
        for seed in range(12)
    ]

    async def main():
        async with running(llama, speculate=False) as runtime:
            alone, fed, forward = [await runtime.generate(each) for each in asked], [], runtime.runner.forward
            monkeypatch.setattr(runtime.runner, "forward", lambda feeds: fed.extend(feeds) or forward(feeds))
            generations = [runtime._prepare(each) for each in asked]
            runtime._scheduler.waiting.extend(generations[:-1])
            generations[1].future.cancel()
            runtime._inbox.put(generations[-1])
            together = [await asyncio.wrap_future(each.future) for each in generations if not each.future.cancelled()]
            assert runtime.cache.in_use == 0
            return [alone[0], *alone[2:]], together, sum(feed.logits for feed in fed)

    alone, together, computed = asyncio.run(main())
    for one, other in zip(alone, together, strict=True):
        assert one.tokens.reply == other.tokens.reply
        assert one.tokens.logprobs == pytest.approx(other.tokens.logprobs, abs=1e-3)
    replies = [each.tokens.reply for each in together]
    distinct = {reply[:end] for reply in replies for end in range(len(reply))}
    assert computed == len(distinct) < sum(map(len, replies)) - len(replies)


async def walk(runtime, session, query, tokens):
    """Go two steps down, back up to the first for a sibling, and back to the root. Returns (prompt, result) pairs."""
    steps = []

    async def ask(prompt):
        steps.append((prompt, await runtime.generate(TextRequest(prompt=prompt, max_tokens=tokens, session=session))))
        return prompt + steps[-1][1].text

    root = f"{SYSTEM}\nUser: {query}\nAssistant:"
    first = await ask(root)
    await ask(await ask(first + "\nFunction: 06:10\nAssistant:") + "\nFunction: closed\nAssistant:")
    await ask(first + "\nFunction: 06:10\nUser: Try another way.\nAssistant:")
    await ask(root)
    return steps


def walk_together(path, tokens, checkpoint=None, **options):
    async def main():
        async with running(path, checkpoint, **options) as runtime:
            queries = ["Tide in Brest?", "How deep is the harbour of Oban at noon today?", "Ferry to Mull?"]
            walks = await asyncio.gather(*(walk(runtime, str(i), q, tokens) for i, q in enumerate(queries)))
            assert runtime.cache.in_use == 0
            assert runtime.cache.held <= runtime.cache.bound
            return runtime, walks

    return asyncio.run(main())


def assert_equal_to_generate(walks, model, tokens):
    for prompt, result in (step for steps in walks for step in steps):
        assert result.text == plain_generate(model, prompt, tokens)


def test_a_real_model_cached_and_batched_equals_generate():
    runtime, walks = walk_together(SMALL, 12)
    assert type(runtime.runner).__name__ == "FusedRunner"
    assert_equal_to_generate(walks, plain_model(SMALL), 12)
    for steps in walks:
        first, _, _, sibling, again = (result.usage for _, result in steps)
        assert sibling.cached > first.prompt
        assert again.cached == again.prompt - 1
    shared = len(tokenizer().encode(SYSTEM)) - 1
    assert sorted(steps[0][1].usage.cached >= shared for steps in walks) == [False, True, True]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_of_model_equals_generate(tmp_path, architecture):
    path = save_tiny(tmp_path, architecture)
    runtime, walks = walk_together(path, 6)
    assert type(runtime.runner).__name__ == RUNNERS.get(architecture, "PackedRunner")
    assert_equal_to_generate(walks, plain_model(path), 6)


@pytest.mark.parametrize(("architecture", "stored"), [("granite", "BF16"), ("qwen2", "BF16"), ("llama", "F32")])
def test_a_checkpoint_that_says_bfloat16_is_computed_in_float32_and_loses_no_bit(tmp_path, architecture, stored):
    model = plain_model(save_tiny(tmp_path / "wide", architecture))
    model.to(torch.bfloat16 if stored == "BF16" else torch.float32).save_pretrained(tmp_path, max_shard_size="4MB")
    model.config.dtype = "bfloat16"
    model.config.save_pretrained(tmp_path)
    loaded, context = load_model(Checkpoint(path=str(tmp_path)))
    assert (loaded.dtype == torch.bfloat16) == (stored == "BF16")
    runner, tokens = choose_runner(loaded, context), list(range(40))
    assert type(runner).__name__ == RUNNERS.get(architecture, "PackedRunner")
    with torch.inference_mode():
        expected = plain_model(tmp_path)(torch.tensor([tokens])).logits[0]
        torch.testing.assert_close(runner.forward([Feed(State([0]), tokens, 40)]), expected, rtol=0, atol=2e-4)


def test_a_tight_cache_and_small_chunks_change_nothing(llama, monkeypatch):
    monkeypatch.setattr("engine.models.local.fused.runner.STEP_TOKENS", 16)
    runtime, walks = walk_together(llama, 6, {"max_length": 200}, cache_bytes=1568 * 260)
    assert runtime.cache.bound == 256
    assert_equal_to_generate(walks, plain_model(llama), 6)


def test_a_lora_adapter_is_applied(llama, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(plain_model(llama), config).eval()
    adapted.save_pretrained(tmp_path)
    _, walks = walk_together(llama, 6, {"lora_path": str(tmp_path)})
    assert_equal_to_generate(walks, adapted, 6)
    assert walks[0][0][1].text != plain_generate(plain_model(llama), walks[0][0][0], 6)
    assert fingerprint(str(tmp_path), "adapter_config.json") != fingerprint(llama)


def test_rope_positions_are_divided_by_the_ratio(llama):
    _, walks = walk_together(llama, 6, {"max_length": 8192, "source_length": 2048, "stretch": True})
    scaled = plain_model(llama, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0})
    assert_equal_to_generate(walks, scaled, 6)
    assert walks[0][0][1].text != plain_generate(plain_model(llama), walks[0][0][0], 6)


def test_rope_is_scaled_only_when_asked(llama, tmp_path):
    assert load_model(Checkpoint(path=llama))[1] == 2048
    assert load_model(Checkpoint(path=llama, stretch=True))[1] == 8192
    with pytest.raises(InputError, match="no RoPE"):
        load_model(Checkpoint(path=save_tiny(tmp_path, "gpt2"), stretch=True))


def test_sampling_follows_the_seed_and_not_the_batch(llama):
    async def main():
        async with running(llama) as runtime:
            requests = [TextRequest(prompt=SYSTEM, max_tokens=8, temperature=1, seed=seed) for seed in range(4)]
            together = await asyncio.gather(*map(runtime.generate, requests))
            assert [r.text for r in together] == [(await runtime.generate(request)).text for request in requests]
            assert len({r.text for r in together}) == 4

    asyncio.run(main())


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_speculation_saves_steps_and_changes_no_reply(temperature):
    note = "the ferry to Mull leaves from the north pier at ten past six, weather permitting"
    prompt = f'Note: {note}.\nCopy: {{"text": "{note}", "copies": 2}}\nNote: {note}.\nCopy:'
    grammar = 'start: " " %json {"properties": {"text": {"type": "string"}}, "required": ["text"], "type": "object"}'
    requests = [TextRequest(prompt=prompt, max_tokens=30, temperature=temperature, grammar=g) for g in (None, grammar)]

    async def main(speculate):
        async with running(SMALL, speculate=speculate) as runtime:
            with patch.object(runtime.runner, "forward", wraps=runtime.runner.forward) as forward:
                return [await runtime.generate(request) for request in requests], forward.call_count

    (plain, plain_steps), (guessed, guessed_steps) = asyncio.run(main(False)), asyncio.run(main(True))
    assert guessed == plain
    assert guessed_steps < plain_steps / 2


def test_a_stop_text_ends_the_reply(llama):
    async def main():
        async with running(llama) as runtime:
            whole = await runtime.generate(TextRequest(prompt=SYSTEM, max_tokens=20))
            stop = whole.text[30:36]
            stopped = await runtime.generate(TextRequest(prompt=SYSTEM, max_tokens=20, stop=(stop,)))
            assert whole.cut and not stopped.cut
            assert stopped.text == whole.text.partition(stop)[0]
            assert stopped.usage.completion < 20

    asyncio.run(main())


def test_cancelling_frees_the_cache_and_a_failed_step_spares_later_requests(llama, monkeypatch):
    async def main():
        async with running(llama) as runtime:
            long = asyncio.create_task(runtime.generate(TextRequest(prompt="Go", max_tokens=2000)))
            while not runtime.cache.in_use:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            long.cancel()
            with monkeypatch.context() as broken:
                await asyncio.wait([long])
                broken.setattr(runtime.runner, "forward", lambda feeds: torch.ones(2) @ torch.ones(3))
                with pytest.raises(RuntimeError):
                    await runtime.generate(TextRequest(prompt="Go", max_tokens=2))
            assert runtime.cache.held == 0
            assert (await runtime.generate(TextRequest(prompt="Go", max_tokens=2))).usage.completion == 2

    asyncio.run(main())


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_step_that_runs_out_of_memory_is_tried_again_smaller(tmp_path, architecture, capsys):
    path = save_tiny(tmp_path, architecture)

    async def main():
        async with running(path) as runtime:
            forward = runtime.runner.forward

            def scarce(feeds):
                logits = forward(feeds)
                if sum(len(feed.tokens) for feed in feeds) > 2:
                    raise torch.OutOfMemoryError
                return logits

            runtime.runner.forward = scarce
            walks = await asyncio.gather(*(walk(runtime, query, query, 3) for query in ("Tide?", "Depth?", "Ferry?")))
            runtime.check_health()
            return walks

    assert_equal_to_generate(walks := asyncio.run(main()), plain_model(path), 3)
    assert "memory ran out" in walks[0][0][1].runner
    assert capsys.readouterr().err.count("memory ran out") == 1


@pytest.mark.parametrize("architecture", ["bloom", "gemma2"])
@pytest.mark.parametrize("failing_step", [0, 1])
def test_a_models_own_cache_forgets_a_step_that_ran_out_of_memory_after_it(tmp_path, architecture, failing_step):
    path = save_tiny(tmp_path, architecture)

    async def main():
        async with running(path) as runtime:
            forward, wide = runtime.runner.forward, []

            def scarce(feeds):
                logits = forward(feeds)
                wide.extend([feeds] * (len(feeds) > 1))
                if len(feeds) > 1 and len(wide) == failing_step + 1:
                    raise torch.OutOfMemoryError
                return logits

            runtime.runner.forward = scarce
            return await asyncio.gather(*(walk(runtime, query, query, 6) for query in ("Tide?", "Depth?", "Ferry?")))

    assert_equal_to_generate(walks := asyncio.run(main()), plain_model(path), 6)
    assert "memory ran out" in walks[0][-1][1].runner


@pytest.mark.parametrize("failing", ["forward", "inherit"])
def test_a_model_whose_steps_keep_failing_is_sick(llama, failing):
    async def main():
        async with running(llama) as runtime:
            await runtime.generate(TextRequest(prompt="Go to sea", max_tokens=2))
            setattr(runtime.runner, failing, lambda *arguments: torch.ones(2) @ torch.ones(3))
            for _ in range(3):
                runtime.check_health()
                with pytest.raises(RuntimeError):
                    await runtime.generate(TextRequest(prompt="Go to port", max_tokens=2))
            with pytest.raises(Outage, match="last 3 steps failed"):
                runtime.check_health()

    asyncio.run(main())


def test_what_cannot_fit_is_refused(llama):
    async def main(**options):
        async with running(llama, {"max_length": 64}, **options) as runtime:
            await runtime.generate(TextRequest(prompt=SYSTEM, max_tokens=8))

    with pytest.raises(ContextOverflow, match="context is 64"):
        asyncio.run(main())
    with pytest.raises(InputError, match="--cache_gb"):
        asyncio.run(main(cache_bytes=1000))
