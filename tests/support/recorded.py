"""Run a search again on the replies and tool results that an answer file recorded."""

import json
import re
from collections import namedtuple
from unittest.mock import patch

from engine import Call, Completion, Message
from engine.core.task import Task
from engine.core.tools import FINISH, Code, Observation, ToolSpec
from engine.search import strategies
from tests.support.scripted import Script
from tests.support.searching import run_search

# These two were made with a back-up distance of 2 at the depth limit.
OLDER_RULE = {"G1_answer/57", "G1_answer/69"}

Rebuilt = namedtuple("Rebuilt", "recorded built search exchanges")


def current_fields(entry):
    """One sample has an older version's unused ranking fields, and StableToolBench leaves out a null content."""
    if "matching_time" in entry:
        del entry["matching_time"]
        entry["Elo"] = 1000.0
    return {"content": None} | entry if "function_call" in entry else entry


def flatten(node):
    yield node
    for child in node.get("children", ()):
        yield from flatten(child)


class Recording:
    """The replies and tool results of an answer file, in the order they were made."""

    def __init__(self, recorded):
        self.tools = [ToolSpec(**f) for f in recorded["answer_generation"]["function"][:-1]]
        self.replies, self.results = [], []
        if "tree" in recorded:
            nodes = list(flatten(recorded["tree"]["tree"]))[1:]
            ends = [bool(node["expand_num"]) for node in nodes]
        else:
            # A chain does not say whether a thought came with the next call; its histories do.
            nodes = recorded["trys"][0]["chain"]
            last = (recorded["answer_generation"]["train_messages"] or [[]])[-1]
            alone = {m["content"] for m in last if m["role"] == "assistant" and "function_call" not in m}
            ends = [node["node_type"] == "Action Input" or node["description"] in alone for node in nodes]
        content, calls, name = None, [], None
        for node, end in zip(nodes, ends, strict=True):
            if node["node_type"] == "Thought":
                content = node["description"]
            elif node["node_type"] == "Action":
                name = node["description"]
            else:
                calls.append(Call(name, node["description"]))
                if name != FINISH and node["observation_code"] != Code.UNKNOWN_TOOL:
                    self.results.append((name, Observation(node["observation"], Code(node["observation_code"]))))
            if end:
                self.replies.append(Completion(Message("assistant", content, tuple(calls))))
                content, calls = None, []

    async def call(self, name, arguments, after=()):
        expected, result = self.results.pop(0)
        assert name == expected
        return result


def rebuild(path, pack, method="DFS_woFilter_w2"):
    recorded = json.loads(path.read_text(), object_hook=current_fields)
    generation = recorded["answer_generation"]
    system = (generation.get("train_messages") or [[{"content": ""}]])[0][0]["content"]
    overview = re.split(r"(?m)^(?=1\.\w+: )", system)[-1]
    recording = Recording(recorded)
    model = Script(*recording.replies)
    pack = pack.model_copy(update={"finish": generation["function"][-1]["description"]})
    task = Task(path.name.partition("_")[0], generation["query"], (), overview)
    distance = 2 if "/".join([path.parent.name, task.id]) in OLDER_RULE else strategies.DEAD_END_DISTANCE
    with patch.object(strategies, "DEAD_END_DISTANCE", distance):
        search, _, built = run_search(model, method, environment=recording, task=task, pack=pack, compat=True)
    assert not model.replies and not recording.results
    return Rebuilt(recorded, built, search, list(zip(model.requests, recording.replies, strict=True)))
