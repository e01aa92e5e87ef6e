"""The command on its own embedded Ray, with scripted models behind Serve."""

import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import answers, infer_command, run_infer, scripted_flags, wait_until
from tests.support.tiny import SMALL

QUERIES = [f"Query {number}" for number in range(40)]
DFSDT = "--method", "DFS_woFilter_w2"


def test_ray_and_local_give_the_same_files_and_ray_is_quiet(tmp_path):
    flags = scripted_flags("Wanderer", tmp_path, QUERIES, *DFSDT, "--disable_tqdm")
    local = run_infer(*flags, "--output_answer_file", tmp_path / "local", "--local", "--num_thread", 3)
    on_ray = run_infer(*flags, "--output_answer_file", tmp_path / "ray", "--num_actors", 2)
    assert (local.returncode, on_ray.returncode) == (0, 0), on_ray.stderr
    assert len(answers(tmp_path / "ray")) == 40
    assert answers(tmp_path / "ray") == answers(tmp_path / "local")
    assert json.loads(on_ray.stdout)["model_calls"] > 150
    assert len(on_ray.stderr.splitlines()) == 5, on_ray.stderr


def test_killing_the_driver_and_running_again_gives_one_whole_answer_for_each_query(tmp_path):
    flags = scripted_flags("SlowWanderer", tmp_path, QUERIES, *DFSDT, "--output_answer_file", tmp_path / "run")
    driver = subprocess.Popen(infer_command(*flags, "--num_thread", 2))
    try:
        wait_until(lambda: len(answers(tmp_path / "run")) >= 5)
        children = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.kill()
        driver.wait()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").glob("*_*.json")}
    assert 5 <= len(before) < 40

    again = run_infer(*flags)
    assert (again.returncode, json.loads(again.stdout)["resumed"]) == (0, len(before)), again.stderr
    assert {path: path.stat().st_mtime_ns for path in before} == before
    run_infer(*flags, "--local", "--num_thread", 40, "--output_answer_file", tmp_path / "undisturbed")
    assert len(answers(tmp_path / "run")) == 40
    assert answers(tmp_path / "run") == answers(tmp_path / "undisturbed")


def test_one_process_starts_a_second_ray_as_a_notebook_does():
    script = """
import ray
from engine.cluster.session import ray_session
for number in (-1, -2):
    with ray_session("local"):
        print(ray.get(ray.remote(lambda value: -value).remote(number)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=400)
    assert (result.returncode, result.stdout.split()) == (0, ["1", "2"]), result.stderr


def test_a_search_stays_on_one_replica(tmp_path):
    flags = scripted_flags("WhereAmI", tmp_path, QUERIES, "--num_replicas", 2, "--output_answer_file", tmp_path / "run")
    assert run_infer(*flags).returncode == 0
    served_by = [set(re.findall(rb"high at (\d+)", data)) for data in answers(tmp_path / "run").values()]
    assert {len(processes) for processes in served_by} == {1}
    assert len(set().union(*served_by)) == 2


def test_failures_of_a_query_a_replica_and_an_actor_stop_no_other_query(tmp_path):
    (tmp_path / "crash.py").write_text("import os, engine\n@engine.observation\ndef crash():\n    os._exit(1)\n")
    queries = ["fail", f"die once: {tmp_path / 'died'}", '{"name": "crash"}', *QUERIES[:5]]
    flags = scripted_flags("Obedient", tmp_path, queries, "--tools", tmp_path / "crash.py")
    result = run_infer(*flags, "--output_answer_file", tmp_path / "run")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["answered"], summary["failed"]) == (1, 6, 2)
    assert set(summary["errors"]) == {"RuntimeError: the script says so", "the query crashes the process that runs it"}
    assert (tmp_path / "died").exists() and "Traceback" not in result.stderr


def test_a_model_that_cannot_load_gets_one_line(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model/model.safetensors").write_text("not weights")
    flags = scripted_flags("Wanderer", tmp_path, ["q"], "--output_answer_file", tmp_path / "run", "--format", "hermes")
    result = run_infer(*flags, "--backbone_model", "toolllama", "--model", tmp_path / "model", "--quiet")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "model: cannot be loaded" in result.stderr


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_the_embedded_ray_connects_and_listens_only_on_loopback(tmp_path):
    flags = scripted_flags("Wanderer", tmp_path, ["q"], "--output_answer_file", tmp_path / "run")
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o", tmp_path / "trace"]
    assert run_infer(*flags, prefix=trace).returncode == 0
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert len(addresses) > 20
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_driver_tries_a_chat_template_without_torch():
    script = f"""
import sys
from engine.models.tokenizer import Tokenizer
words, turns = Tokenizer({SMALL!r}), [{{"role": "user", "content": "Hello"}}]
early = words.apply(turns), words.added_tokens
assert "torch" not in sys.modules
assert early == (words.hf.apply_chat_template(turns, add_generation_prompt=True, tokenize=False), words.added_tokens)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
