"""Steps an hour of `rl` and of TRL's GRPOTrainer, with the same model, adapter, `desks` cases and rollouts in a step.

pip install trl
python benchmarks/rl_peer.py
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import functools
import inspect
import json
import tempfile
import time
from itertools import pairwise
from statistics import fmean

import engine
from benchmarks.machine import processor
from benchmarks.measuring import report, run_watched
from engine.tasks.scoring import states
from engine.tasks.suites.desks import SEEN, SUITE
from engine.tools.tool import all_actions

MODEL = "ibm-granite/granite-4.0-350m"


def settings(arguments: argparse.Namespace, folder: str) -> dict:
    """Flat groups, as TRL samples them."""
    sizes = {"max_steps": arguments.steps, "tasks_per_step": arguments.tasks, "rollouts": arguments.rollouts}
    return {
        "task": "desks",
        "model_path": MODEL,
        "lora": True,
        "forks": 0,
        "eval_cases": 0,
        "output_dir": folder,
    } | sizes


def toolgrove(arguments: argparse.Namespace, folder: str) -> dict:
    times = []
    history = engine.rl(**settings(arguments, folder), on_progress=lambda _: times.append(time.monotonic())).history[1:]
    return {
        "seconds": [round(end - start, 1) for start, end in pairwise(times)],
        "reward": fmean(point["reward"] for point in history),
        "generated_tokens": history[-1]["total_tokens"],
        "groups_trained": sum(point["trees_trained"] for point in history),
    }


def environment(desk: type) -> type:
    """The desk as TRL takes one: a class with `reset`, whose other public methods are documented as it demands."""

    def reset(self, setup: str, **row: object) -> None:
        self._desk = desk(*(json.loads(setup)[name] for name in ("person", "records")))

    def offered(action):
        @functools.wraps(getattr(desk, action.name))
        def method(self, **values):
            return json.dumps(getattr(self._desk, action.name)(**values))

        names = "".join(f"    {name}: {name}\n" for name in inspect.signature(action.method).parameters)
        method.__doc__ = f"{action.description}\n\nArgs:\n{names}"
        method.__annotations__ = {name: kind for name, kind in method.__annotations__.items() if name != "return"}
        return method

    return type(desk.__name__, (), {"reset": reset} | {each.name: offered(each) for each in all_actions(desk("", []))})


def trl(arguments: argparse.Namespace, folder: str) -> dict:
    """In float32 and without gradient checkpointing, which is its fastest on a CPU that has no bfloat16."""
    import datasets
    import peft
    import transformers
    import trl

    from engine.reinforcement.plan import make_plan
    from engine.reinforcement.settings import RlSettings

    plan = make_plan(RlSettings.load(settings(arguments, folder)))
    cases = [task.case for step in range(1, arguments.steps + 1) for task in plan.tasks_of(step)]
    rows = [
        {"prompt": [{"role": "user", "content": case.question}], "environment": case.setup["desk"], "place": place}
        | {"setup": json.dumps(case.setup)}
        for place, case in enumerate(cases)
    ]
    rewards = []

    def solved(completions, environments, place, **others) -> list[float]:
        for messages, own, case in zip(completions, environments, (cases[each] for each in place), strict=True):
            stated = not case.answer or states(messages[-1].get("content") or "", case.answer, case.question)
            rewards.append(float(stated and own._desk.read_state() == case.state))
        return rewards[-len(completions) :]

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # TRL does not know Granite's template, whose calls are written as Qwen's are.
    calls = trl.chat_template_utils.qwen3_template["fields"]["tool_calls"]
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
        "fields": {"tool_calls": calls, "content": {"close_pattern": r"<\|end_of_text\|>\s*", "content": "text"}},
    }
    own = plan.settings
    config = trl.GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        max_steps=arguments.steps,
        learning_rate=own.learning_rate,
        lr_scheduler_type="constant",
        num_generations=arguments.rollouts,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=arguments.tasks * arguments.rollouts // 4,
        max_completion_length=256,
        max_tool_calling_iterations=SUITE.defaults["max_turn_steps"] - 1,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        MODEL,
        solved,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=own.lora_r, lora_alpha=own.lora_alpha, target_modules="all-linear"),
        environment_factory={desk.__name__: environment(desk) for desk in SEEN},
    )
    trainer.train()
    log = [point for point in trainer.state.log_history if "reward" in point]
    return {
        "version": trl.__version__,
        "seconds": [round(point["step_time"], 1) for point in log],
        "reward": fmean(rewards),
        "tokens_with_results": round(sum(point["completions/mean_length"] for point in log) * len(rewards) / len(log)),
        "calls_in_a_rollout": fmean(point["tools/call_frequency"] for point in log),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3, help="the first only warms up")
    parser.add_argument("--tasks", type=int, default=1, help="in a step")
    parser.add_argument("--rollouts", type=int, default=8, help="of each task")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", choices=("toolgrove", "trl"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        with tempfile.TemporaryDirectory() as folder:
            result = {"toolgrove": toolgrove, "trl": trl}[arguments.one](arguments, folder)
        print("\n" + json.dumps(result | {"steps_an_hour": round(3600 / fmean(result["seconds"][1:]), 1)}))
    else:
        each = {
            name: run_watched([__file__, *sys.argv[1:], "--one", name], lambda processes: None)
            for name in ("trl", "toolgrove")
        }
        ratio = each["toolgrove"]["steps_an_hour"] / each["trl"]["steps_an_hour"]
        report({"processor": processor(), **each, "ratio": round(ratio, 2)}, arguments.json)
