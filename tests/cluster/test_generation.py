import json
import subprocess
import sys

from tests.support import authors
from tests.support.processes import ROOT


def test_the_job_on_ray_writes_the_files_that_one_process_writes(cli, tmp_path):
    tools = authors.tool_directory(tmp_path / "tools")
    flags = ["--backbone_model", f"{authors.__file__}:Author", "--tool_root_dir", tools, "--num_samples", "8"]
    assert cli("generate", *flags, "--output_dir", tmp_path / "here", "--local")[0] == 0
    flags += ["--output_dir", tmp_path / "ray", "--ray_address", "local", "--num_thread", "4", "--json"]
    job = subprocess.run(
        [sys.executable, ROOT / "jobs/generate.py", *flags], capture_output=True, text=True, timeout=400
    )
    assert job.returncode == 0, job.stderr
    splits = json.loads(job.stdout)["queries"]
    assert len(splits) == 7
    for split in splits:
        assert (tmp_path / f"ray/{split}.json").read_bytes() == (tmp_path / f"here/{split}.json").read_bytes()
