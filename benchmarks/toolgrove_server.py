"""Run `toolgrove serve` for the length of a measurement."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.measuring import ROOT

#: What a request calls the bare model.
NAME = "model"


@contextmanager
def toolgrove_server(model: str, *flags: str) -> Iterator[tuple[str, float]]:
    """Yields its address, and the seconds that it took to start."""
    command = [sys.executable, "-m", "engine", "serve", "--port", "0", "--model_path", model, "--model_name", NAME]
    started = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile() as log,
        open(log.name) as told,
        subprocess.Popen([*command, *flags], stderr=log, cwd=ROOT) as child,
    ):
        try:
            text = ""
            while not (found := re.search(r"(http://[\d.]+:\d+)\D", text := text + told.read())):
                if child.poll() is not None:
                    raise SystemExit(f"toolgrove serve did not start:\n{(text + told.read())[-4000:]}")
                time.sleep(0.05)
            yield found[1], time.perf_counter() - started
        finally:
            child.terminate()
