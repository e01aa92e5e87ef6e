import subprocess
import sys

import psutil
import pytest

from engine.models.local.memory import huge_zeros


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts untouched memory at a fork")
def test_a_process_with_the_caches_of_many_models_can_still_fork_as_ray_does():
    machine = psutil.virtual_memory().total + psutil.swap_memory().total
    caches = [huge_zeros(1 << 30) for _ in range(2 * machine >> 30)]
    assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0 and not caches[-1][0]
    with pytest.raises(MemoryError):
        huge_zeros(2 * machine)
