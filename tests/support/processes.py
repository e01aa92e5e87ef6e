"""Run the command, and a Ray head, as processes of their own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import scripted

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def scripted_flags(model, folder, queries, *flags):
    (folder / "queries.json").write_text(json.dumps([{"query": query} for query in queries]))
    return [
        *("--backbone_model", f"{scripted.__file__}:{model}", "--tools", scripted.__file__),
        *("--input_query_file", folder / "queries.json", "--json", *flags),
    ]


def infer_command(*flags):
    """An embedded Ray, even on a machine where a cluster is running."""
    return [str(part) for part in (BIN / "toolgrove", "infer", "--ray_address", "local", *flags)]


def run_infer(*flags, prefix=()):
    return subprocess.run([*prefix, *infer_command(*flags)], capture_output=True, text=True, timeout=400)


def answers(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*_*.json")}


def wait_until(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def ray_head():
    """A one-node cluster that reaches nothing but loopback. Yields the environment for `ray job submit`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        port, dashboard = free_port(), free_port()
        env = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        }
        flags = (
            f"--head --block --node-ip-address=127.0.0.1 --dashboard-host=127.0.0.1 --port={port} "
            f"--dashboard-port={dashboard} --dashboard-agent-listen-port={free_port()} --disable-usage-stats"
        )
        with Path(home, "log").open("w") as log:
            head = subprocess.Popen([BIN / "ray", "start", *flags.split()], env=env, stdout=log, stderr=log)
        try:
            wait_until(lambda: head.poll() is not None or Path(home, "ray/ray_current_cluster").exists())
            assert head.poll() is None, Path(home, "log").read_text()
            yield env | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        finally:
            head.terminate()
            head.wait(60)


def submit(env, *flags, timeout=900):
    """Run `jobs/infer.py` as a Ray job from the repository's root. Returns the exit code, the log and the summary."""
    command = [BIN / "ray", "job", "submit", "--working-dir", ".", "--", "jobs/infer.py", "--json", *map(str, flags)]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    summaries = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"folder"')]
    return result.returncode, result.stdout + result.stderr, summaries[0] if summaries else None
