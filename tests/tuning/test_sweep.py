"""A sweep's file, its proposals and its folder, without Ray."""

from functools import partial

import pytest

from engine import InputError
from engine.cluster import session as resources
from engine.cluster.reinforcement import gpus_taken
from engine.reinforcement.plan import make_plan
from engine.reinforcement.settings import RlSettings
from engine.tuning.space import Proposals, Range
from engine.tuning.sweep import load_sweep
from engine.tuning.trials import SweepFolder, Trial, is_free, read_splits


def drain(proposals, score=lambda point: 0):
    points = []
    while (point := proposals.next()) is not None:
        proposals.tell(point, score(point))
        points.append(point)
    return points


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"space": {"temprature": [1]}}, "did you mean temperature"),
        ({"space": {"temperature": [1, 9]}}, "temperature: Input should be less than or equal to 5"),
        ({"space": {"temperature": [1, 1.0]}}, "lists a value twice"),
        ({"space": {"temperature": []}}, "at least 1 item"),
        ({"space": {"temperature": {"low": 0, "high": 1}}}, "a grid takes lists"),
        ({"space": {"temperature": [1]}, "search": "optuna"}, "needs `trials`"),
        ({"space": {"seed": list(range(200)), "width": list(range(1, 60))}}, "11,800 points"),
        ({"space": {"temperature": {"low": 0, "high": 1, "log": True}}}, "above 0"),
        ({"space": {"openai_key": ["a", "b"]}}, "the same in every trial"),
        ({"space": {"learning_rate": [0.1]}}, "write learning_rate as train.learning_rate"),
        ({"space": {"train.lora_r": [4]}}, "needs a `train` section"),
        ({"train": {"lora": True}}, "leave out backbone_model"),
        ({"space": {"api_key": ["a", "b"]}}, "the same in every trial"),
        ({"infer": {"output": "x"}}, "the sweep decides output_answer_file"),
        ({"space": {"rollouts": [4]}}, "write rollouts as rl.rollouts"),
        ({"space": {"rl.rollouts": [4]}}, "needs an `rl` section"),
        ({"rl": {}}, "leave out backbone_model"),
        ({"rl": {}, "train": {}}, "not both"),
        ({"infer": {"output_answer_file": "x"}}, "the sweep decides output_answer_file"),
        ({"test_on": {"temperature": 0}}, "belongs under infer"),
        ({"test_on": {"input_query_file": "tune.json", "limit": 3}}, "share 3 queries"),
        ({"tune_on": {"input_query_file": "bare.json"}}, "name a judge"),
    ],
)
def test_a_bad_sweep_gets_one_line_and_leaves_no_folder(cli, write_sweep, tmp_path, sections, cause):
    (tmp_path / "bare.json").write_text('{"query": "99"}')
    code, _, err = cli("tune", write_sweep(**sections), "--output_dir", "out")
    assert (code, err.count("\n")) == (2, 1) and cause in err, err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"rl": {"local": True}}, "the sweep decides local"),
        ({"rl": {"input_query_file": None}}, "rl: --queries is needed"),
        ({"rl": {"input_query_file": "test.json", "limit": 1}}, "rl: every task to train on is also in"),
        ({"space": {"learning_rate": [0.1]}}, "write learning_rate as rl.learning_rate"),
        ({"space": {"rl.num_workers": [1]}}, "the same in every trial"),
        ({"space": {"rl.rollouts": [1]}}, "greater than or equal to 2"),
        ({"space": {"rl.rollouts": [4, 8], "rl.forks": [1, 4]}}, "--forks must be fewer"),
        ({"space": {"rl.forks": {"low": 0, "high": 2}}, "search": "random", "trials": 2}, "--forks must be fewer"),
    ],
)
def test_a_bad_rl_sweep_is_refused_before_any_trial(cli, write_rl_sweep, tmp_path, sections, cause):
    code, _, err = cli("tune", write_rl_sweep(**sections), "--output_dir", "out")
    assert code == 2 and cause in err, err
    assert not (tmp_path / "out").exists()


def test_rl_starts_from_a_trials_infer_settings_and_its_export_replaces_their_model(write_rl_sweep):
    infer = {"lora_path": "adapter", "lora": True, "logprobs": True, "limit": 3, "num_thread": 2}
    space = {"max_observation_length": [99], "rl.max_new_tokens": [8], "rl.learning_rate": ["1e-4"]}
    sweep = load_sweep(write_rl_sweep(infer, space=space))
    (point,) = sweep.samples()
    rl, run = sweep.train_settings(point), sweep.run_settings(point, "tune", "trained")
    assert (rl.lora_path, rl.max_observation_length, rl.max_new_tokens, rl.learning_rate) == ("adapter", 99, 8, 1e-4)
    assert (rl.temperature, rl.logprobs, rl.limit, rl.num_thread) == (1, False, None, None)
    assert (run.model_path, run.lora_path, run.lora, run.max_new_tokens) == ("trained", None, False, 4)
    assert not sweep.shares_model


def test_rl_never_sees_a_case_of_either_split(write_rl_sweep):
    rl = {"input_query_file": None, "task_seed": 1, "task_cases": 8, "eval_cases": 3}
    sweep = load_sweep(write_rl_sweep({"task": "flaky", "tools": []}, rl, tune_on={"task_cases": 4}, test_on={}))
    plan = make_plan(sweep.train_settings({}), free=partial(is_free, read_splits(sweep, judged=False)[2]))
    assert sorted(task.id for task in plan.train + plan.held_out) == [f"train-1-{number}" for number in range(4, 8)]


