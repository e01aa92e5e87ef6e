"""Every file of `jobs/` through `ray job submit`, with real models that the nodes get from S3."""

import json
import subprocess
import sys
import time

import huggingface_hub
import pyarrow.fs
import yaml

from engine.retrieval.settings import SMALL_MODEL
from tests.cluster.nodes import BUCKET, HEAD, WORKERS
from tests.support.apis import APIS, queries, write_json
from tests.support.processes import BIN, wait_until
from tests.support.tiny import SMALL

MODELS = {"model": SMALL, "encoder": SMALL_MODEL}
MODEL, ENCODER = (f"{BUCKET}/{name}" for name in MODELS)


def download(name):
    patterns = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": ["onnx/*", "openvino/*"]}
    return huggingface_hub.snapshot_download(name, **patterns)


def every_job(cluster, only=()):
    for folder, name in MODELS.items():
        target = f"{BUCKET}/{folder}".removeprefix("s3://")
        pyarrow.fs.copy_files(download(name), target, destination_filesystem=cluster.s3)
    write_json(cluster.work / "apis.json", APIS)
    write_json(cluster.work / "queries.json", queries())
    results = {}
    for step in (train, infer, evaluate, train_retriever, open_domain, generate, tune, serve):
        if not only or step.__name__ in only:
            started = time.monotonic()
            results[step.__name__] = step(cluster) | {"seconds": round(time.monotonic() - started)}
            print(step.__name__, json.dumps(results[step.__name__]), file=sys.stderr)
    return results


def here(cluster, *words):
    subprocess.run([BIN / "toolgrove", *words], cwd=cluster.work, check=True, capture_output=True)


def train(cluster):
    """A worker is killed after the first checkpoint, and both go on from the copy on S3."""
    here(cluster, "preprocess", "--task", "relational", "--task_cases", "12", "--output_file", "rows.jsonl")
    job = cluster.submit(
        *("train", "--model_name_or_path", MODEL, "--data_path", "rows.jsonl", "--output_dir", f"{BUCKET}/adapter"),
        *("--lora", "--bf16", "--num_workers", 2, "--max_steps", 6, "--save_steps", 2, "--eval_fraction", 0),
        *("--gradient_accumulation_steps", 1),
    )

    def checkpoints():
        manifests = [info for info in cluster.files("adapter") if info.base_name == "training.json"]
        return manifests and json.loads(cluster.read(manifests[0]))["checkpoints"]

    wait_until(lambda: job.poll() is not None or checkpoints(), 600, pause=1)
    workers = cluster.processes("RayTrainWorker")
    assert {address for address, _ in workers} == set(WORKERS)
    workers[0][1].kill()
    assert job.wait(900) == 0 and "starting the workers again" in job.log.read_text()
    assert "adapter_model.safetensors" in {info.base_name for info in cluster.files("adapter")}
    return {"nodes": len(workers)}


def infer(cluster):
    flags = "--task", "relational", "--task_cases", 4, "--max_query_count", 3, "--max_new_tokens", 48
    flags += "--model_path", f"{BUCKET}/adapter", "--num_replicas", 2, "--num_actors", 2
    summary = cluster.run("infer", *flags, "--output_answer_file", f"{BUCKET}/run")
    assert summary["answered"] + summary["unanswered"] == 4
    return {name: summary[name] for name in ("queries", "model_calls", "cached_share")}


def evaluate(cluster):
    """The judge's actors are asked whether each task can be solved."""
    flags = "--judge_path", MODEL, "--solvability", "--output", f"{BUCKET}/evaluation"
    judging = cluster.run("evaluate", f"{BUCKET}/run", *flags)["judging"]
    assert "report.html" in {info.base_name for info in cluster.files("evaluation")}
    assert judging["asked"] and not judging["errors"]
    return {"verdicts": judging["asked"]}


def train_retriever(cluster):
    write_json(cluster.work / "ids.json", {"5": 0, "6": 0})
    flags = "--query_file", "queries.json", "--index_file", "ids.json", "--output_dir", "data"
    here(cluster, "retriever", "prepare", *flags)
    flags = "--data_path", "data", "--model_name", ENCODER, "--num_epochs", 1, "--train_batch_size", 2
    report = cluster.run("train_retriever", *flags, "--num_workers", 2, "--output_path", f"{BUCKET}/retriever")
    return {"best_epoch": report["best_epoch"]}


def open_domain(cluster):
    """With the trained retriever, and with the index and the recording on S3."""
    summary = cluster.run(
        *("infer", "--input_query_file", "queries.json", "--limit", 2, "--model_path", MODEL, "--simulate"),
        *("--corpus", "apis.json", "--retrieval_model_path", f"{BUCKET}/retriever", "--retrieved_api_nums", 2),
        *("--index_dir", f"{BUCKET}/indexes", "--record", f"{BUCKET}/recording", "--max_query_count", 2),
        *("--max_new_tokens", 64, "--output_answer_file", f"{BUCKET}/open"),
    )
    stored = cluster.s3.get_file_info(pyarrow.fs.FileSelector(BUCKET.removeprefix("s3://"), recursive=True))
    assert any("/indexes/" in info.path and info.extension == "npz" for info in stored)
    assert any("/recording/simulated/" in info.path for info in stored)
    return {name: summary[name] for name in ("queries", "failed", "simulated_replies")}


def generate(cluster):
    flags = "--api_files", "queries.json", "--groups", "G1", "--num_samples", 3, "--queries_per_sample", 2
    flags += "--model_path", MODEL, "--max_new_tokens", 200
    summary = cluster.run("generate", *flags, "--output_dir", f"{BUCKET}/generated")
    assert cluster.files("generated")
    return summary


def tune(cluster):
    infer = {"task": "relational", "task_cases": 2, "model_path": MODEL, "max_query_count": 2, "max_new_tokens": 32}
    (cluster.work / "sweep.yaml").write_text(yaml.safe_dump({"infer": infer, "space": {"temperature": [0]}}))
    summary = cluster.run("tune", "sweep.yaml", "--output_dir", f"{BUCKET}/sweep")
    assert "infer.yaml" in {info.base_name for info in cluster.files("sweep")}
    return {"trials": [trial["status"] for trial in summary["trials"]]}


def serve(cluster):
    """The service binds the head's loopback, so the client runs there too."""
    job = cluster.submit("serve", "--model_path", MODEL, "--task", "relational", "--port", 5000)
    client = ["nsenter", "--net", "--target", str(cluster.nodes[HEAD].pid), "curl", "--fail", "--silent"]

    def get(path, *flags):
        return subprocess.run([*client, f"http://127.0.0.1:5000{path}", *flags], capture_output=True).stdout

    wait_until(lambda: job.poll() is not None or get("/readyz"), 600, pause=2)
    (model, *_) = json.loads(get("/v1/models"))["data"]
    body = json.dumps({"model": model["id"], "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8})
    reply = json.loads(get("/v1/chat/completions", "--json", body))
    assert reply["usage"]["completion_tokens"]
    return reply["usage"]
