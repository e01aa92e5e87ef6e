"""Whether each kind of export loads in `datasets`, trains for a step in TRL, and imports back unchanged.

The model is tiny and random, with Granite's tokenizer and chat template.

pip install trl
python benchmarks/trl_export.py
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import math
import tempfile
from contextlib import redirect_stdout

import datasets
import transformers
import trl

import engine
from benchmarks.measuring import report
from engine.core.calls import answering
from engine.core.model import Completion, Request, assistant
from engine.core.tables import stream_rows
from engine.data.preprocess import preprocess
from engine.data.rows import read_pairs, read_rows

TOKENIZER = "ibm-granite/granite-4.0-350m"
CASES = {"task": "maths", "task_cases": 4, "task_split": "train"}


class Hasty:
    """Answers wrongly at once, which gives each pair its rejected reply."""

    async def complete(self, request: Request) -> Completion:
        return Completion(assistant(None, answering("No idea.")))


def save_model(folder: str) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def check(model: str, file: str, layout: str, source: dict) -> dict:
    preprocess(**source, layout=layout, output_file=file)
    preprocess(data_path=file, layout=layout, output_file=f"{file}.again")
    preprocess(**source, model_path=model, output_file=f"{file}.rows")
    kind = "parquet" if file.endswith(".parquet") else "json"
    data = datasets.load_dataset(kind, data_files=file, split="train", cache_dir=f"{file}.cache")

    pairs = source.get("pairs")
    trainer_class, config_class = (trl.DPOTrainer, trl.DPOConfig) if pairs else (trl.SFTTrainer, trl.SFTConfig)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    config = config_class(f"{file}.out", max_steps=1, per_device_train_batch_size=1, max_length=None, **quiet)
    trainer = trainer_class(model, args=config, train_dataset=data)
    loss = trainer.train().training_loss

    seen = (row["prompt_ids"] + row["chosen_ids"] if pairs else row["input_ids"] for row in trainer.train_dataset)
    rows = read_pairs(f"{file}.rows") if pairs else read_rows(f"{file}.rows")
    end = trainer.processing_class.eos_token + "\n"
    ours = {row.prompt + (row.chosen if pairs else row.reply) + end for row in rows}
    checks = {
        "loads_as_written": list(data) == list(stream_rows(file)),
        "trains": math.isfinite(loss),
        "has_the_text_of_our_rows": ours.issuperset(map(trainer.processing_class.decode, seen)),
        "imports_back_unchanged": list(stream_rows(f"{file}.again")) == list(stream_rows(file)),
    }
    return {"records": len(data), "loss": round(loss, 3), "failed": [name for name, ok in checks.items() if not ok]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        model = save_model(f"{folder}/model")
        engine.infer(**CASES, backbone_model=Hasty, output_answer_file=f"{folder}/run", local=True)
        pairs = CASES | {"pairs": True, "tool_data_dir": f"{folder}/run", "protocol": "own"}
        exports = {"messages": ("messages", CASES), "steps": ("steps", CASES), "pairs": ("messages", pairs)}
        results = {
            f"{name}.{suffix}": check(model, f"{folder}/{name}.{suffix}", *export)
            for name, export in exports.items()
            for suffix in ("jsonl", "parquet")
        }
    report({"trl": trl.__version__, "datasets": datasets.__version__, **results}, arguments.json)
    sys.exit(any(result["failed"] for result in results.values()))
