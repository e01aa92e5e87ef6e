"""Whole runs in one process, with tiny random models whose calls the grammar repairs."""

import copy
import json
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.core.errors import InputError, Outage, ToolgroveError
from engine.inference.reading import find_runs
from engine.models.checkpoint import Checkpoint
from engine.models.constraint import Grammars
from engine.models.local.loading import load_model
from engine.reinforcement import rollouts
from engine.reinforcement.advantages import advantages, draws
from tests.support import lamps
from tests.support.tiny import plain_model, save_tiny, tokenizer
from tests.support.training import series


@pytest.fixture
def rl(tmp_path):
    def run(architecture="llama", **settings):
        model = tmp_path / "model"
        given = {"model_path": model if model.exists() else save_tiny(model, architecture), "local": True}
        return engine.rl(**lamps.SETTINGS | given | {"output_dir": tmp_path / "out"} | settings)

    return run


@pytest.mark.parametrize(
    ("architecture", "lora"), [("granitemoehybrid", True), ("llama", False), ("gpt2", True), ("qwen2", False)]
)
def test_the_trainer_has_the_log_probabilities_of_the_rollouts_after_every_update(rl, architecture, lora):
    """The first two run on the CPU kernel, and the others on torch. GPT-2 has dropout."""
    history = rl(architecture, lora=lora, max_steps=3, tasks_per_step=1, kl_beta=0.01).history
    gaps, drift = series(history, "logprob_gap"), series(history, "kl")
    print(f"{architecture}: the log-probabilities differ by at most {max(gaps):.1e}")
    assert len(gaps) == 3 and max(gaps) < 1e-3
    assert drift[0] < 1e-8 and drift[-1] > 1e-5, "the weights should have moved"


def test_the_merged_gradient_is_that_of_each_path_on_its_own(rl, tmp_path, monkeypatch):
    trees, rows_of = [], rollouts.policy_rows
    monkeypatch.setattr(rollouts, "policy_rows", lambda *tree: trees.append(copy.deepcopy(tree)) or rows_of(*tree))
    plain_sgd = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "zero_allow_untested_optimizer": True}
    (tmp_path / "sgd.json").write_text(json.dumps(plain_sgd))
    settings = {"deepspeed": tmp_path / "sgd.json", "learning_rate": 1, "max_grad_norm": 0, "pass_tokens": 400}
    (_, point) = rl(max_steps=1, tasks_per_step=3, **settings).history
    assert point["merged_tokens"] > 400 and any(len(n.children) > 1 for root, _ in trees for n in root.children)

    model, grammars = plain_model(tmp_path / "model"), Grammars(tokenizer().hf, 49152, [2])
    total, tokens, held, forced = 0, 0, 0, 0
    for root, rewards in trees:
        gains = advantages(root, rewards)
        for step in (step for leaf in rewards for step in leaf.path() if step in gains):
            share = 1 / sum(not node.children for node in step.walk())
            for drawn in draws(step):
                ids = step.token_ids() if drawn is step.tokens else drawn.prompt + drawn.reply
                logits = model(torch.tensor([ids])).logits[0, -len(drawn.reply) - 1 : -1] / 0.7
                grammar = drawn.grammar and grammars.start(drawn.grammar)
                for token, row, then in list(zip(drawn.reply, logits, drawn.logprobs, strict=True))[drawn.lead :]:
                    if then is not None:
                        row = row.where(torch.from_numpy(grammar.allowed()[:49152]), -torch.inf) if grammar else row
                        total, tokens = total + share * gains[step] * row.log_softmax(0)[token], tokens + share
                    held, forced = held + (bool(grammar) and then is not None), forced + (then is None)
                    if grammar:
                        grammar.accept([token])
    (total / tokens).backward()
    assert held and forced and round(tokens) == point["trained_tokens"]
    for before, after in zip(model.parameters(), plain_model(tmp_path / "out").parameters(), strict=True):
        assert before.grad.abs().max() > 0
        torch.testing.assert_close(after - before, before.grad, atol=1e-3 * before.grad.abs().max(), rtol=0)


