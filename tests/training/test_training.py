import json
import math
import os
import runpy
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from engine.api import train
from engine.core.errors import InputError, ToolgroveError
from engine.core.model import Request
from engine.data.declared import read_tool
from engine.inference.job import check_job
from engine.inference.plan import Settings
from engine.models.local.loading import load_model
from engine.training import settings as training_settings
from engine.training.samples import Encoder
from engine.training.zero import deepspeed_config, read_config, reconcile
from tests.support import layouts
from tests.support.tiny import save_tiny
from tests.support.training import (
    PACK,
    log_probability,
    plain_training,
    planned,
    save_model,
    series,
    write_file,
    write_paths,
)

RECIPES = Path(__file__).parents[2] / "examples/recipes"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def job(model, tmp_path):
    return {
        "model_name_or_path": model,
        "data_path": write_paths(tmp_path / "rows.jsonl"),
        "output_dir": tmp_path / "out",
        "local": True,
        "device": "cpu",
        "max_steps": 6,
        "learning_rate": 3e-3,
        "gradient_accumulation_steps": 2,
        "eval_fraction": 0.2,
    }


def flags(job):
    return [part for name, value in job.items() for part in (f"--{name}", value)]


def stop_at(step):
    def stop(point):
        if point["step"] == step:
            raise KeyboardInterrupt

    return stop


def served(folder, tmp_path):
    """The plan that `infer --model_path FOLDER` makes, on a task that has examples of its own."""
    given = {"model_path": folder, "task": "maths", "output_answer_file": tmp_path / "run", "overwrite": True}
    return check_job(Settings.load(given)).plan.model


@pytest.mark.parametrize("lora", [False, True])
def test_the_export_is_served_with_its_pack_format_and_rope(job, lora, tmp_path):
    rows = [{"tree": n, "prompt": f"<|im_start|>user\n{'tide ' * n}\n", "reply": "port depth"} for n in range(1, 9)]
    job |= {"data_path": write_file(tmp_path / "hermes", rows, format="hermes"), "lora": lora, "eval_fraction": 0}
    job |= {"eval_data_path": job["data_path"], "source_model_max_length": 2048, "model_max_length": 8192}
    trained = train(**job)
    plan = served(trained.folder, tmp_path)
    loaded, context = load_model(plan.checkpoint)
    assert (plan.format, plan.pack, context) == ("hermes", PACK.model_copy(update={"protocol": "finish"}), 8192)
    assert loaded.config.rope_parameters.items() >= {"rope_type": "linear", "factor": 4}.items()
    corpus = planned(**job)[1]
    examples = corpus.samples.examples(corpus.validation)
    loss = -sum(log_probability(loaded, row) for row in examples) / sum(len(row.labels) for row in examples)
    assert loss.item() == pytest.approx(trained.summary["eval_loss"], abs=1e-4)
    assert loss < trained.history[0]["eval_loss"] - 0.05


def test_a_low_row_limit_does_not_shorten_the_served_context(job, tmp_path):
    job |= {"model_max_length": 128, "output_dir": tmp_path / "toolllama-small"}
    loaded, context = load_model(served(train(**job).folder, tmp_path).checkpoint)
    assert (context, loaded.config.rope_parameters["rope_type"]) == (2048, "default")


