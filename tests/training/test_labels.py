import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine.core.errors import InputError
from engine.training.loop import passes, plan_steps
from engine.training.samples import Encoder
from engine.training.scoring import Example, LabelScorer, merge, pad
from tests.support.tiny import SMALL
from tests.support.training import log_probability, planned, save_model, write_file, write_paths


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def plan_for(model, tmp_path):
    defaults = {"model_name_or_path": model, "output_dir": tmp_path / "out"}
    return lambda data, **settings: planned(data_path=data, **defaults | settings)


def example(tokens, start):
    return Example(np.array(tokens, np.int32), start)


def test_the_end_token_is_a_label_and_padding_with_the_same_id_is_not():
    tokens, labels = pad([example([5, 9, 7, 2], 2)], length=5, padding=2)
    assert tokens.tolist() == [[5, 9, 7, 2, 2]]
    assert labels.tolist() == [[-100, -100, 7, 2, -100]]


@pytest.mark.parametrize("reply", ['Thought: tide\nAction: port\nAction Input: {"a": "Brest"}', "\n\ntide", ""])
def test_two_tokenizers_supervise_exactly_the_reply_and_its_end(model, reply):
    prompt = "System: tide\nUser: port depth\nAssistant: \n"
    for path, end in ((model, "</s>"), (SMALL, "<|im_end|>")):
        encoder = Encoder(path, "toolllama")
        [row] = encoder.encode(prompt, [reply])
        assert row.tokens[: row.start].tolist() == encoder.tokenizer.encode(prompt)
        assert encoder.tokenizer.decode(row.tokens.tolist()).endswith(prompt + reply + end)
        assert encoder.tokenizer.decode(row.labels.tolist()) == reply + end


def test_a_row_over_the_limit_is_dropped_and_counted(plan_for, tmp_path):
    long = {"tree": 1, "prompt": "!" * 38, "reply": "?" * 5}
    short = {"tree": 1, "prompt": "!" * 24, "reply": "?" * 5}
    _, corpus = plan_for(write_file(tmp_path / "both", [long, short]), model_max_length=32)
    assert corpus.counts().items() >= {"rows": 1, "dropped_rows": 1, "supervised_tokens": 6, "tokens": 32}.items()
    with pytest.raises(InputError, match="no supervised token is left"):
        plan_for(write_file(tmp_path / "long", [long]), model_max_length=32)


def test_a_rows_prompt_gains_nothing_from_its_neighbour_in_the_table(plan_for, tmp_path):
    prompts = [f"Functions: {[{'parameters': {name: {'type': 'string'}}}]}\n" for name in ("port", "depth")]
    rows = [{"tree": prompt, "prompt": prompt, "reply": "tide"} for prompt in prompts]
    plan, corpus = plan_for(write_file(tmp_path / "rows", rows))
    decode = plan.tokenising.encoder.tokenizer.decode
    assert [decode(row.tokens[1 : row.start].tolist()) for row in corpus.samples.examples([0, 1])] == prompts


def test_a_tree_that_is_too_large_is_cut_and_loses_no_row(plan_for, tmp_path):
    rows = [{"tree": 1, "prompt": "!" * 10, "reply": letter * 8} for letter in "ABCDE"]
    _, corpus = plan_for(write_file(tmp_path / "rows", rows), model_max_length=32)
    assert corpus.samples.rows.tolist() == [2, 2, 1]
    assert all(len(merge(corpus.samples.examples([index])).tokens) <= 32 for index in corpus.train)


def test_validation_holds_out_whole_trees(plan_for, tmp_path):
    _, corpus = plan_for(write_paths(tmp_path / "rows", 100), model_max_length=100, eval_fraction=0.1)
    held, trained = (set(corpus.samples.trees[part]) for part in (corpus.validation, corpus.train))
    assert (len(held), len(trained), held & trained) == (10, 90, set())


def test_an_epoch_gives_each_sample_to_one_worker_once(plan_for, tmp_path):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    plan, corpus = plan_for(write_paths(tmp_path / "rows", 40), **sizes)
    orders = [[], []]
    for step in plan_steps(corpus, plan.settings, workers=3):
        shares = [list(passes(corpus.samples, step.samples, size=2, rank=rank, workers=3)) for rank in range(3)]
        assert {len(share) for share in shares} in ({1}, {2})
        assert step.epoch in (1, 2) or 12 <= corpus.samples.rows[step.samples].sum() < 15
        orders[step.epoch > 1] += [index for share in shares for part in share for index in part]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(40))
    assert orders[0] != orders[1]


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=7), min_size=1, max_size=8))
def test_the_tree_holds_each_prefix_once_and_each_label_sees_its_own(rows):
    layout = merge([example(row, len(row) // 2) for row in rows])
    seen = [
        tuple(layout.tokens[path[: len(path) - size + offset + 1]])
        for size, path in zip(layout.sizes, layout.paths, strict=True)
        for offset in range(size)
    ]
    assert sorted(seen) == sorted({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    assert layout.positions.tolist() == [len(prefix) - 1 for prefix in seen]
    wanted = [tuple(row[:end]) for row in rows for end in range(len(row) // 2, len(row))]
    assert [seen[place] for place in layout.predictors] == wanted


@pytest.mark.parametrize(
    ("architecture", "merges"),
    [
        *((name, True) for name in ("llama", "qwen3", "mistral", "gemma3_text", "gpt2")),
        *((name, False) for name in ("gemma2", "bloom")),
    ],
)
def test_merged_rows_give_the_loss_and_gradients_of_separate_ones(architecture, merges, plan_for, tmp_path):
    _, corpus = plan_for(write_paths(tmp_path / "rows", 4))
    rows = corpus.samples.examples(corpus.train)
    path = save_model(tmp_path / "model", architecture)
    ours, plain = (transformers.AutoModelForCausalLM.from_pretrained(path) for _ in range(2))
    score = LabelScorer(ours, ours, ours.device, 2048)
    assert score.merges == merges
    assert len(merge(rows).tokens) < 0.7 * sum(len(row.tokens) for row in rows)
    found, expected = score(rows), torch.stack([log_probability(plain, row) for row in rows])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    labels = sum(len(row.labels) for row in rows)
    (found.sum() / labels).backward()
    (expected.sum() / labels).backward()
    for first, second in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(first.grad, second.grad, rtol=1e-4, atol=1e-5)
