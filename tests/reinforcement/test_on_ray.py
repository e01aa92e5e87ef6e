"""Two workers under ZeRO, with the model on Serve."""

import json
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest
import ray
import torch

import engine
from engine.cluster import training
from engine.cluster.session import ray_session
from engine.cluster.training import Workers
from engine.reinforcement.advantages import Row
from engine.reinforcement.loss import Update
from engine.reinforcement.plan import make_plan
from engine.reinforcement.settings import RlSettings
from engine.training.loop import start_learner
from tests.support import lamps
from tests.support.processes import BIN, wait_until
from tests.support.tiny import plain_model, save_tiny
from tests.support.training import series


@pytest.fixture(scope="module")
def cluster():
    with ray_session("local"):
        yield


@pytest.fixture
def job(tmp_path):
    return lamps.SETTINGS | {"model_path": save_tiny(tmp_path / "model"), "num_workers": 2}


def state(folder, name):
    (file,) = (folder / "checkpoints").glob(f"step-*/state/{name}")
    return torch.load(file, weights_only=False)


def test_a_killed_worker_replica_and_driver_lose_no_step_and_repeat_none(job, tmp_path, request, monkeypatch):
    job |= {"task": f"{lamps.__file__}:CAPITALS", "lora": True, "learning_rate": 1e-3, "zero_stage": 2}
    job |= {"output_dir": "out"}
    folder = tmp_path / "out"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rl.yaml").write_text(json.dumps(job))
    command = [
        BIN / "toolgrove",
        "rl",
        "--config",
        tmp_path / "rl.yaml",
        "--max_steps",
        "999",
        "--ray_address",
        "local",
    ]
    with (tmp_path / "log").open("w") as log:
        driver = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def committed():
        with suppress(OSError, IndexError):
            return int(json.loads((folder / "rl.json").read_text())["checkpoints"][-1].removeprefix("step-"))
        return 0

    def two_more_steps():
        wanted = committed() + 2
        wait_until(lambda: driver.poll() is not None or committed() >= wanted, 300)
        assert driver.poll() is None, (tmp_path / "log").read_text()

    def kill(title):
        for child in driver.children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(child.cmdline()):
                    return child.kill()
        pytest.fail(f"there is no {title}")

    try:
        for title in ("RayTrainWorker", "ServeReplica"):
            two_more_steps()
            kill(title)
        two_more_steps()
    finally:
        for process in (driver, *driver.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()
        driver.wait(60)
    assert "Resuming after step" in (tmp_path / "log").read_text()
    last = committed()
    stored = torch.load(folder / f"checkpoints/step-{last}/state/mp_rank_00_model_states.pt", weights_only=False)

    request.getfixturevalue("cluster")
    history = engine.rl(**job, max_steps=last + 2).history
    assert history[: last + 1] == stored["toolgrove"]["history"]
    assert series(history, "step") == list(range(last + 3))
    assert set(series(history, "paths")) == {12} and max(series(history, "logprob_gap")) < 1e-3
    assert (folder / f"samples/step-{last + 2}/manifest.json").exists()
    # The optimiser has counted each update once.
    counted = state(folder, "zero_pp_rank_1_*")["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"]
    assert int(counted) == len(series(history, "loss")) >= 4


def test_two_workers_have_the_gradient_of_one_plain_process(job, tmp_path, cluster):
    dice = np.random.default_rng(0)
    stem = dice.integers(3, 999, 20)
    paths = [np.array([*stem, *dice.integers(3, 999, size)], np.int32) for size in (3, 9, 14, 2, 8)]
    model, rows, total = plain_model(job["model_path"]), [], 0
    for path, gain in zip(paths, (1.0, -0.5, 0.3, -2.0, 0.7), strict=True):
        ids = torch.tensor(path, dtype=torch.long)
        now = (model(ids[None]).logits[0, 19:-1] / 0.7).log_softmax(1)[range(len(path) - 20), ids[20:]]
        rows.append(Row(path, 20, now.detach().numpy(), gain))
        total += gain * now.sum()
    (total / sum(len(row.logprobs) for row in rows)).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()

    stages = ({"zero_stage": stage, "output_dir": tmp_path / str(stage), "pass_tokens": 1} for stage in (1, 2, 3))
    plans = [make_plan(RlSettings.load(job | stage)) for stage in stages]
    for plan in plans:
        plan.output.open(plan.identity, overwrite=False)

    def work(config):
        """There are five passes, so one worker runs a filler."""
        return [Update(plan, start_learner(plan, 1, dropout=False))(rows, 1, watched=False) for plan in plans]

    assert series(Workers("cpu", 2).run(work, {}), "grad_norm") == pytest.approx([norm] * 3, rel=1e-3)


def test_failed_workers_give_up_their_place_though_ray_train_cannot_clean_up(cluster, monkeypatch):
    """As when a node runs out of memory: the workers' shutdown fails, and the actor that would tidy up is killed."""
    meeting, driver = training.loopback_torch_config, psutil.Process().pid

    def failing(*arguments):
        config = meeting(*arguments)
        config.backend_cls.on_shutdown = lambda *arguments: 1 / 0
        return config

    def work(emit):
        for child in psutil.Process(driver).children(recursive=True):
            with suppress(psutil.Error):
                if "PlacementGroupCleaner" in " ".join(child.cmdline()):
                    child.kill()
        raise MemoryError

    monkeypatch.setattr(training, "loopback_torch_config", failing)
    with pytest.raises(engine.ToolgroveError, match="a worker failed"):
        Workers("cpu", 1).fit(work, print, max_restarts=0)
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}, 20)
