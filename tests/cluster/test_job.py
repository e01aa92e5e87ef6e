import json
import subprocess

import pytest

from tests.support.processes import BIN, answers, ray_head, submit
from tests.support.tiny import SMALL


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
