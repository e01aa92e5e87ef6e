from tests.support.processes import answers, ray_head, submit
from tests.support.tiny import SMALL


def test_real_queries_through_ray_job_submit(shared, serve, tmp_path):
    service = serve(lambda body: {"error": "", "response": f"{body['api_name']} has no entry for this input"})
    with ray_head() as env:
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