def test_an_adapter_is_trained_further_and_names_a_base_that_has_gone(job, tmp_path):
    job |= {"model_name_or_path": save_model(tmp_path / "base")}
    first = train(**job, lora=True)
    second = train(**job | {"model_name_or_path": first.folder, "output_dir": tmp_path / "more"})
    assert second.history[0]["eval_loss"] == pytest.approx(first.summary["eval_loss"], abs=1e-5)
    assert served(second.folder, tmp_path).checkpoint.path == job["model_name_or_path"]
    os.rename(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(InputError, match=r"its base model .* is not there"):
        served(second.folder, tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("rows", {"lora": True, "lora_dropout": 0.3, "zero_stage": 3, "gradient_checkpointing": True}),
        ("rows", {"bf16": True, "offload": "optimizer"}),
        ("pairs", {"zero_stage": 1}),
    ],
)
def test_a_stopped_training_resumes_exactly(job, kind, changes, tmp_path):
    job |= {"data_path": write_paths(tmp_path / "data", kind=kind), "save_steps": 2, "max_steps": 7, **changes}
    whole = train(**job | {"output_dir": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        train(**job, on_progress=stop_at(6))
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-4"]
    seen = []
    resumed = train(**job, on_progress=seen.append)
    assert [point["step"] for point in seen] == [5, 6, 7]
    assert series(resumed.history) == series(whole.history)
    [weights] = (tmp_path / "out").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "whole" / weights.name).read_bytes()
    assert train(**job, on_progress=pytest.fail) == resumed


def test_a_folder_that_is_reached_by_uri_resumes_and_gets_the_model(job, tmp_path, s3):
    whole = train(**job | {"output_dir": tmp_path / "whole"})
    job |= {"output_dir": "s3://bucket/out", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        train(**job, on_progress=stop_at(4))
    assert series(train(**job).history) == series(whole.history)
    assert s3.objects["out/model.safetensors"] == (tmp_path / "whole/model.safetensors").read_bytes()
    assert s3.under("out/tensorboard")


def test_dpo_matches_its_formula_and_learns_the_preference(job, tmp_path):
    job |= {"data_path": write_paths(tmp_path / "pairs", kind="pairs")}
    history = train(**job).history
    assert series(history) == pytest.approx(plain_training(*planned(**job))[1], abs=1e-4)
    assert history[0]["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert history[-1]["eval_loss"] < 0.65
    assert history[-1]["eval_accuracy"] > 0.5


def test_another_training_is_refused_or_replaced_and_the_users_files_stay(job, tmp_path):
    train(**job)
    (tmp_path / "out/README.md").write_text("mine")
    with pytest.raises(InputError, match="lora was False, now True"):
        train(**job, lora=True)
    train(**job, lora=True, overwrite_output_dir=True)
    assert {path.name for path in (tmp_path / "out").glob("*.safetensors")} == {"adapter_model.safetensors"}
    assert (tmp_path / "out/README.md").read_text() == "mine"
    with pytest.raises(InputError, match="did not write"):
        train(**job | {"output_dir": save_model(tmp_path / "other")}, overwrite_output_dir=True)


def test_a_loss_that_is_not_finite_stops_the_run(job, tmp_path):
    with pytest.raises(ToolgroveError, match=r"is not finite at step [2-6].*lower --learning_rate"):
        train(**job | {"learning_rate": 1e30})
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_upstreams_flags_and_a_deepspeed_file_with_auto_values(job, cli, tmp_path):
    own = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {"type": "WarmupLR", "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps"), "auto")},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "cpu"}},
        "train_batch_size": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(own))
    upstream = """--conv_template tool-llama-single-round --bf16 True --evaluation_strategy epoch --tf32 False
        --prediction_loss_only --save_strategy epoch --save_total_limit 8 --weight_decay 0. --warmup_ratio 0.04
        --lr_scheduler_type cosine --logging_steps 1 --fsdp "full_shard auto_wrap" --gradient_checkpointing True
        --fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer --lazy_preprocess True --report_to none"""
    code, out, err = cli("train", *flags(job), *shlex.split(upstream), "--deepspeed", tmp_path / "ds.json", "--json")
    assert code == 0, err
    history = json.loads((tmp_path / "out/training.json").read_text())["result"]["history"]
    assert json.loads(out)["eval_loss"] < history[0]["eval_loss"]
    assert history[-1]["learning_rate"] == job["learning_rate"]
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    assert not (tmp_path / "out/tensorboard").exists()


def test_a_deepspeed_file_like_toolbench_s_trains_in_bfloat16(job, cli, tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    own = {name: {"enabled": "auto"} for name in ("bfloat16", "fp16")} | {"zero_optimization": zero}
    (tmp_path / "ds.json").write_text(json.dumps(own | {"gradient_clipping": "auto", "steps_per_print": 1e5}))
    code, _, err = cli("train", *flags(job | {"max_steps": 1}), "--bf16", "True", "--deepspeed", tmp_path / "ds.json")
    assert code == 0, err
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"bfloat16": {"enabled": "true"}}, {"bf16": {"enabled": True}}),
        ({"zero_optimization": True}, {"zero_optimization": {"stage": 1}}),
        ({"zero_optimization": {"cpu_offload": True}}, {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
        ({"zero_optimization": {"prefetch_bucket_size": "auto"}}, {"zero_optimization": {"prefetch_bucket_size": 90}}),
    ],
)
def test_deepspeed_s_other_spellings_mean_the_same(old, new, tmp_path):
    def config(own):
        (tmp_path / "ds.json").write_text(json.dumps(own))
        own = read_config(str(tmp_path / "ds.json"))
        settings = reconcile(training_settings.TrainSettings(bf16=True), own)
        return deepspeed_config(settings, own, workers=1, steps=1, hidden_size=10)

    assert config(old) == config(new)


@pytest.mark.parametrize(
    ("name", "record", "rows"),
    [
        ("a.jsonl", layouts.openai(layouts.MESSAGES), 4),
        ("a.json", layouts.sharegpt(layouts.MESSAGES), 4),
        ("a.parquet", layouts.xlam(layouts.PARALLEL), 1),
    ],
)
def test_a_data_set_trains_and_is_served_as_it_was_trained(job, name, record, rows, tmp_path, monkeypatch):
    prompts, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: prompts.append(given[1]) or encode(*given))
    data = layouts.save(tmp_path / name, record, dict.fromkeys(record))
    summary = train(**job | {"data_path": data, "eval_data_path": data, "max_steps": 1}).summary
    assert (summary["rows"], summary["validation_rows"], list(summary["left_out"].values())) == (rows, rows, [2])
    plan = served(summary["folder"], tmp_path)
    request = Request(plan.pack.opening("High tide?", ""), plan.pack.offer(list(map(read_tool, layouts.TOOLS))))
    assert plan.build_format(plan.tokenizer()).render(request) == prompts[0]


