"""Verdicts a second with many judge calls in flight on Ray, against one at a time, at 1 s of latency.

    python benchmarks/evaluation.py [--json]

The judge is a scripted endpoint on loopback. The time with many in flight is the whole command's: starting Ray,
reading the answers, storing each verdict and writing the report. One at a time is timed at the endpoint, and so
carries none of that.
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import subprocess
import tempfile
import time

from benchmarks.measuring import ROOT, report
from tests.evaluation.scripted import save_run, verdict
from tests.support.servers import Server

LATENCY = 1.0


def measure(answers: int, in_flight: int, *flags: str) -> dict:
    times = []

    def judge(body: dict) -> dict:
        times.append(time.monotonic())
        time.sleep(LATENCY)
        return verdict(body, "Solved")

    server = Server(judge)
    with tempfile.TemporaryDirectory() as folder:
        run = save_run(Path(folder, "run"), [f"Answer {number}" for number in range(answers)])
        command = [sys.executable, "-m", "engine", "evaluate", str(run), "--output", f"{folder}/out", "--json"]
        command += ["--judge_model", "scripted", "--base_url", server.url, "--max_eval_threads", str(in_flight), *flags]
        started = time.monotonic()
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        seconds = time.monotonic() - started
    server.close()
    if result.returncode or not json.loads(result.stdout)["judging"]["asked"] == len(times) == answers:
        raise SystemExit(f"not every answer was judged once:\n{result.stderr[-4000:]}")
    return {"verdicts": answers, "seconds": round(seconds, 2), "judging": round(max(times) + LATENCY - min(times), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verdicts", type=int, default=3060, help="the default is 765 queries in four rounds")
    parser.add_argument("--in_flight", type=int, default=64)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    one = measure(12, 1, "--local")
    many = measure(arguments.verdicts, arguments.in_flight, "--ray_address", "local")
    serial = many["verdicts"] * one["judging"] / one["verdicts"]
    speedups = {
        "speedup": round(serial / many["seconds"], 1),
        "speedup_while_judging": round(serial / many["judging"], 1),
    }
    report({"one_at_a_time": one, "in_flight": many} | speedups, arguments.json)


if __name__ == "__main__":
    main()
