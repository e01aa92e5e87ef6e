"""A strategy, a format, a tool source and a scorer, each one class outside the engine.

toolgrove infer --question "How far is Oban?" --model_path ibm-granite/granite-4.0-350m --local \\
    --method examples/extensions.py:BreadthFirst --sources examples/extensions.py:Distances
"""

import json

from engine import Call, Completion, Format, Message, ToolSpec


class BreadthFirst:
    """Tries two steps from every open node of one level before it goes down to the next."""

    async def explore(self, search):
        level = [search.root]
        while level:
            for node in level:
                for _ in range(2):
                    if search.is_open(node) and (await search.expand(node)).end == "answer":
                        return
            level = [child for node in level for child in node.children if search.is_open(child)]


class Lines(Format):
    """Each turn is one line. A call is `CALL name {arguments}`, and any other reply is the answer."""

    stop = ("\n",)

    def render(self, request):
        tools = [f"tool: {json.dumps(tool.schema())}" for tool in request.tools]
        turns = [f"{turn.role}: {self.supervise(turn)}" for turn in request.turns()]
        return "\n".join([*tools, *turns, "assistant: "])

    def supervise(self, reply, previous=None):
        calls = [f"CALL {call.name} {json.dumps(call.values_or_empty())}" for call in reply.calls]
        return " ".join(calls or (reply.content or "").split())

    def parse(self, text, tools=()):
        if not text.startswith("CALL "):
            return Completion(Message("assistant", text))
        name, _, arguments = text.removeprefix("CALL ").partition(" ")
        return Completion(Message("assistant", None, (Call(name, arguments),)))


class Distances:
    """One tool for each port of a table."""

    def __init__(self):
        self.miles = {"oban": 92, "brest": 410}

    def tools(self):
        nothing = {"type": "object", "properties": {}}
        return [ToolSpec(f"miles_to_{port}", f"How far {port.title()} is.", nothing, "read") for port in self.miles]

    def call(self, name, arguments):
        return self.miles[name.removeprefix("miles_to_")]


class Grounded:
    """An answer counts only if it repeats what a tool said on its path."""

    def score(self, case, trajectory, state):
        said = [message.content for node in trajectory.main_path()[:-1] for message in node.messages if message.answers]
        if any(text in (trajectory.final_answer or "") for text in said):
            return 1
        return 0, "No tool gave this answer."
