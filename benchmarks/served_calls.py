"""Does a model lose anything behind `toolgrove serve`? Greedy replies to BFCL cases, against plain `generate`.

    pip download --no-deps bfcl-eval==2026.3.23
    python benchmarks/served_calls.py bfcl_eval-2026.3.23-py3-none-any.whl FOLDER [flags of serve]

Both get the same messages and tools, and BFCL's own checker marks both. Each contender's replies are kept in FOLDER,
so a rerun makes only those that are missing.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import types
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.contenders.loop import MAX_TOKENS, Loop, calls_in, prose_in
from engine.core.chat import json_schema
from engine.tasks.bfcl.source import Copy

CATEGORIES = {"simple_python": 50, "multiple": 50, "parallel": 50, "parallel_multiple": 50, "irrelevance": 100}
IN_FLIGHT = 8


def read_cases(wheel: Path) -> list[dict]:
    """A seeded sample of each category."""
    cases, source = [], Copy(str(wheel))
    worded = source.wording()
    for category, count in CATEGORIES.items():
        answers = [] if category == "irrelevance" else source.records(f"data/possible_answer/BFCL_v4_{category}.json")
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        for case in random.Random(0).sample(source.records(f"data/BFCL_v4_{category}.json"), count):
            worded(case["function"], category)
            cases.append(case | {"category": category, "truth": truths.get(case["id"])})
    return cases


def tools_of(case: dict) -> list[dict]:
    functions = (each | {"parameters": json_schema(each["parameters"], "string")} for each in case["function"])
    return [{"type": "function", "function": function} for function in functions]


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
    command = [sys.executable, "-m", "engine", "serve", "--port", "0", "--model_path", model_path, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            url = next(found[0] for line in child.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))

            def ask(case: dict) -> dict:
                body = {"model": model_path, "messages": case["question"][0], "tools": tools_of(case)}
                body |= {"temperature": 0, "max_tokens": MAX_TOKENS}
                reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
                message = reply.json()["choices"][0]["message"]
                functions = [call["function"] for call in message.get("tool_calls") or ()]
                calls = [{function["name"]: json.loads(function["arguments"])} for function in functions]
                return {"text": message["content"] or "", "calls": calls}

            with ThreadPoolExecutor(IN_FLIGHT) as pool:
                return {case["id"]: reply for case, reply in zip(cases, pool.map(ask, cases), strict=True)}
        finally:
            child.terminate()


def checker(wheel: Path):
    """BFCL's `ast_checker`. Its table of models needs every vendor's SDK, and is read only for how names are spelt."""
    sys.path.append(str(wheel))
    table = types.ModuleType("bfcl_eval.constants.model_config")
    table.MODEL_CONFIG_MAPPING = defaultdict(lambda: types.SimpleNamespace(underscore_to_dot=False))
    sys.modules[table.__name__] = table
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def is_right(case: dict, calls: list[dict]) -> bool:
        if case["truth"] is None:
            return not calls
        return ast_checker(case["function"], calls, case["truth"], Language.PYTHON, case["category"], "model")["valid"]

    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model_path", default="ibm-granite/granite-4.0-350m")
    arguments, flags = parser.parse_known_args()
    cases, is_right = read_cases(arguments.wheel), checker(arguments.wheel)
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
