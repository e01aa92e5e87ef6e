"""A long run in which everything that can fail does, against an undisturbed one."""

import json
import random
import shutil
import subprocess
import sys
import time

from tests.cluster.nodes import BUCKET, HEAD, HUB, TOOL_KEY, WORKERS
from tests.support import scripted
from tests.support.apis import APIS, write_json
from tests.support.processes import BIN, answers, wait_until
from tests.support.servers import Server

TIDES = APIS[2] | {"method": "GET"}


class Service:
    """A ToolBench tool service that fails a share of its calls."""

    def __init__(self):
        self.share, self.failures, self._dice = 0.0, 0, random.Random(0)
        self.server = Server(self._reply, HUB)

    def _reply(self, body):
        if self._dice.random() < self.share:
            self.failures += 1
            return 503, {}, {}
        return {"error": "", "response": f"high tide for {body['tool_input']}"}


def chaos(cluster, count):
    service = Service()
    shutil.copy(scripted.__file__, cluster.work)
    write_json(cluster.work / "queries.json", [{"query": f"Query {n}", "api_list": [TIDES]} for n in range(count)])
    flags = [
        *("--backbone_model", "scripted.py:Caller", "--input_query_file", "queries.json"),
        *("--service_url", service.server.url, "--method", "DFS_woFilter_w2", "--max_query_count", "8"),
    ]
    calm = [BIN / "toolgrove", "infer", *flags, "--local", "--num_thread", "200", "--output_answer_file"]
    subprocess.run([*calm, cluster.folder / "calm"], cwd=cluster.work, check=True, capture_output=True)
    service.server.bodies.clear()

    in_flight = max(count // 40, 4)
    flags += [
        "--output_answer_file",
        f"{BUCKET}/run",
        "--num_replicas",
        3,
        "--num_actors",
        2,
        "--num_thread",
        in_flight,
    ]
    started, job, events = time.monotonic(), cluster.submit("infer", *flags), {}

    def stored():
        return [info for info in cluster.files("run") if info.base_name.endswith("_w2.json")]

    def at(share, event):
        """Waits for that share, and for the run to have gone on since the last event."""
        least = max(share * count, max(events.values(), default=0) + in_flight)
        wait_until(lambda: job.poll() is not None or len(stored()) >= least, 600, pause=1)
        assert job.poll() is None, f"the job ended before: {event}"
        events[event] = len(stored())
        print(f"{time.monotonic() - started:4.0f} s, {events[event]} answers: {event}", file=sys.stderr)

    at(0.02, "a second writer starts, outside the cluster")
    rival = subprocess.run([*calm, f"{BUCKET}/run"], cwd=cluster.work, capture_output=True, text=True)
    assert rival.returncode == 2 and "is writing here" in rival.stderr, rival.stderr
    at(0.05, "a search actor is killed")
    cluster.processes("WorkerActor")[0][1].kill()
    at(0.15, "a model replica is killed")
    cluster.processes("ServeReplica")[0][1].kill()
    at(0.25, "the tool service starts to fail")
    service.share = 0.2
    at(0.4, "a worker node is killed")
    lost = cluster.processes("WorkerActor")[0][0]
    assert lost in WORKERS
    cluster.nodes[lost].kill()
    at(0.55, "the tool service recovers")
    service.share = 0
    at(0.65, "the driver is killed")
    for address, driver in cluster.processes("jobs/infer.py"):
        assert address == HEAD
        driver.kill()
    assert job.wait(120) != 0

    summary = cluster.run("infer", *flags)
    found = {info.base_name: cluster.read(info) for info in stored()}
    assert 0 < summary["resumed"] < count and service.failures
    assert len(found) == count and found == answers(cluster.folder / "calm")
    assert {body["toolbench_key"] for body in service.server.bodies} == {TOOL_KEY}
    assert cluster.leaks(TOOL_KEY) == []
    return {
        "equal_answers": len(found),
        "answers_at": events,
        "failed_tool_calls": service.failures,
        "resumed": summary["resumed"],
        "seconds": round(time.monotonic() - started),
        "full_disk": full_disk(cluster, calm, count),
    }


def full_disk(cluster, command, count):
    """The run stops with one line, every file that it leaves is whole, and it resumes once there is room."""
    small = cluster.folder / "small"
    small.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "small", small], check=True)
    try:
        result = subprocess.run([*command, small, "--disable_tqdm"], cwd=cluster.work, capture_output=True, text=True)
        assert result.returncode and result.stderr.count("\n") == 1, result.stderr
        assert "No space left on device" in result.stderr
        left = [json.loads(path.read_bytes()) for path in small.rglob("*") if path.is_file() and path.name != ".writer"]
        assert 0 < len(answers(small)) < count and left
        subprocess.run(["mount", "-o", "remount,size=1g", small], check=True)
        subprocess.run([*command, small], cwd=cluster.work, check=True, capture_output=True)
        assert answers(small) == answers(cluster.folder / "calm")
    finally:
        subprocess.run(["umount", small], check=True)
    return result.stderr.strip().rpartition(": ")[2]