def test_a_data_set_of_preferences_trains_with_dpo(job, tmp_path):
    record = {"prompt": [layouts.ASK], "chosen": [layouts.calls(layouts.TIDE)], "rejected": [layouts.TOLD]}
    data = layouts.save(tmp_path / "pairs.json", record | {"tools": layouts.TOOLS})
    losses = series(train(**job | {"data_path": data, "max_steps": 3}).history)
    assert losses[-1] < losses[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_long_conversation_is_rendered_only_as_far_as_it_fits(job, tmp_path, capsys):
    data = layouts.save(tmp_path / "long.json", {"messages": [layouts.ASK, layouts.TOLD] * 1000})
    summary = train(**job | {"data_path": data, "max_steps": 1, "model_max_length": 256}).summary
    assert (summary["rows"], summary["dropped_rows"]) == (3, 997)
    assert int(capsys.readouterr().err.partition("long.json: ")[2].split()[0]) < 20


def test_tensorboard_gets_both_losses(job, tmp_path):
    train(**job)
    [events] = (tmp_path / "out/tensorboard").iterdir()
    assert events.read_bytes().count(b"train/loss") == 6
    assert events.read_bytes().count(b"eval/loss") >= 2


def test_toolllamas_own_file_merges_and_brings_its_wording(job, shared):
    job |= {"data_path": shared / "data/toolbench/train/toolllama_G1_dfs.json", "model_max_length": 16384}
    plan, corpus = planned(**job | {"eval_fraction": 0})
    counts = corpus.counts()
    assert (counts["rows"], counts["dropped_rows"], plan.pack.user) == (16, 0, "\n${query}\nBegin!\n")
    assert counts["merged_tokens"] < counts["tokens"] / 2


@pytest.mark.parametrize(
    ("changes", "own", "message"),
    [
        ({"data_path": "nowhere.jsonl"}, None, "nowhere.jsonl"),
        ({"model_name_or_path": "./nowhere"}, None, "no such model folder"),
        ({"bf16": "maybe"}, None, "bf16"),
        ({"bf16": True, "fp16": True}, None, "choose one"),
        ({"offload": "all"}, None, "needs --zero_stage 3"),
        ({"num_workers": 2}, None, "one worker"),
        ({"lora_r": 4}, None, "without --lora"),
        ({"lora": True, "lora_target_modules": "q_porj"}, None, "no layer named q_porj"),
        ({"model_max_length": 16}, None, "no supervised token"),
        ({"zero_stage": 2}, {"zero_optimization": {"stage": 3}}, "means --zero_stage 3"),
        ({}, {"train_batch_size": 7}, "make 4"),
        ({}, {"steps_per_print": "auto"}, 'cannot be "auto"'),
        ({}, {"zero_optimization": {"stag": 3}}, "DeepSpeed refuses it"),
    ],
)
def test_bad_input_gives_one_line(job, cli, changes, own, message, tmp_path):
    if own:
        (tmp_path / "ds.json").write_text(json.dumps(own))
        job |= {"deepspeed": tmp_path / "ds.json"}
    code, _, err = cli("train", *flags(job | changes))
    assert code == 2
    assert message in err.splitlines()[-1]


def test_rows_of_another_chat_template_are_refused(job, tmp_path):
    data = write_file(tmp_path / "native", [{"tree": 1, "prompt": "a", "reply": "b"}], format="native", template="0")
    with pytest.raises(InputError, match="another chat template"):
        train(**job | {"data_path": data})


@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_a_recipe_trains(job, recipe, monkeypatch):
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    epochs = training_settings.TrainSettings.load({}, recipe).num_train_epochs
    given = {name: job[name] for name in ("model_name_or_path", "data_path", "output_dir", "local", "device")}
    trained = train(config=recipe, **given)
    assert trained.history[-1]["epoch"] == epochs
    assert transformers.AutoTokenizer.from_pretrained(trained.folder).eos_token == "</s>"


def test_the_loop_scores_each_model_and_says_when_search_gives_no_pairs(tmp_path, monkeypatch, capsys):
    sizes = ["--train_cases=2", "--test_cases=2", "--search_cases=1", "--searches=1", "--task=maths", "--local"]
    paths = [f"--output_dir={tmp_path / 'learn'}", f"--model={save_tiny(tmp_path / 'model')}"]
    monkeypatch.setattr("sys.argv", ["learn.py", *sizes, *paths])
    runpy.run_path(str(RECIPES.parent / "learn.py"), run_name="__main__")
    out, err = capsys.readouterr()
    assert out.count("solved 0 of 2") == 3
    assert "sft over untrained: +0.0 points" in out
    assert "No round of DPO" in err
