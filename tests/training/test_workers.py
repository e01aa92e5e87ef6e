"""Two workers on one embedded Ray."""

import ipaddress
import itertools
import sys

import psutil
import pytest
import torch

from engine.api import train
from engine.cluster.session import ray_session
from engine.cluster.training import Workers
from engine.models.checkpoint import Checkpoint
from engine.models.local.loading import load_model
from engine.training.loop import passes, plan_steps, train_worker
from tests.support import layouts
from tests.support.training import WORDS, plain_training, planned, save_model, series, write_paths


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_session("local"):
        yield


@pytest.fixture
def job(tmp_path):
    return {
        "model_name_or_path": save_model(tmp_path / "model", tie_word_embeddings=True),
        "data_path": write_paths(tmp_path / "rows.jsonl"),
        "device": "cpu",
        "num_workers": 2,
        "max_steps": 6,
        "learning_rate": 3e-3,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 3,
        "eval_fraction": 0.1,
    }


def test_each_zero_stage_matches_one_plain_process(job, tmp_path):
    tunings = ({}, {"lora": True, "lora_dropout": 0})
    variants = [{"zero_stage": stage, **tuning} for stage, tuning in itertools.product((1, 2, 3), tunings)]
    variants += [
        {"zero_stage": 2, "offload": "optimizer"},
        {"zero_stage": 3, "offload": "all", "gradient_checkpointing": True, **tunings[1]},
        {"zero_stage": 3, "data_path": write_paths(tmp_path / "pairs.jsonl", kind="pairs")},
    ]
    runs = [planned(**job | variant, output_dir=tmp_path / str(n)) for n, variant in enumerate(variants)]
    for plan, _ in runs:
        plan.output.open(plan.identity, overwrite=False)

    plan, corpus = runs[0]
    labels = [
        [
            corpus.samples.labels[share].sum()
            for share in passes(corpus.samples, step.samples, size=1, rank=r, workers=2)
        ]
        for step in plan_steps(corpus, plan.settings, 2)
        for r in (0, 1)
    ]
    assert all(sum(first) != sum(second) for first, second in zip(labels[::2], labels[1::2], strict=True))
    assert any(0 in shares for shares in labels), "a worker should have a pass without a sample"

    def work(config):
        assert sys.platform != "linux" or "deepspeed" in sys.modules, "the worker should be a fork"
        histories = [train_worker(*run, lambda event: None) for run in config["runs"]]
        sockets = psutil.Process().net_connections("inet")
        return histories, [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]

    histories, listening = Workers("cpu", 2).run(work, {"runs": runs})
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in listening]
    assert addresses and all(address.is_loopback for address in addresses)
    tokens = torch.arange(3, 40)[None]
    for variant, (plan, corpus), history in zip(variants, runs, histories, strict=True):
        model, losses, norms = plain_training(plan, corpus, workers=2)
        gap = max(abs(a - b) for a, b in zip(series(history), losses, strict=True))
        print(f"{variant}: the losses differ by at most {gap:.1e}")
        assert gap < 1e-4, variant
        assert series(history, "grad_norm") == pytest.approx(norms, rel=1e-3), variant
        adapter = plan.output.name if plan.settings.lora else None
        exported = Checkpoint(
            path=plan.checkpoint.path if adapter else plan.output.name, lora_path=adapter, device="cpu"
        )
        torch.testing.assert_close(load_model(exported)[0](tokens).logits, model(tokens).logits, atol=2e-3, rtol=0)


def test_a_killed_worker_resumes_to_the_same_loss(job, tmp_path, capsys):
    job |= {"zero_stage": 3, "lora": True, "lora_dropout": 0.2, "max_steps": 20, "save_steps": 3}
    chats = (
        [layouts.says("user", f"{word}?"), layouts.calls(layouts.TIDE), layouts.result(1, layouts.TIDE, word)]
        for word in WORDS
    )
    records = (layouts.openai([*chat, layouts.TOLD]) | {"tools": layouts.TOOLS[:1]} for chat in chats)
    job["data_path"] = layouts.save(tmp_path / "chats.jsonl", *records)
    killed = []

    def kill(point):
        if point["step"] == 5 and not killed:
            children = psutil.Process().children(recursive=True)
            killed.append(max((p for p in children if "RayTrainWorker" in title(p)), key=lambda p: p.pid))
            killed[0].kill()

    whole = train(**job, output_dir=tmp_path / "whole")
    resumed = train(**job, output_dir=tmp_path / "killed", on_progress=kill)
    assert (whole.summary["rows"], whole.summary["validation_rows"]) == (18, 2)
    assert "Resuming after step" in capsys.readouterr().err
    assert series(resumed.history) == series(whole.history)
    weights = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "killed")]
    assert weights[0] == weights[1]


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
