"""Each category of BFCL as a suite."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.core.chat import json_schema
from engine.core.errors import InputError, expecting
from engine.core.literals import Json, dump
from engine.core.options import Place
from engine.core.plugins import digest_all
from engine.core.task import UserTurn
from engine.core.tools import ToolSpec
from engine.tasks.bfcl.languages import JAVA, JAVASCRIPT, PYTHON
from engine.tasks.bfcl.scorers import Leaderboard
from engine.tasks.bfcl.source import Copy
from engine.tasks.bfcl.world import CLASSES, FILLER, World
from engine.tasks.suite import Case, Suite

SIMPLE = ("simple_python", "simple_java", "simple_javascript")
NON_LIVE = (*SIMPLE, "multiple", "parallel", "parallel_multiple")
LIVE = ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple")
IRRELEVANCE, RELEVANCE = ("irrelevance", "live_irrelevance"), ("live_relevance",)
MULTI_TURN = ("multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context")
CATEGORIES = (*NON_LIVE, *LIVE, *IRRELEVANCE, *RELEVANCE, *MULTI_TURN)
_LANGUAGES = {"simple_java": JAVA, "simple_javascript": JAVASCRIPT}
_CODE = "eval_checker/multi_turn_eval/func_source_code"
_NEW_FUNCTIONS = ("constants/default_prompts.py", "DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC")
#: The leaderboard cuts no result and no prompt, and lets a reply hold any number of calls.
_ROOM = {"max_observation_length": 1 << 20, "full_context": True, "max_parallel_calls": 64, "max_new_tokens": 1024}
#: It ends a turn after the 21st reply with calls, and runs a call whatever its arguments are.
_MULTI_TURN = {"max_turn_steps": 21, "check_arguments": False, "max_query_count": 1000}
_MAX_DEPTH = 200
_KINDS: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}


@dataclass(frozen=True, slots=True)
class BareSpec(ToolSpec):
    """A chat template gets it as the leaderboard writes it for open weights, without OpenAI's wrapper."""

    def wrapped(self) -> dict[str, Any]:
        return self.schema()


def bfcl_suite(data: Place, category: str, *, as_published: bool = False) -> Suite:
    """One category of the copy of BFCL at `data`. It has no train split. Raises `InputError`.

    Functions are offered as JSON Schema. With `as_published` they are BFCL's own JSON, and no call is repaired.
    """
    if category not in CATEGORIES:
        raise InputError(f"BFCL has no category {category!r} that can run here; use {', '.join(CATEGORIES)}")
    source = Copy(os.path.abspath(os.path.expanduser(data)))
    stems = (*CLASSES.values(), FILLER)
    code = {stem: source.text(f"{_CODE}/{stem}.py") for stem in stems} if category in MULTI_TURN else None
    unchecked = {"grammar": False, "check_arguments": False} if as_published else {}
    return Suite(
        name=category,
        draw=partial(_draw, source, category, as_published),
        environment=partial(_world, code) if code else None,
        scorer=Leaderboard(code),
        size=len(source.records(f"data/BFCL_v4_{category}.json")),
        depth=_MAX_DEPTH,
        defaults=_ROOM | (_MULTI_TURN if code else {"max_turn_steps": 1}) | unchecked,
    )


def _world(code: Mapping[str, str], case: Case) -> World:
    return World(code, case.setup)


def _draw(source: Copy, category: str, as_published: bool, dice: object, split: str) -> Iterator[Case]:
    if split != "test":
        raise InputError("BFCL is a test set, and has no train split")
    name = f"BFCL_v4_{category}.json"
    questions = source.records(f"data/{name}")
    answers = [] if "relevance" in category else source.records(f"data/possible_answer/{name}")
    worded, multi_turn = source.wording(), category in MULTI_TURN

    def specs(functions: list[Json]) -> list[ToolSpec]:
        return [_spec(function, as_published) for function in worded(copy.deepcopy(functions), category)]

    docs = {
        kind: specs(source.records(f"data/multi_turn_func_doc/{CLASSES[kind]}.json")) for kind in CLASSES if multi_turn
    }
    announcement = source.constant(*_NEW_FUNCTIONS) if multi_turn else ""
    # A run knows a suite by its first case, so that has a digest of them all.
    shared = {"category": category, "data": digest_all(map(dump, (questions, answers)))}
    with expecting(f"{source.path}: {name}", "BFCL v4"):
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        for record in questions:
            setup = shared | ({"ground_truth": truths[record["id"]]} if answers else {})
            if multi_turn:
                yield _conversation(record, setup, docs, announcement)
            else:
                setup |= {"function": record["function"], "language": _LANGUAGES.get(category, PYTHON)}
                yield Case(
                    id=record["id"], messages=record["question"][0], tools=specs(record["function"]), setup=setup
                )


def _conversation(record: Json, setup: Json, docs: Mapping[str, list[ToolSpec]], announcement: str) -> Case:
    """A function that a later turn brings is listed last, as on the leaderboard."""
    missed, (first, *later) = record.get("missed_function", {}), record["question"]
    offered = {spec.name: spec for kind in record["involved_classes"] for spec in docs[kind]}
    turns = []
    for number, messages in enumerate(later, 1):
        brought = [name for name in missed.get(str(number), ()) if name in offered]
        offered |= {name: offered.pop(name) for name in brought}
        turns.append(UserTurn("\n".join(message["content"] for message in messages) or announcement, brought))
    world = {name: record[name] for name in ("involved_classes", "initial_config")} | {
        FILLER: FILLER in setup["category"]
    }
    return Case(id=record["id"], messages=first, turns=turns, tools=list(offered.values()), setup=setup | world)


def _spec(function: Json, as_published: bool) -> ToolSpec:
    if as_published:
        return BareSpec(function["name"], function["description"], function["parameters"])
    return ToolSpec(function["name"], function["description"], _mended(json_schema(function["parameters"], "string")))


def _mended(schema: Json) -> Json:
    """Some of BFCL's schemas allow no value at all, or less than they mean to. A grammar would hold a model to that."""
    schema = dict(schema)
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _mended(each) for name, each in schema["properties"].items()}
    if schema.get("type") == "array" and "enum" in schema:
        schema["items"] = {"enum": schema.pop("enum")} | schema.get("items", {})
    if isinstance(schema.get("items"), dict):
        schema["items"] = _mended(schema["items"])
    kind = _KINDS.get(schema.get("type", ""), object)
    if not all(isinstance(value, kind) for value in schema.get("enum", ())):
        schema["description"] = f"{schema.get('description', '')} {dump(schema.pop('enum'))}".strip()
    return schema
