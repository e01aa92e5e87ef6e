"""A seeded sample of BFCL's single turns, as requests to a chat endpoint, and BFCL's own checker for the replies."""

import json
import random
import sys
import types
from collections import defaultdict
from pathlib import Path

from engine.core.chat import json_schema
from engine.tasks.bfcl.source import Copy

REQUIREMENT = "bfcl-eval==2026.3.23"
CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")


def read_cases(wheel: Path, counts: dict[str, int]) -> list[dict]:
    """So many of each category."""
    cases, source = [], Copy(str(wheel))
    worded = source.wording()
    for category, count in counts.items():
        answers = [] if category == "irrelevance" else source.records(f"data/possible_answer/BFCL_v4_{category}.json")
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        for case in random.Random(0).sample(source.records(f"data/BFCL_v4_{category}.json"), count):
            worded(case["function"], category)
            cases.append(case | {"category": category, "truth": truths.get(case["id"])})
    return cases


def tools_of(case: dict) -> list[dict]:
    functions = (each | {"parameters": json_schema(each["parameters"], "string")} for each in case["function"])
    return [{"type": "function", "function": function} for function in functions]


def chat_request(case: dict, model: str, max_tokens: int) -> dict:
    asked = {"model": model, "messages": case["question"][0], "tools": tools_of(case)}
    return asked | {"temperature": 0, "max_tokens": max_tokens}


def read_reply(reply: dict) -> dict:
    """Its text, and its calls as the checker takes them. Raises ValueError if a call's arguments are not JSON."""
    message = reply["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [{function["name"]: json.loads(function["arguments"])} for function in functions]
    return {"text": message["content"] or "", "calls": calls}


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