@pytest.mark.parametrize("algorithm", ["grpo", "expert"])
def test_a_model_learns_and_infer_serves_the_best_as_it_is(rl, tmp_path, algorithm, capsys):
    points = []
    task = f"{lamps.__file__}:CAPITALS"
    settings = {"lora": True, "max_steps": 12, "tasks_per_step": 3, "rollouts": 16, "eval_cases": 6, "eval_steps": 4}
    done = rl(task=task, algorithm=algorithm, on_progress=points.append, disable_tqdm=False, **settings)
    rewards, held_out = series(done.history, "reward"), series(done.history, "eval_reward")
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.2, rewards
    assert points == done.history and len(held_out) == 4 and done.summary["eval_reward"] == max(held_out)
    assert "held out" in capsys.readouterr().err and list((tmp_path / "out/tensorboard").iterdir())
    assert not (tmp_path / "out/weights").exists()

    given = {"task": task, "task_split": "train", "task_cases": 24, "local": True}
    run = engine.infer(model_path=done.folder, output_answer_file=tmp_path / "run", **given)
    (samples,) = find_runs(str(tmp_path / "out/samples/step-12"))
    assert run.summary["solved"] > 12 and len(samples.files) == 3
    for name in samples.files:
        tree = samples.trajectory(name)
        assert tree.root.messages == run.trajectory(name).root.messages and tree.root.score is not None


def test_the_export_is_the_best_step_and_not_the_last(rl, tmp_path, monkeypatch):
    """At the second step, an outage leaves only the task that passes."""
    scores = iter([0.2, 0.2, 0.9, 0.9, 1.0, None])

    async def validate(self, order):
        return rollouts.Group(value=next(scores))

    def weights(point):
        file = tmp_path / "out/adapter_model.safetensors"
        kept.append(file.exists() and file.read_bytes())

    kept = []
    monkeypatch.setattr(rollouts.Grower, "_validate", validate)
    done = rl(lora=True, max_steps=2, tasks_per_step=1, eval_cases=2, eval_steps=1, on_progress=weights)
    assert len(series(done.history)) == 2 and done.summary["best_step"] == 1 and not kept[0]
    assert kept[1] and kept[1] == kept[2] and series(done.history, "eval_reward") == [0.2, 0.9, 1.0]


def test_the_starting_weights_are_kept_if_every_step_is_worse(rl, tmp_path, monkeypatch):
    scores, model = iter([0.9, 0.1]), tmp_path / "out/adapter_model.safetensors"

    async def validate(self, order):
        assert not model.exists()
        return rollouts.Group(value=next(scores))

    monkeypatch.setattr(rollouts.Grower, "_validate", validate)
    summary = rl(lora=True, max_steps=1, tasks_per_step=1, eval_cases=1).summary
    assert (summary["updates"], summary["best_step"], summary["eval_reward"]) == (1, 0, 0.9)
    assert {bool(tensor.any()) for name, tensor in load_file(model).items() if "lora_B" in name} == {False}
    assert model.with_name("toolgrove.json").exists() and not model.with_name("start").exists()


def test_a_run_goes_on_where_it_stopped_and_its_adapter_can_be_trained_further(rl, tmp_path):
    first = rl(lora=True, max_steps=2)
    assert rl(lora=True, max_steps=2).seconds == first.seconds
    longer = rl(lora=True, max_steps=3)
    assert longer.history[:3] == first.history and series(longer.history, "step") == [0, 1, 2, 3]
    with pytest.raises(InputError, match="rollouts was 6, now 4"):
        rl(lora=True, max_steps=4, rollouts=4)

    further = rl(model_path=longer.folder, output_dir=tmp_path / "further", max_steps=1, tasks_per_step=1, kl_beta=0.1)
    assert further.history[1]["logprob_gap"] < 1e-3 and further.history[1]["kl"] < 1e-6
    base, adapted = (
        load_model(Checkpoint(path=str(tmp_path / "model"), lora_path=at))[0] for at in (None, longer.folder)
    )
    assert not torch.equal(base.model.layers[0].mlp.up_proj.weight, adapted.model.layers[0].mlp.up_proj.weight)


def test_rollouts_lag_by_no_more_than_the_bound(rl, s3):
    history = rl(lora=True, max_steps=4, tasks_per_step=1, max_staleness=2, output_dir="s3://bucket/out").history
    assert series(history, "staleness") == [0, 1, 2, 2]
    assert history[1]["logprob_gap"] < 1e-3 < history[3]["logprob_gap"] and history[3]["clipped"] > 0


def test_a_scorer_that_crashes_stops_the_run(rl):
    class Careless:
        def score(self, case, trajectory, state):
            return float(trajectory.final_answer)

    with pytest.raises(ToolgroveError, match=r"step 1 stopped at task train-0-\d+: (Value|Type)Error"):
        rl(task=replace(lamps.CAPITALS, scorer=Careless()), lora=True, max_steps=1)


def test_a_step_without_any_reward_stops_the_run_and_is_not_lost(rl, monkeypatch):
    async def down(self, path):
        raise Outage("the judge is down")

    with monkeypatch.context() as patch, pytest.raises(Outage, match=r"no attempt of step 1 got a reward.*is down"):
        patch.setattr(rollouts.Grower, "_reward", down)
        rl(lora=True, max_steps=1)
    assert series(rl(lora=True, max_steps=1).history, "paths") == [12]
