"""Scripted writers of queries. Ray's workers load this file by its path."""

import json
import random

from engine import Call, Completion, Message


def offered(request):
    return request.tools[0].parameters["properties"]["requests"]["items"]["properties"]["apis"]["items"]["enum"]


def submitted(*requests):
    return Completion(Message("assistant", None, (Call("submit", json.dumps({"requests": requests})),)))


class Author:
    """Writes two unlike queries, each needing every offered API."""

    def __init__(self):
        self.asked = 0

    async def complete(self, request):
        self.asked += 1
        dice = random.Random(request.seed)
        texts = (" ".join(f"w{dice.randrange(10**6)}" for _ in range(8)) for _ in range(2))
        return submitted(*({"apis": offered(request), "query": text} for text in texts))


def tool_directory(root, categories=6, tools=5, apis=4):
    for c in range(categories):
        (root / f"Kind_{c}").mkdir(parents=True)
        for t in range(tools):
            parameters = [{"name": "port", "type": "STRING", "default": "Oban"}]
            listed = [{"name": f"Get {a}", "method": "GET", "required_parameters": parameters} for a in range(apis)]
            tool = {"tool_name": f"Tool {c} {t}", "tool_description": "Ports.", "api_list": listed}
            (root / f"Kind_{c}/tool_{c}_{t}.json").write_text(json.dumps(tool))
    return root
