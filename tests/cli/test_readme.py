"""The README's commands, run as they are printed."""

import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.processes import ROOT

(BLOCK,) = [b for b in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S) if "toolgrove infer" in b]
LINES = [line for line in BLOCK.replace("\\\n", "").splitlines() if line and not line.startswith("#")]
SET_UP = [line for line in LINES if not line.startswith("toolgrove ")]
INFER, VIEW, SERVE = (line for line in LINES if line not in SET_UP)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


def shell(line):
    return ["bash", "-ec", "\n".join([*SET_UP, f"exec {line}"])]


@contextmanager
def serving(line, folder):
    log = folder / f"{shlex.split(line)[1]}.log"
    with log.open("w") as stream, subprocess.Popen(shell(line), cwd=folder, stderr=stream) as child:
        try:
            deadline = time.monotonic() + 600
            while not (found := re.search(r"Serving (\S+)\n", log.read_text())):
                assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            with httpx.Client(base_url=found[1], timeout=600) as client:
                yield client
        finally:
            child.terminate()


def test_infer_answers_rightly_and_the_viewer_shows_it(checkout):
    done = subprocess.run(shell(INFER), cwd=checkout, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "2 of 2 solved" in done.stderr, done.stderr
    assert "native format, its own protocol, runner: fused" in done.stderr
    for name, value in (("days", "43"), ("letters", "4")):
        record = json.loads((checkout / f"runs/first/records/{name}.json").read_text())
        assert value in record["final_answer"] and record["counts"]["model_calls"] == 2
    with serving(VIEW, checkout) as client:
        assert client.get("/").status_code == 200 and "mississippi" in client.get("/queries").text


def test_the_served_agent_answers_rightly(checkout):
    with serving(SERVE, checkout) as client:
        tree = client.post("/search", json={"text": "How many days are there from 2024-02-01 to 2024-03-15?"}).json()
    assert "43" in tree["answer"] and tree["steps"][0]["name"] == "days_between"
