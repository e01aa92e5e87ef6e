"""How trees are grown and rewarded, with a scripted model."""

import json
import math
import random
from dataclasses import replace
from itertools import count

import pytest

import engine
from engine import (
    Call,
    Case,
    Completion,
    InputError,
    SimulatedUser,
    Suite,
    Tool,
    Trajectory,
    UserTurn,
    action,
    observation,
)
from engine.cluster.reinforcement import share_gpus
from engine.core.concurrency import run_to_end
from engine.core.errors import Outage
from engine.core.model import Tokens, Weights, assistant
from engine.execution import Services
from engine.reinforcement.plan import make_plan
from engine.reinforcement.rollouts import Order
from engine.reinforcement.settings import RlSettings
from tests.support.training import save_model

WEIGHTS = Weights("step-0", "nowhere")


class Till(Tool):
    def __init__(self):
        super().__init__()
        self._total = 0

    @observation
    def look(self) -> int:
        """Each look gives another number."""
        return random.getrandbits(60)

    @action(irreversible=False)
    def add(self, amount: int) -> int:
        """Add to the total, and give it."""
        self._total += amount
        return self._total

    def read_state(self):
        return self._total


class Adder:
    """In each turn it looks, for sure, adds 1 or 2 by the seed, and answers."""

    def __init__(self, fails=lambda request: False):
        self.requests, self._fails = [], fails

    async def complete(self, request):
        self.requests.append(request)
        if self._fails(request):
            raise Outage("the model is down")
        step = sum(message.role == "tool" for message in request.messages[request.turn_starts[-1] :])
        amount = 1 + request.seed % 2
        reply = [assistant(None, Call("look")), assistant(None, Call("add", json.dumps({"amount": amount})))]
        tokens = Tokens((len(request.messages),), (amount,), (math.log(0.5) if step == 1 else 0.0,))
        return Completion([*reply, assistant("Done.")][step], tokens=tokens)


def suite(case=None, **more):
    case = case or Case(state=2)
    cases = lambda dice, split: (replace(case, question=f"Add {number}.") for number in count())  # noqa: E731
    return Suite(**{"draw": cases, "environment": lambda case: Till()} | more)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def planned(model, tmp_path):
    def plan(queries=None, **settings):
        given = {"model_path": model, "format": "hermes", "task_cases": 5, "output_dir": tmp_path / "out"}
        return make_plan(RlSettings.load(given | settings), queries)

    return plan


def grow(plan, model=None, step=1):
    async def run():
        grower = plan.work().worker(Services(model or Adder()))
        try:
            return await grower(Order(task=plan.train[0], weights=WEIGHTS, step=step, shown=True))
        finally:
            await grower.aclose()

    group = run_to_end(run())
    return group, group.tree and Trajectory.decode(json.loads(group.tree))


def leaves(tree):
    return [node for node in tree.nodes if not node.children]


def totals(leaf):
    """What the tool said after each write on a path, and what the path's own amounts add up to."""
    writes = [(call, result) for node in leaf.path() for call, result in node.calls if call.name == "add"]
    amounts = [call.values()["amount"] for call, _ in writes]
    return [int(json.loads(result.text)["response"]) for _, result in writes], [
        sum(amounts[: end + 1]) for end in range(len(amounts))
    ]


def test_forks_go_before_the_write_and_start_from_the_very_same_state(planned):
    group, tree = grow(planned(task=suite(), rollouts=8, forks=6), model := Adder())
    assert [len(look.children) for look in tree.root.children] == [4, 4]
    assert len(model.requests) == 2 + 8 * 2 and len({request.seed for request in model.requests}) == 18
    assert all(request.on_policy and request.weights == WEIGHTS and not request.retry for request in model.requests)
    # Siblings saw one look between them, and no hint of each other.
    asked = [request.messages for request in model.requests if request.messages[-1].role == "tool"]
    assert len({messages for messages in asked if messages[-1].answers.name == "look"}) == 2
    for leaf in leaves(tree):
        said, own = totals(leaf)
        assert said == own and leaf.score == (own == [2])
    assert 0 < group.value < 1 and group.value == pytest.approx(sum(leaf.score for leaf in leaves(tree)) / 8)
    assert (group.paths, group.generated) == (8, 18) and group.surprise == pytest.approx(8 * math.log(2))


def test_flat_groups_fork_only_at_the_root_and_each_step_draws_anew(planned):
    plan = planned(task=suite(), rollouts=8, forks=0)
    _, tree = grow(plan, first := Adder())
    assert len(tree.root.children) == 8 and all(len(node.children) <= 1 for node in tree.nodes[1:])
    grow(plan, second := Adder(), step=2)
    assert not {request.seed for request in first.requests} & {request.seed for request in second.requests}


