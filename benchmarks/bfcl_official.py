"""The official verdicts. `bfcl_checks.py` runs this with the Python of an environment that has bfcl-eval.

Each line of stdin has a `category`, an `id`, and the `replies` in Granite's spelling: a text, or for a multi-turn case
a list of texts for each turn. Each line of stdout has the verdict, and the prompt that the leaderboard gives Granite.
"""

import copy
import json
import sys
from contextlib import redirect_stdout
from functools import cache

from bfcl_eval.constants.enums import Language, ReturnFormat
from bfcl_eval.eval_checker import eval_runner
from bfcl_eval.eval_checker.multi_turn_eval import multi_turn_utils
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry

MODEL = "ibm-granite/granite-4.0-350m"
LANGUAGES = {"simple_java": Language.JAVA, "simple_javascript": Language.JAVASCRIPT}


@cache
def entries(category: str, worded: bool) -> dict:
    return {each["id"]: each for each in load_dataset_entry(category, include_language_specific_hint=worded)}


@cache
def truths(category: str) -> dict:
    return {each["id"]: each["ground_truth"] for each in load_ground_truth_entry(category)}


def verdict(handler, category: str, key: str, replies) -> dict:
    entry, name = copy.deepcopy(entries(category, False)[key]), MODEL.replace("/", "_")
    if "relevance" in category:
        return eval_runner._evaluate_single_relevance_entry(handler, key, replies, entry, name, category)
    given = (handler, key, replies, truths(category)[key], entry, name, category)
    if "multi_turn" not in category:
        return eval_runner._evaluate_single_ast_entry(
            *given, LANGUAGES.get(category, Language.PYTHON), ReturnFormat.PYTHON
        )
    # The checker keeps each case's objects in its module, and would go on from them when a case comes again.
    for kept in [each for each in vars(multi_turn_utils) if each.endswith("_instance")]:
        delattr(multi_turn_utils, kept)
    return eval_runner._evaluate_single_multi_turn_entry(*given)


if __name__ == "__main__":
    handler = eval_runner.get_handler(MODEL)
    for asked in map(json.loads, sys.stdin):
        category, entry = asked["category"], entries(asked["category"], True)[asked["id"]]
        try:
            with redirect_stdout(sys.stderr):
                result = verdict(handler, category, asked["id"], asked["replies"])
        except Exception as error:
            result = {"valid": False, "crash": repr(error)}
        prompt = handler._format_prompt(entry["question"][0], entry["function"]) if asked.get("prompt") else None
        print(json.dumps({"valid": result["valid"], "crash": result.get("crash"), "prompt": prompt}))