def test_an_rl_sweep_that_has_begun_keeps_its_splits_and_its_steps(write_rl_sweep, tmp_path):
    store, sweep = SweepFolder(str(tmp_path / "out")), load_sweep(write_rl_sweep())
    store.open(sweep.identity({"a"}), overwrite=False)
    store.create("trials/0/model")
    with pytest.raises(InputError, match="queries_of_both_splits was"):
        store.open(sweep.identity({"a", "b"}), overwrite=False)
    store.keep(Trial(number=0, point={}))
    with pytest.raises(InputError, match="max_steps was 1, now 2"):
        store.open(load_sweep(write_rl_sweep(rl={"max_steps": 2})).identity({"a"}), overwrite=False)


@pytest.mark.parametrize(
    ("gpus", "settings", "taken"),
    [(0, {}, 0), (1, {}, 1), (8, {}, 8), (8, {"num_replicas": 1, "num_workers": 2}, 3), (8, {"device": "cpu"}, 0)],
)
def test_the_gpus_of_an_rl_trial_are_counted(monkeypatch, gpus, settings, taken):
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"GPU": gpus}, "Labels": {}}])
    assert gpus_taken(RlSettings.load(settings)) == taken


def test_values_are_read_as_their_setting_reads_them(tmp_path):
    (tmp_path / "recipe.yaml").write_text("lora: true\nlora_r: 2\n")
    (tmp_path / "sweep.yaml").write_text(
        f"\ufeffinfer: {{task: relational, method: DFS_woFilter_w2}}\r\n\r\n"
        f"train: {{config: {tmp_path}/recipe.yaml, lora_r: 4}}\r\nsearch: random\r\ntrials: 3\r\nspace:\r\n"
        "  train.learning_rate: [1e-4, 3e-4]\r\n  temperature: {low: 0, high: 1}\r\n  width: {low: 2, high: 12}\r\n"
    )
    sweep = load_sweep(tmp_path / "sweep.yaml")
    point = drain(Proposals(sweep.space, sweep.search, 1, 0, []))[0]
    assert [type(value) for value in point.values()] == [float, float, int]
    assert sweep.train_values(point) == {"lora": True, "lora_r": 4, "learning_rate": point["train.learning_rate"]}
    tune, test = (sweep.run_settings(point, split) for split in ("tune", "test"))
    assert (tune.method, tune.task_split, test.task_split) == (f"DFS_woFilter_w{point['width']}", "train", "test")


@pytest.mark.parametrize(
    ("name", "values", "shared"),
    [
        ("retrieved_api_nums", [3], (True, True)),
        ("max_observation_length", [99], (True, True)),
        ("format", ["hermes"], (False, True)),
        ("dense_weight", [2], (True, False)),
    ],
)
def test_a_deployment_is_shared_unless_its_own_settings_vary(write_sweep, name, values, shared):
    sweep = load_sweep(write_sweep(space={name: values}))
    assert (sweep.shares_model, sweep.shares_retriever) == shared


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_a_small_space_is_tried_whole_and_nothing_twice(search):
    space = {"layers": [["q"], ["q", "v"]], "rank": [2, 4, 8]}
    points = drain(Proposals(space, search, None if search == "grid" else 50, 0, []), lambda point: point["rank"])
    assert len(points) == len(set(map(repr, points))) == 6


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_resumed_search_repeats_its_points_and_adds_new_ones(search):
    space = {"rate": Range(low=1e-5, high=1e-2, log=True), "rank": Range(low=1, high=64), "method": ["a", "b"]}
    first = drain(Proposals(space, search, 3, 0, []))
    again = drain(Proposals(space, search, 8, 0, first))
    assert again[:3] == first and len(set(map(repr, again))) == 8


def test_optuna_follows_the_scores():
    def late_error(search):
        points = drain(Proposals({"x": Range(low=0.0, high=1.0)}, search, 40, 0, []), lambda p: -abs(p["x"] - 0.8))
        return sum(abs(point["x"] - 0.8) for point in points[20:])

    assert late_error("optuna") < late_error("random") / 2


def test_a_folder_of_another_sweep_or_of_other_files_is_refused(tmp_path):
    store = SweepFolder(str(tmp_path / "sweep"))
    store.open({"seed": 0}, overwrite=False)
    store.keep(Trial(number=0, point={}))
    with pytest.raises(InputError, match="seed was 0, now 1"):
        store.open({"seed": 1}, overwrite=False)
    store.open({"seed": 1}, overwrite=True)
    assert store.trials() == []
    with pytest.raises(InputError, match="files of something else"):
        SweepFolder(str(tmp_path)).open({}, overwrite=True)


def test_a_request_is_held_against_what_the_cluster_can_grow_to(tmp_path, monkeypatch):
    head = {"Alive": True, "Resources": {"CPU": 8}, "Labels": {}}
    monkeypatch.setattr("ray.nodes", lambda: [head])
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InputError, match="needs 1 x 1 GPU, and there is room for 0"):
        resources.require("the model", 1, {"GPU": 1})
    head["Labels"] = {"ray.io/node-group": "head"}
    resources.require("the model", 1000, {"GPU": 1})
    (tmp_path / "ray_bootstrap_config.yaml").write_text(
        "{head_node_type: head, max_workers: 9, available_node_types: {"
        "head: {max_workers: 0, resources: {CPU: 8}}, gpu: {max_workers: 2, resources: {CPU: 6, GPU: 4}}}}"
    )
    resources.require("the model", 8, {"GPU": 1})
    with pytest.raises(InputError, match="room for 6: Ray has at most 20 CPU and 8 GPU on 3 node"):
        resources.require("training", 8, {"CPU": 2, "GPU": 1})