def test_a_fork_in_a_conversation_gets_the_turns_that_are_left(planned):
    talk = Case(state=4, turns=["Again.", UserTurn("Once more.")])
    _, tree = grow(planned(task=suite(talk), rollouts=8, forks=7))
    forked = [node for node in tree.nodes if len(node.children) > 1]
    assert sorted(sum(step.user is not None for step in node.path()) for node in forked) == [0, 1, 2]
    for leaf in leaves(tree):
        said, own = totals(leaf)
        assert [node.user.strip() for node in leaf.path() if node.user] == ["Again.", "Once more."]
        assert said == own and len(own) == 3 and leaf.score == (own[-1] == 4)


def test_an_outage_is_left_out_and_never_scored_zero(planned):
    def after_a_one(request):
        return '"amount": 1' in str(request.messages[-1].answers)

    group, tree = grow(planned(task=suite(), rollouts=8), Adder(after_a_one))
    assert group.value == 1 and not group.rows and group.errors
    assert group.paths == len(leaves(tree)) == 8 - len(group.errors) and "the model is down" in group.errors[0]
    group, _ = grow(planned(task=suite()), Adder(lambda request: True))
    assert group.value is None and len(group.errors) == 8


def test_a_live_service_gets_whole_episodes_one_at_a_time_after_a_reset(planned):
    service, log = Till(), []

    def add(amount: int) -> int:
        log.append("add")
        return service.add(amount)

    def reset(case):
        log.append("reset")
        service.__init__()

    live = suite(environment=lambda case: [add, service.look], set_up=reset, read_state=lambda case: service._total)
    group, tree = grow(planned(task=live, rollouts=6))
    assert log == ["reset", "add"] * 6 and len(tree.root.children) == 6 and 0 < group.value < 1
    with pytest.raises(InputError, match="a call of add cannot be undone"):
        planned(task=suite(environment=lambda case: [add]))


def test_a_judge_rewards_single_questions_and_a_missing_verdict_is_left_out(planned):
    seen = []

    def judge(question):
        seen.append("Solved" if '"amount": 2' in str(question.shown["steps"]) else "Unsolved")
        return seen[-1] if len(seen) > 1 else "no idea"

    with pytest.raises(InputError, match="nothing gives query 0 a reward"):
        planned(["Add two."], tools=[Till], task_cases=None)
    group, tree = grow(planned(["Add two."], tools=[Till], task_cases=None, evaluator=judge, forks=0))
    assert group.paths == 7 and "no verdict" in group.errors[0] and 0 < group.value < 1
    assert all(leaf.score == (totals(leaf)[1] == [2]) for leaf in leaves(tree))


def test_the_starting_model_plays_the_user_and_not_the_one_that_is_trained(planned):
    work = planned(task=suite(Case(state=2, simulated_user=SimulatedUser("Add two.")))).work()
    user = work.worker.args[0].user_model
    assert work.model.live and not user.live and user.checkpoint == work.model.checkpoint


def test_a_suite_whose_splits_overlap_is_told_of(planned):
    assert "4 are test cases too" in planned(task=suite()).describe()
    assert "test cases" not in planned(task="desks").describe()


def test_held_out_tasks_are_never_trained_on_and_a_step_has_no_task_twice(planned):
    plan, other = (planned(task=suite(), task_cases=20, tasks_per_step=5, seed=seed) for seed in (0, 1))
    steps = [[task.id for task in plan.tasks_of(step)] for step in range(1, 31)]
    assert all(len(set(ids)) == 5 for ids in steps) and len({name for ids in steps[:3] for name in ids}) == 15
    held_out = {task.id for task in plan.held_out}
    assert (
        len(held_out) == 4 and {name for ids in steps for name in ids} == {f"train-0-{n}" for n in range(20)} - held_out
    )
    assert other.held_out == plan.held_out and other.tasks_of(1) != plan.tasks_of(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"forks": 8}, "--forks must be fewer"),
        ({"eval_cases": 5}, "leaves none of the 5 tasks"),
        ({"forget_calls": True}, "not a setting of this job; use --overwrite"),
        ({"temperature": 0}, "temperature"),
        ({"backbone_model": Adder}, "only a Hugging Face model"),
        ({"lora_r": 4}, "without --lora"),
        ({"method": "BestFirst_w2", "guide": "check"}, "its own answers"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(model, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        engine.rl(task=suite(), task_cases=5, model_path=model, output_dir=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("gpus", "settings", "shares"),
    [
        (0, {}, (1, 1, False)),
        (1, {}, (1, 1, True)),
        (2, {}, (1, 1, False)),
        (8, {}, (4, 4, False)),
        (8, {"num_workers": 2}, (6, 2, False)),
        (8, {"num_replicas": 1, "tensor_parallel": 2}, (1, 6, False)),
        (None, {"num_workers": 4}, (1, 4, False)),
    ],
)
def test_gpus_are_shared_between_replicas_and_workers(gpus, settings, shares):
    assert share_gpus(RlSettings(**settings), gpus) == shares


def test_more_workers_than_gpus_are_refused():
    with pytest.raises(InputError, match="need 3 GPUs"):
        share_gpus(RlSettings(num_workers=2), 2)
