"""Choosing a whole step's tokens at once gives what choosing row by row gives, and what transformers would."""

import numpy as np
import pytest
import torch
import transformers

from engine.models.constraint import Grammars
from engine.models.local.generation import Generation, advance_all, advance_together
from engine.models.local.sampling import Row, Sampler, choose_all
from engine.models.text import TextRequest
from tests.support.tiny import tokenizer

CONFIGS = [
    {"top_k": 0},
    {"top_k": 5},
    {"top_k": 0, "top_p": 0.7},
    {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5},
    {"top_k": 0, "min_p": 0.2},
    {"top_k": 1000},
]


def sampler(config, temperature=0.7, seed=0):
    request = TextRequest(prompt="", max_tokens=1, temperature=temperature, seed=seed)
    return Sampler(request, transformers.GenerationConfig(do_sample=True, **config))


@pytest.mark.parametrize("config", CONFIGS)
def test_tokens_are_as_likely_as_in_transformers(config):
    torch.manual_seed(0)
    logits, tokens = torch.randn(1, 21), [0, 3, 4, 8, 20]
    scores = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(config.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(config["top_k"] or 21),
            transformers.TopPLogitsWarper(config.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(config.get("min_p", 0.0)),
        ]
    )(torch.tensor([tokens]), logits.clone())
    own = sampler(config)
    rows = [Row(own, tokens, [0] * place) for place in range(1500)]
    chosen = [token for token, _ in choose_all(rows, logits.expand(len(rows), -1), logprobs=False)]
    shares, expected = np.bincount(chosen, minlength=21) / len(rows), scores.softmax(1)[0].numpy()
    assert np.abs(shares - expected).max() < 0.04 and not shares[expected == 0].any()


def test_a_choice_is_the_same_alone_and_in_any_batch():
    """Rounded logits have many ties."""
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(0, 2, (240, 203)).round(1)).float()
    rows, alone = [], []
    for seed, own in enumerate(logits):
        config, temperature = CONFIGS[seed % 6], [0, 1e-30, 0.7, 1.5][seed // 6 % 4]
        tokens = random.integers(203, size=60).tolist()
        allowed = random.random(208) < (0.02, 0.5)[seed // 24 % 2] if seed % 5 else None
        if allowed is not None:
            allowed[7] = True
        mask = None if allowed is None else np.packbits(allowed, bitorder="little").tobytes()
        rows.append(Row(sampler(config, temperature, seed), tokens[:40], tokens[40:], mask))
        alone.append(sampler(config, temperature, seed).choose(own.numpy(), tokens, allowed))
        assert allowed is None or allowed[alone[-1]]
    chosen, logprobs = zip(*choose_all(rows, logits, logprobs=True), strict=True)
    assert list(chosen) == alone
    assert logprobs == pytest.approx(logits.log_softmax(1)[range(240), alone].tolist(), abs=1e-5)
    assert [token for token, _ in choose_all(rows[1::6], logits[1::6], logprobs=False)] == alone[1::6]


def generation(temperature, constraint=None):
    request = TextRequest(prompt="", max_tokens=60, temperature=temperature, logprobs=True)
    options = {"constraint": constraint, "decode": tokenizer().decode, "end_tokens": [2]}
    return Generation(request, [1], max_tokens=60, sampler=sampler(CONFIGS[3], temperature), **options)


@pytest.mark.parametrize("advance", [advance_all, advance_together])
@pytest.mark.parametrize("temperature", [0, 1])
def test_guesses_under_a_grammar_change_no_reply(advance, temperature):
    words = tokenizer().hf
    grammars = Grammars(words, len(words), [2])
    grammar = 'start: why " so the port is " /[0-9]{3}/ ", and " /[a-z]{30}/ "."\nwhy[max_tokens=4]: /[A-Z]+/'
    logits = torch.randn(70, len(words), generator=torch.Generator().manual_seed(0))

    def reply(advance, guess):
        own, steps = generation(temperature, grammars.start(grammar)), 0
        while not own.done:
            start, steps = len(own.tokens), steps + 1
            draft = guess(start, steps)
            (kept,) = advance([own], [draft], logits[start : start + 1 + len(draft)])
            assert own.tokens[start:kept] == draft[: kept - start]
        return own.result().tokens, own.tokens, steps

    plain, tokens, plain_steps = reply(advance_all, lambda start, step: [])
    for guess in (
        lambda start, step: tokens[start : start + 8],
        lambda start, step: [*tokens[start : start + step % 7], 2, 77],
    ):
        guessed, _, steps = reply(advance, guess)
        assert guessed.reply == plain.reply and steps < plain_steps
        assert guessed.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@pytest.mark.parametrize("advance", [advance_all, advance_together])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_only_their_own_request(advance, temperature):
    logits = torch.zeros(3, 16)
    logits[0, 3], logits[1, 5], logits[2, 4] = torch.nan, 50, torch.inf
    generations = [generation(temperature) for _ in logits]
    first, second, third = advance(generations, [[], [], []], logits)
    assert "not finite" in str(first) and "not finite" in str(third)
    assert (second, generations[1].tokens) == (1, [1, 5])
