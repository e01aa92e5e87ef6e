from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.core.model import Tokens, assistant
from engine.core.trajectory import Node
from engine.reinforcement.advantages import Row, advantages, expert_rows, policy_rows, values
from engine.reinforcement.loss import deal, token_losses
from engine.reinforcement.settings import RlSettings
from engine.training.scoring import Example, merge


def tree(**leaves):
    """A name spells the path to a leaf, one letter for each step, and a step's reply is its letter."""
    nodes = {"": Node()}
    for name in leaves:
        for end in range(1, len(name) + 1):
            if name[:end] not in nodes:
                tokens = Tokens((0,), (ord(name[end - 1]),), (-1.0,), shared=2 * (end - 1))
                nodes[name[:end]] = nodes[name[: end - 1]].adopt(Node(reply=assistant(""), tokens=tokens))
    return nodes, {nodes[name]: reward for name, reward in leaves.items()}


def test_a_worked_case():
    """The root has the steps a and b. Below a are three siblings, of which two pass. Below b is one chain that fails.

    So a is worth 2/3 and b 0, and the root 1/3, though half of the paths pass. The rewards' deviation is √(1/3).
    """
    nodes, rewards = tree(ax=1, ayp=1, az=0, bq=0)
    assert [values(nodes[""], rewards)[nodes[name]] for name in ("", "a", "b")] == pytest.approx([1 / 3, 2 / 3, 0])
    # Against its siblings, and against the root.
    expected = {
        "a": (1 / 3, 1 / 3),
        "ax": (1 / 3, 2 / 3),
        "ay": (1 / 3, 2 / 3),
        "ayp": (1 / 3, 2 / 3),
        "az": (-2 / 3, -1 / 3),
        "b": (-1 / 3, -1 / 3),
        "bq": (-1 / 3, -1 / 3),
    }
    found = advantages(nodes[""], rewards)
    assert found == pytest.approx({nodes[name]: fmean(both) * 3**0.5 for name, both in expected.items()})


@given(st.lists(st.integers(0, 4), min_size=2, max_size=8).filter(lambda rewards: len(set(rewards)) > 1))
def test_with_forks_at_the_root_alone_every_step_has_the_advantage_of_grpo(given):
    nodes, rewards = tree(
        **{letter + "xy"[: reward % 3]: reward for letter, reward in zip("abcdefgh", given, strict=False)}
    )
    found = advantages(nodes[""], rewards)
    for leaf, reward in rewards.items():
        for step in leaf.path()[1:]:
            assert found.get(step, 0) == pytest.approx((reward - fmean(given)) / stdev(given))


@pytest.mark.parametrize("rows", [policy_rows, expert_rows])
@pytest.mark.parametrize("leaves", [{"ax": 1, "ay": 1, "b": 1}, {"a": 0.1, "b": 0.1, "c": 0.1}, {"a": 1}])
def test_equal_rewards_cost_no_training(rows, leaves):
    nodes, rewards = tree(**leaves)
    assert rows(nodes[""], rewards) == []


def test_expert_iteration_keeps_the_shortest_path_that_passed():
    nodes, rewards = tree(axy=1, bz=1, c=0.9)
    assert [row.tokens.tolist() for row in expert_rows(nodes[""], rewards)] == [[0, 98], [0, 98, 0, 122]]


def test_a_ratio_past_its_clip_has_no_gradient_in_the_direction_of_its_advantage():
    now = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    losses, clipped = token_losses(now, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 1]), RlSettings())
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.28, 1.5, -0.5, 0.8, -1.1])
    assert now.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]


def test_a_token_that_the_replica_thought_far_less_likely_cannot_swamp_a_step():
    now = torch.zeros(2, requires_grad=True)
    losses, clipped = token_losses(now, torch.tensor([-4.0, -4]), torch.tensor([1.0, -1]), RlSettings())
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.28, 2]) and now.grad.tolist() == [0, 0] and clipped.all()


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1), st.integers(4, 30), st.integers(1, 3))
def test_every_row_is_in_one_pass_and_no_pass_is_over_its_limit(paths, limit, workers):
    rows = [Row(np.array(path, np.int32), 1, np.zeros(len(path) - 1), 1.0) for path in paths]
    passes, _ = deal(rows, limit, workers)
    assert sorted(id(row) for each in passes for row in each) == sorted(map(id, rows))
    for each in passes:
        merged = len(merge([Example(row.tokens, 1) for row in each]).tokens)
        assert merged <= max(limit, *(len(row.tokens) for row in each))
    for each in deal(rows, limit, workers, merges=False)[0]:
        assert len(each) == 1 or sum(len(row.tokens) for row in each) <= limit
