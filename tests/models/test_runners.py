"""Every runner against the model's own logits, over any cutting of sequences into steps."""

import functools
import platform
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core.errors import InputError
from engine.models.local.fused import kernel
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.linear import HalfStoredLinear, fast_linear
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed
from engine.models.local.runtime import choose_runner
from engine.models.local.scheduler import look_up
from tests.support.tiny import FUSED_SIZES, plain_model, save_tiny

TOKENS = torch.randint(0, 1001, (3, 300), generator=torch.Generator().manual_seed(0))
MODELS = {
    "llama": {"attention_bias": True},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 4, "head_dim": 64},
    "mistral": {"sliding_window": None},
    "granite": {},
    "granitemoehybrid": {},
}


@functools.cache
@torch.inference_mode()
def reference(architecture, rounded=False):
    """A model, and its logits for `TOKENS`. A `rounded` one has the weights of a 16-bit checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = FUSED_SIZES | MODELS[architecture] | {"vocab_size": 1001, "initializer_range": 0.1}
        model = plain_model(save_tiny(folder, architecture, **sizes))
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name:
            parameter += torch.randn_like(parameter) / 4
        if rounded:
            parameter.copy_(parameter.bfloat16())
    return model, model(TOKENS).logits


@torch.inference_mode()
def largest_error(runner, expected, steps):
    """Each step gives every sequence some tokens, after it has dropped a few. Then one is copied and continued."""
    states, errors = [runner.new_state(300) for _ in TOKENS], []

    def feed(work):
        feeds = [
            Feed(state, TOKENS[row, state.length : state.length + n].tolist(), min(n, 3)) for row, state, n in work
        ]
        logits = runner.forward(feeds)
        wanted = [
            expected[row, f.state.length - f.logits : f.state.length]
            for (row, _, _), f in zip(work, feeds, strict=True)
        ]
        errors.append(float((logits - torch.cat(wanted)).abs().max()))

    for counts, back in steps:
        for state in states:
            state.crop(max(state.length - back, 0))
        feed([(row, states[row], count) for row, count in enumerate(counts)])
    copy = runner.new_state(290)
    copy.extend_from(states[0], states[0].length // 3)
    copy.extend_from(states[0], states[0].length - 1)
    feed([(0, copy, 2)])
    return max(errors)


steps = st.lists(
    st.tuples(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(0, 5)), min_size=1, max_size=4
)
LONG = [([70, 1, 33], 0), ([70, 64], 2), ([70], 0), ([1, 1, 1], 1), ([2], 0)]


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("architecture", MODELS)
@settings(max_examples=15)
@given(steps)
def test_the_fused_runner_gives_the_models_logits(architecture, rounded, steps):
    model, expected = reference(architecture, rounded)
    assert largest_error(FusedRunner(model, 300), expected, steps) < 1e-4


def test_int8_is_close_and_is_never_chosen_unasked():
    model, expected = reference("llama")
    assert largest_error(choose_runner(model, 300), expected, LONG) < 1e-4
    assert 1e-3 < largest_error(choose_runner(model, 300, int8=True), expected, LONG) < 0.1 * expected.abs().max()


@pytest.fixture
def compiler(monkeypatch):
    kernel.load_kernel.cache_clear()
    yield monkeypatch
    kernel.load_kernel.cache_clear()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags name x86 instructions")
@pytest.mark.parametrize(("flag", "lanes"), [("-mno-avx512vnni", 16), ("-mno-avx512f", 8), ("-mno-avx2", 4)])
def test_the_kernel_also_works_with_fewer_instructions(compiler, flag, lanes):
    model, expected = reference("qwen2", True)
    rounding = largest_error(FusedRunner(model, 300, int8=True), expected, LONG)
    kernel.load_kernel.cache_clear()
    compiler.setattr(kernel, "_FLAGS", (*kernel._FLAGS, flag))
    assert kernel.load_kernel().lanes() <= lanes
    assert largest_error(FusedRunner(model, 300), expected, LONG) < 1e-4
    assert largest_error(FusedRunner(model, 300, int8=True), expected, LONG) == pytest.approx(rounding, rel=0.2)


def test_without_a_compiler_the_packed_runner_serves(compiler):
    compiler.setenv("CC", "no-such-compiler")
    model, expected = reference.__wrapped__("llama", True)
    with pytest.raises(InputError, match="int8: no C compiler"):
        choose_runner(model, 300, int8=True)
    runner = choose_runner(model, 300)
    assert isinstance(runner, PackedRunner)
    assert largest_error(runner, expected, LONG) < 1e-4


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 CPU")
def test_linear_layers_are_stored_in_16_bits_only_if_no_weight_changes():
    torch.manual_seed(0)
    full, bias, x = torch.randn(40, 24) * torch.logspace(-6, 0, 24), torch.randn(40), torch.randn(1, 5, 24)
    for weight, half in ((full, False), (full.bfloat16().float(), True)):
        layer = fast_linear(weight, bias)
        assert isinstance(layer, HalfStoredLinear) == half
        torch.testing.assert_close(layer.weight, weight, rtol=0, atol=1e-11)
        torch.testing.assert_close(layer(x), x @ weight.T + bias)


def test_a_guess_follows_the_longest_match():
    assert look_up(np.array([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]), 8) == [4, 5]
    assert look_up(np.array([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]), 1) == [4]
    assert look_up(np.array([3, 4, 5, 3]), 8) == []
    assert look_up(np.array([3, 4, 5, 3]), 8, min_match=1) == [4]
    assert look_up(np.array([3]), 8, min_match=1) == []
