"""Every runner against the model's own logits, over any cutting of sequences into steps."""

import copy
import functools
import platform
import tempfile
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core.errors import InputError
from engine.models.local.choice import choose_runner
from engine.models.local.fused import kernel
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.linear import HalfStoredLinear, fast_linear
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, State
from engine.models.local.scheduler import look_up
from tests.support.tiny import FUSED_SIZES, plain_model, save_tiny

TOKENS = torch.randint(0, 1001, (3, 300), generator=torch.Generator().manual_seed(0))
MODELS = {
    "llama": {"attention_bias": True},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 4, "head_dim": 128},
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
    """Each step gives every sequence some tokens, after it has dropped a few. Then one is forked, and both go on."""
    each = -(-300 // runner.page_tokens)
    runner.allocate(4 * each)
    *states, fork = (State(list(range(first, 4 * each, 4))[::-1]) for first in range(4))
    errors = []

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
            state.length = max(state.length - back, 0)
        feed([(row, states[row], count) for row, count in enumerate(counts)])
    shared = states[0].length - 1
    fork.pages[: shared // runner.page_tokens] = states[0].pages[: shared // runner.page_tokens]
    runner.inherit(fork, states[0], shared)
    feed([(0, fork, 2), (0, states[0], 1)])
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


@pytest.mark.parametrize("architecture", MODELS)
def test_int8_is_close_and_is_never_chosen_unasked(architecture):
    model, expected = reference(architecture)
    assert largest_error(choose_runner(model, 300), expected, LONG) < 1e-4
    assert 1e-4 < largest_error(choose_runner(model, 300, int8=True), expected, LONG) < 0.05 * expected.abs().max()


@torch.inference_mode()
def test_int8_does_not_overflow_where_an_input_equals_a_weight():
    """Each logit is a product of two embeddings. Once rotated, they are flat, or have one, two or 16 large values."""
    model = copy.deepcopy(reference("qwen2")[0])
    table, body = model.lm_head.weight, model.model
    for layer in body.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    body.norm.weight.fill_(1)
    for row, (period, count) in enumerate(product((1, 2, 4, 16, 64), (1, 2, 16, 64, 256))):
        table[2 * row] = 0
        table[2 * row, : period * count : period] = 1
        table[2 * row + 1] = -table[2 * row]
    runner, tokens = FusedRunner(model, 300, int8=True), list(range(100))
    runner.allocate(1)
    expected = model(torch.tensor([tokens])).logits[0]
    errors = (runner.forward([Feed(State([0]), tokens, len(tokens))]) - expected).abs()
    assert (errors.amax(1) < 0.02 * expected.amax(1)).all()


@pytest.fixture
def compiler(monkeypatch):
    kernel.load_kernel.cache_clear()
    yield monkeypatch
    kernel.load_kernel.cache_clear()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags name x86 instructions")
@pytest.mark.parametrize(
    ("flags", "lanes"),
    [("-mno-avx512vnni", 16), ("-mno-avx512f", 8), ("-mno-avx512f -mno-avxvnni", 8), ("-mno-avx2", 4)],
)
def test_the_kernel_also_works_with_fewer_instructions(compiler, flags, lanes):
    model, expected = reference("qwen2", True)
    compiler.setattr(kernel, "_FLAGS", (*kernel._FLAGS, *flags.split()))
    assert kernel.load_kernel().lanes() <= lanes
    assert largest_error(FusedRunner(model, 300), expected, LONG) < 1e-4
    assert largest_error(FusedRunner(model, 300, int8=True), expected, LONG) < 0.05 * expected.abs().max()
    test_int8_does_not_overflow_where_an_input_equals_a_weight()


def test_the_kernel_is_built_once_for_each_processor(compiler, tmp_path):
    compiler.setenv("XDG_CACHE_HOME", str(tmp_path))
    commands, real = [], kernel._compile
    compiler.setattr(kernel, "_compile", lambda *arguments: commands.append(arguments[0]) or real(*arguments, "-O0"))
    for command in ("cc", "cc", "cc -D__ANOTHER_PROCESSOR__"):
        compiler.setenv("CC", command)
        kernel.load_kernel.cache_clear()
        assert kernel.load_kernel().page_tokens() == 128
    assert commands.count("-shared") == len(list(tmp_path.glob("toolgrove/kernels/*"))) == 2


def test_without_a_compiler_the_packed_runner_serves(compiler):
    compiler.setenv("CC", "no-such-compiler")
    model, expected = reference.__wrapped__("llama", True)
    with pytest.raises(InputError, match="int8: no C compiler"):
        choose_runner(model, 300, int8=True)
    runner = choose_runner(model, 300)
    assert isinstance(runner, PackedRunner)
    assert runner.limits == ["no C compiler with OpenMP could build the CPU kernel"]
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
