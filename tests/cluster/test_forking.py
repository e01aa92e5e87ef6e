"""The fork server and its client, with a script in the worker's place."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from engine.cluster.forking import fork_servers
from tests.support.processes import wait_until

WORKER = """
import json, os, sys, time
forked = "ray.serve" in sys.modules
import numpy
seen = {"forked": forked, "pid": os.getpid(), "word": os.environ["WORD"], "dice": numpy.random.random()}
with open(sys.argv[1] + ".partial", "w") as out:
    json.dump(seen, out)
os.rename(out.name, sys.argv[1])
time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_worker_is_a_fork_where_it_can_be_and_shares_its_clients_fate(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)

    def start(word, *flags):
        command = [sys.executable, *launcher, "worker.py", word, *flags]
        client = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"WORD": word})
        wait_until((tmp_path / word).exists, 60)
        seen = json.loads((tmp_path / word).read_text())
        assert seen["word"] == word
        return client, seen

    with fork_servers({}, model=False) as launcher:
        first, one = start("first", "--runtime-env-hash=0")
        second, other = start("second")
        assert one["forked"] and other["forked"] and one["dice"] != other["dice"]
        first.kill()
        first.wait()
        wait_until(lambda: not psutil.pid_exists(one["pid"]), 10)
        psutil.Process(other["pid"]).kill()
        second.wait(10)
        unforked = [start("with-an-environment", "--runtime-env-hash=7")]
    unforked.append(start("without-a-server"))
    for client, seen in unforked:
        client.kill()
        client.wait()
        assert (seen["forked"], seen["pid"]) == (False, client.pid)
