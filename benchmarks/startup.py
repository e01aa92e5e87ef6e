"""The time from starting a command on the embedded Ray to the first token of a real model.

    python benchmarks/startup.py [--against CHECKOUT] [--rounds 3] [--json]

`infer` is timed until its one query's record is stored, and `serve` until it has answered a chat request. Each
generates one token. `--against` takes turns with another checkout. The model is downloaded, and each checkout runs
once, before any clock starts.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import huggingface_hub

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.measuring import ROOT, report
from benchmarks.serve import service, toolgrove
from engine.core.files import read_object
from engine.inference.run_folder import RECORDS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "When is high tide in Brest?"
FLAGS = "--ray_address", "local", "--model_path", MODEL, "--tools", f"{Path(__file__).with_name('tides.py')}:high_tide"


def infer(checkout: Path) -> float:
    one_token = "--question", QUESTION, "--max_new_tokens", 1, "--max_query_count", 1, "--disable_tqdm"
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        with toolgrove(checkout, "infer", *FLAGS, *one_token, "--output_answer_file", folder) as child:
            errors = child.communicate()[1]
        records = list(Path(folder).glob(f"**/{RECORDS}/*.json"))
        if child.returncode or [read_object(path)["counts"]["completion_tokens"] for path in records] != [1]:
            raise SystemExit(f"{checkout}: infer did not generate one token\n{errors}")
        return records[0].stat().st_mtime - started


def serve(checkout: Path) -> float:
    request = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1}
    with httpx.Client(timeout=120) as client:
        started = time.time()
        with service(checkout, *FLAGS) as url:
            reply = client.post(f"{url}v1/chat/completions", json=request)
            seconds = time.time() - started
    if reply.json().get("usage", {}).get("completion_tokens") != 1:
        raise SystemExit(f"{checkout}: serve did not generate one token\n{reply.text}")
    return seconds


def measure(checkouts: dict[str, Path], rounds: int) -> dict:
    for checkout in checkouts.values():
        serve(checkout)
    results = {}
    for command in (infer, serve):
        taken = [{name: command(checkout) for name, checkout in checkouts.items()} for _ in range(rounds)]
        runs = {name: [round(each[name], 2) for each in taken] for name in checkouts}
        medians = {name: statistics.median(seconds) for name, seconds in runs.items()}
        ratio = {"ratio": round(medians["seconds"] / medians["against"], 3)} if "against" in checkouts else {}
        results[command.__name__] = medians | ratio | {"runs": runs}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    other = {"against": arguments.against.resolve()} if arguments.against else {}
    report(measure({"seconds": ROOT} | other, arguments.rounds), arguments.json)
