"""BFCL's own harness scores `toolgrove serve` on one category, and `evaluate bfcl` must agree on each case.

    python -m venv official && official/bin/pip install bfcl-eval==2026.3.23 soundfile
    python benchmarks/bfcl_served.py official/bin/bfcl DATA FOLDER [--category NAME] [flags of serve]

The harness writes Granite's prompt itself and posts it to `/v1/completions`, so Toolgrove runs with `--as_published`.
DATA is as in `evaluate bfcl`, and FOLDER gets both runs. The exit code is 1 if a verdict differs.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import engine
from benchmarks.toolgrove_server import toolgrove_server
from engine.inference.reading import find_runs

MODEL = "ibm-granite/granite-4.0-350m"


def harness(program: Path, category: str, folder: Path, flags: list[str]) -> dict[str, bool]:
    """Its score file has a summary, and then the cases that failed."""
    folder.mkdir(parents=True, exist_ok=True)
    chosen, env = ["--model", MODEL, "--test-category", category], os.environ | {"BFCL_PROJECT_ROOT": str(folder)}
    with toolgrove_server(MODEL, "--model_name", MODEL, "--max_new_tokens", "1024", *flags) as (url, _):
        env["REMOTE_OPENAI_BASE_URL"] = f"{url}/v1"
        subprocess.run([program, "generate", *chosen, "--skip-server-setup"], env=env, check=True, stdout=sys.stderr)
    subprocess.run([program, "evaluate", *chosen], env=env, check=True, stdout=sys.stderr)

    def records(kind: str) -> list[dict]:
        (file,) = folder.rglob(f"BFCL_v4_{category}_{kind}.json")
        return list(map(json.loads, file.read_text().splitlines()))

    if unanswered := [each["result"] for each in records("result") if "traceback" in each]:
        raise SystemExit(f"the harness got no reply in {len(unanswered)} cases: {unanswered[0]}")
    failed = {each["id"] for each in records("score")[1:]}
    return {each["id"]: each["id"] not in failed for each in records("result")}


def ours(data: str, category: str, folder: Path) -> dict[str, bool]:
    engine.evaluate_bfcl(data=data, categories=[category], model=MODEL, output=folder, as_published=True, local=True)
    (run,) = find_runs(str(folder / category))
    return {tree.query_id: bool(tree.solved) for tree in map(run.trajectory, run.files)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--category", default="live_parallel")
    given, flags = parser.parse_known_args()
    theirs = harness(given.program, given.category, given.folder.resolve() / "harness", flags)
    own = ours(given.data, given.category, given.folder / "toolgrove")
    for name, verdicts in (("the harness, through the server", theirs), ("evaluate bfcl", own)):
        print(f"{name}: {sum(verdicts.values())} of {len(verdicts)} right")
    differing = sorted(key for key in theirs.keys() | own.keys() if theirs.get(key) != own.get(key))
    print(f"verdicts that differ: {', '.join(differing) or 'none'}")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
