import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import BIN, answers, ray_head, submit, wait_until
from tests.support.runtimes import llama_servers, needs_llama, write_gguf
from tests.support.tiny import SMALL, save_tiny


@pytest.fixture(scope="module")
def env():
    with ray_head() as env:
        yield env


def test_the_doctor_examines_the_clusters_node(env, tmp_path):
    command = [BIN / "toolgrove", "doctor", "--json", "--ray_address", "auto", "--storage", tmp_path]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    ((name, findings),) = json.loads(result.stdout).items()
    assert name.startswith("127.0.0.1") and (findings[-1]["subject"], findings[-1]["state"]) == ("storage", "ok")


def test_real_queries_through_ray_job_submit(shared, env, serve, tmp_path):
    service = serve(lambda body: {"error": "", "response": f"{body['api_name']} has no entry for this input"})
    code, log, summary = submit(
        env,
        *("--input_query_file", shared / "data/stabletoolbench/queries/G1_instruction.json", "--limit", 3),
        *("--output_answer_file", tmp_path / "run", "--model_path", SMALL, "--service_url", service.url),
        *("--method", "DFS_woFilter_w2", "--max_query_count", 4, "--max_new_tokens", 128),
    )
    assert code == 0, log
    assert len(answers(tmp_path / "run")) == 3
    assert (summary["malformed"], summary["invented_calls"], summary["invalid_calls"]) == (0, 0, 0)
    assert summary["tool_calls"] == len(service.bodies) > 0
    assert summary["cached_share"] > 0.3


@needs_llama
def test_a_job_outlasts_the_llama_server_that_its_replica_owns(env, tmp_path):
    model, run = save_tiny(tmp_path / "model", max_position_embeddings=8192), tmp_path / "run"
    gguf = write_gguf(model, tmp_path / "model.gguf")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            submit,
            env,
            *("--task", "maths", "--limit", 4, "--num_thread", 2, "--output_answer_file", run),
            *("--model_path", model, "--runtime", "llama-server", "--gguf", gguf),
            *("--method", "DFS_woFilter_w2", "--max_query_count", 3, "--max_new_tokens", 24),
        )
        wait_until(lambda: job.done() or answers(run), pause=0.01)
        assert not job.done(), job.result()[1]
        (first,) = llama_servers(gguf)
        replica = first.parent()
        first.kill()
        assert len(answers(run)) < 3 and "ServeReplica" in " ".join(replica.cmdline())
        wait_until(lambda: any(each != first and each.parent() == replica for each in llama_servers(gguf)), 60)
        code, log, summary = job.result()
    assert code == 0, log
    assert len(answers(run)) == 4 and summary["runner"] == "llama-server"
    assert (summary["malformed"], summary["invented_calls"]) == (0, 0) and summary["cached_share"] > 0.3
    wait_until(lambda: not llama_servers(gguf), 30)
