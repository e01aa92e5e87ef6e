"""Run a measurement in a process of its own, and watch the memory of all that it starts."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def run_watched(arguments: list[str], sample: Callable[[list[psutil.Process]], None], interval: float = 2) -> dict:
    """Run Python, and return the JSON on its last line. `sample` gets its processes, itself first."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        child = psutil.Popen([sys.executable, *arguments], stdout=out, stderr=err, cwd=ROOT, env=env, text=True)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sample([child, *child.children(recursive=True)])
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                child.wait(interval)
        out.seek(0)
        err.seek(0)
        if child.returncode:
            raise SystemExit(f"{' '.join(arguments)} failed:\n{err.read()[-4000:]}")
        return json.loads(out.read().splitlines()[-1])


def report(results: dict, as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
    else:
        import yaml

        print(yaml.safe_dump(results, sort_keys=False), end="")
