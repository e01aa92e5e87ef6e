import os
import shlex

import pytest
import yaml
from ray.autoscaler._private.util import merge_setup_commands, validate_config

from engine.inference.plan import Settings
from tests.support.processes import ROOT


def test_the_aws_cluster_passes_rays_validation_and_opens_no_port():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config)
    assert config["auth_mode"] == "token" and "security_group" not in config["provider"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    # A node type's own commands would replace the ones that install the project.
    assert not any("worker_setup_commands" in node for node in config["available_node_types"].values())
    assert any("faiss-gpu" in command for command in merge_setup_commands(config)["worker_setup_commands"])


def test_the_kuberay_job_gives_valid_settings_and_enough_gpus():
    spec = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]
    words = shlex.split(spec["entrypoint"])[2:]
    settings = Settings.load({flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)})
    assert settings.num_replicas <= spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]


@pytest.mark.parametrize("job", sorted((ROOT / "jobs").glob("*.py")), ids=lambda path: path.name)
def test_every_job_is_executable(job):
    assert os.access(job, os.X_OK) and job.read_text().startswith("#!/usr/bin/env python")
