"""Does a model lose anything behind `toolgrove serve`? Greedy replies to BFCL cases, against plain `generate`.

    pip download --no-deps bfcl-eval==2026.3.23
    python benchmarks/served_calls.py bfcl_eval-2026.3.23-py3-none-any.whl FOLDER [flags of serve]

Both get the same messages and tools, and BFCL's own checker marks both. Each contender's replies are kept in FOLDER,
so a rerun makes only those that are missing.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.bfcl_cases import chat_request, checker, read_cases, read_reply, tools_of
from benchmarks.contenders.loop import MAX_TOKENS, Loop, calls_in, prose_in
from benchmarks.toolgrove_server import NAME, toolgrove_server

CATEGORIES = {"simple_python": 50, "multiple": 50, "parallel": 50, "parallel_multiple": 50, "irrelevance": 100}
IN_FLIGHT = 8


def plain(cases: list[dict], model_path: str) -> dict[str, dict]:
    """What a user would write: the chat template, `generate` in float32, and a pattern for the calls."""
    loop = Loop(model_path)
    prompts = {case["id"]: loop.prompt(case["question"][0], tools_of(case)) for case in cases}
    order, replies = sorted(prompts, key=lambda key: len(prompts[key])), {}
    for start in range(0, len(order), IN_FLIGHT):
        keys = order[start : start + IN_FLIGHT]
        for key, text in zip(keys, loop.generate([prompts[key] for key in keys]), strict=True):
            calls = [{call["name"]: call["arguments"]} for call in calls_in(text)]
            replies[key] = {"text": prose_in(text), "calls": calls, "raw": text}
        print(f"plain: {len(replies)} of {len(order)}", file=sys.stderr)
    return replies


def served(cases: list[dict], model_path: str, flags: list[str]) -> dict[str, dict]:
    with toolgrove_server(model_path, *flags) as (url, _), ThreadPoolExecutor(IN_FLIGHT) as pool:

        def ask(case: dict) -> dict:
            body = chat_request(case, NAME, MAX_TOKENS)
            return read_reply(
                httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status().json()
            )

        return {case["id"]: reply for case, reply in zip(cases, pool.map(ask, cases), strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    arguments, flags = parser.parse_known_args()
    cases, is_right = read_cases(arguments.wheel, CATEGORIES), checker(arguments.wheel)
    contenders = {
        "plain": lambda: plain(cases, arguments.model_path),
        "served": lambda: served(cases, arguments.model_path, flags),
    }
    arguments.folder.mkdir(parents=True, exist_ok=True)
    replies = {}
    for name, run in contenders.items():
        if not (file := arguments.folder / f"{name}.json").exists():
            file.write_text(json.dumps(run(), indent=1))
        replies[name] = json.loads(file.read_text())
        right = [case["category"] for case in cases if is_right(case, replies[name][case["id"]]["calls"])]
        print(f"{name}: {len(right)} of {len(cases)} right;", {kind: right.count(kind) for kind in CATEGORIES})
    for case in cases:
        pair = [replies[name][case["id"]] for name in contenders]
        if any(pair[0][part] != pair[1][part] for part in ("text", "calls")):
            print(f"\n{case['id']} differs")
            for name, reply in zip(contenders, pair, strict=True):
                print(f"  {name}, {'right' if is_right(case, reply['calls']) else 'wrong'}: {json.dumps(reply)}")


if __name__ == "__main__":
    main()
