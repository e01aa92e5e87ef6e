import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.skipif(os.geteuid() or not shutil.which("weed"), reason="the drill needs root, and SeaweedFS on PATH")
def test_a_run_on_three_nodes_survives_every_failure():
    command = [sys.executable, "-m", "tests.cluster.drill", "chaos", "--queries", "120"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["equal_answers"] == 120
