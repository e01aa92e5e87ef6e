"""The package, installed outside the checkout, runs the demo and the tutorial with their real model."""

import json
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import talking
from tests.support.processes import ROOT


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(source, folder):
    """A new environment that holds the package alone, and borrows this one's dependencies."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", source, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert Path(run("env/bin/python", "-c", "import engine; print(engine.__file__)", cwd=folder)).is_relative_to(folder)
    return folder / "env/bin/toolgrove"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("engine", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def command(checkout, tmp_path_factory):
    run(sys.executable, "-m", "build", "--wheel", cwd=checkout)
    return install(next(checkout.glob("dist/*.whl")), tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def ports():
    """They stay bound, so the system gives them to nobody else. A server that names one can still listen on it."""
    with socket.socket() as first, socket.socket() as second:
        for holder in first, second:
            holder.bind(("127.0.0.1", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield first.getsockname()[1], second.getsockname()[1]


#: Which queries a small model solves depends on the CPU's last bits. If it ran them all and kept none, it gets more
#: samples, up to the printed number. Any other failure ends the script: it leaves no new dropped.jsonl.
UNTIL_ONE_IS_KEPT = r"""until \g<0>; do
    grep -q '"queries": {}' tasks/generation.json
    rm tasks/dropped.jsonl
    test $((SAMPLES *= 2)) -le 24
done"""


def tutorial(rooms_port, serve_port):
    sizes, *steps = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    ours = f"CASES=3 SAMPLES=3 STEPS=1 TASKS=1 ROLLOUTS=2 HELD_OUT=1; export ROOMS_URL=http://127.0.0.1:{rooms_port}"
    script = "\n".join([sizes, ours, *steps]).replace("\\\n", "")
    for printed, changed in {
        r"\b8321\b": str(rooms_port),
        r"\b5050\b": str(serve_port),
        r"rooms/service\.py": f"rooms/service.py {rooms_port}",
        r"toolgrove generate .*": UNTIL_ONE_IS_KEPT,
    }.items():
        script, count = re.subn(printed, changed, script)
        assert count, printed
    return script


def test_from_a_wheel_the_tutorial_runs_as_it_is_printed(command, ports, tmp_path):
    """Only its sizes and its ports are changed."""
    script = tutorial(*ports)
    env = os.environ | {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("w") as stream:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=tmp_path, env=env, stdout=stream, stderr=stream, start_new_session=True
        )
    try:
        assert shell.wait(900) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert all(query["expected_calls"] for query in json.loads((tmp_path / "tasks/train.json").read_text()))
    assert json.loads((tmp_path / "models/rl/adapter_config.json").read_text())["r"] == 16
    models = [json.loads(path.read_text())["settings"]["model"] for path in tmp_path.glob("runs/*/manifest.json")]
    assert len(set(models)) == 2 and (tmp_path / "report/report.html").exists()
    assert re.search(r'"name": ?"get_room"', log.read_text())


def test_from_a_wheel_the_demo_solves_a_third_of_its_tasks_or_more(command, tmp_path):
    printed = run(command, "demo", "--ray_address", "local", "--output_answer_file", "run", cwd=tmp_path)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("run/records/*.json")]
    solved = [record for record in records if record["solved"]]
    assert len(records) == 12 and len(solved) >= 4
    assert all(record["counts"]["tool_calls"] for record in solved)
    assert "└── " in printed and f"{len(solved)} of 12 solved" in printed


def test_from_a_git_url_the_demo_runs(checkout, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
        run("git", *words, cwd=checkout)
    command = install(f"git+{checkout.as_uri()}", tmp_path)
    flags = "--local", "--output_answer_file", "run", "--limit", "1", "--json"
    model = "--backbone_model", f"{talking.__file__}:Idler", "--protocol", "own"
    assert json.loads(run(command, "demo", *flags, *model, cwd=tmp_path))["answered"] == 1
