"""Replies to BFCL's cases that no model wrote: the reference answers, with or without a seeded fault."""

import copy
import json
import math
import random
from functools import cache

from engine import Call, Completion, Message, bfcl_suite
from engine.core.tools import GIVE_UP_TOOL

_ODD_VALUES = (
    None,
    "",
    " ",
    0,
    1,
    1.0,
    True,
    "true",
    [],
    {},
    ["x"],
    [1],
    {"x": 1},
    "x",
    "[1, 2]",
    "{a: 1}",
    "5L",
    "2.5f",
)


def reference(case, dice: random.Random) -> list:
    """The calls of a single-turn case, with one of the accepted values for each parameter."""
    setup, calls = case.setup, []
    schemas = {function["name"]: function["parameters"] for function in setup["function"]}
    for name, accepted in (pair for answer in setup.get("ground_truth", ()) for pair in answer.items()):
        schema = schemas.get(name, {})
        values = _chosen(accepted, dice, schema.get("required", ()))
        if setup["language"] != "python":
            kinds = {key: each["type"] for key, each in schema.get("properties", {}).items()}
            values = {key: _spelt(value, kinds.get(key), setup["language"], dice) for key, value in values.items()}
        calls.append([name, values])
    if setup["category"] == "live_relevance":
        calls.append([setup["function"][0]["name"], {}])
    return calls


def _chosen(accepted: dict, dice: random.Random, required=()) -> dict:
    def plain(value):
        if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
            return _chosen(value, dice)
        return list(map(plain, value)) if isinstance(value, list) else value

    options = {key: [v for v in values if v != "" or key not in required] or [""] for key, values in accepted.items()}
    return {key: plain(value) for key, values in options.items() if (value := dice.choice(values)) != ""}


def _spelt(value, kind: str | None, language: str, dice: random.Random) -> str:
    if isinstance(value, str):
        return value
    if language == "java" and isinstance(value, list):
        items = [json.dumps(each) for each in value]
        if kind == "Array":
            return f"new Object[]{{{', '.join(items)}}}"
        added = " ".join(f"add({each});" for each in items)
        return dice.choice(
            [f"new ArrayList<>(Arrays.asList({', '.join(items)}))", f"new ArrayList<>() {{{{ {added} }}}}"]
        )
    if language == "java" and isinstance(value, dict):
        puts = " ".join(f"put({json.dumps(key)}, {json.dumps(each)});" for key, each in value.items())
        return f"new HashMap<String, Object>() {{{{ {puts} }}}}"
    text = json.dumps(value) + {"long": "L", "Bigint": "n"}.get(kind, "")
    return text.replace('"', dice.choice("\"'")) if language == "javascript" else text


def faulty(calls: list, names: list[str], dice: random.Random) -> list:
    """The calls with one seeded change. Some changes, such as another letter case, leave them right."""
    calls = copy.deepcopy(calls)
    if not calls:
        return [[dice.choice(names or ["unknown"]), {}]]
    call, roll = dice.choice(calls), dice.randrange(16)
    key = dice.choice(list(call[1]) or ["extra"])
    if roll == 0:
        calls.remove(call)
    elif roll == 1:
        calls.append(call)
    elif roll == 2:
        dice.shuffle(calls)
    elif roll == 3:
        call[0] = dice.choice([*names, call[0].upper()])
    elif roll == 4:
        call[1].pop(key, None)
    elif roll == 5:
        call[1]["extra"] = 1
    else:
        call[1][key] = _changed(call[1].get(key), dice)
    return calls


def _changed(value, dice: random.Random):
    if dice.random() < 0.2 or value in (None, [], {}):
        return dice.choice(_ODD_VALUES)
    if isinstance(value, str):
        cut = dice.randrange(len(value) + 1)
        others = [value.upper(), value.replace(" ", "_"), f"'{value}'", f" {value}.", value[:cut] + value[cut + 1 :]]
        return dice.choice([*others, value[:cut] + dice.choice(", x'\"[]:") + value[cut:], [value]])
    if isinstance(value, bool):
        return dice.choice([not value, int(value), str(value)])
    if isinstance(value, int | float):
        return dice.choice([value + 1, float(value), int(value), str(value)])
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = copy.copy(value)
    if dice.random() < 0.7:
        changed[key] = _changed(value[key], dice)
    else:
        del changed[key]
    return changed if isinstance(value, dict) or dice.random() < 0.8 else value[::-1]


def reference_turns(suite, case) -> list[list]:
    """The calls of each turn of a multi-turn case, with every argument named."""
    world = suite.environment(case)
    return [[list(world.reference_call(text)) for text in turn] for turn in case.setup["ground_truth"]]


@cache
def _solutions(data: str, category: str) -> dict:
    suite = bfcl_suite(data, category)
    return {case.id: (case, reference_turns(suite, case)) for case in suite.cases()}


#: For each class, a call that changes its state whatever that is, with any login that it needs.
WRONG_WRITES = {
    "GorillaFileSystem": [["mkdir", {"dir_name": "wrong"}]],
    "MessageAPI": [["add_contact", {"user_name": "Wrong"}]],
    "VehicleControlAPI": [
        ["adjustClimateControl", {"temperature": 3.25}],
        ["set_navigation", {"destination": "Wrong"}],
    ],
    "TradingBot": [["add_to_watchlist", {"stock": "ZETA"}], ["trading_logout", {}], ["fund_account", {"amount": 7.0}]],
    "TravelAPI": [
        [
            "authenticate_travel",
            dict.fromkeys(
                ("client_id", "client_secret", "refresh_token", "grant_type", "user_first_name", "user_last_name"),
                "wrong",
            ),
        ]
    ],
}


class Solver:
    """Makes the reference calls, one in each reply unless a turn's 20 replies are too few for that.

    With `detour`, each turn first writes wrongly and gives up.
    """

    def __init__(self, data: str, category: str, detour: bool) -> None:
        self._solutions, self._detour = _solutions(data, category), detour

    async def complete(self, request) -> Completion:
        case, turns = self._solutions[request.session]
        steps = [message for message in request.messages[request.turn_starts[-1] :] if message.role == "assistant"]
        turn = turns[len(request.turn_starts) - 1]
        size = math.ceil(len(turn) / 20)
        calls = turn[len(steps) * size : (len(steps) + 1) * size]
        if self._detour and not request.retry:
            wrong = [call for kind in case.setup["involved_classes"] for call in WRONG_WRITES.get(kind, ())]
            calls = [[GIVE_UP_TOOL, {}]] if steps else wrong
        elif self._detour and steps and steps[0].content == "wrong":
            calls = [[GIVE_UP_TOOL, {}]]
        thought = "wrong" if self._detour and not request.retry else None if calls else "Done."
        return Completion(
            Message("assistant", thought, tuple(Call(name, json.dumps(values)) for name, values in calls))
        )
