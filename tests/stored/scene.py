"""The tools, model and settings that the samples were made with. A stored run knows them by their names."""

import engine
from engine.core.tools import Binding, Effect, ToolSpec
from engine.tools.recording import Key
from tests.support.scripted import answer, call, reply

QUERIES = [
    {"query_id": "tide", "query": "When is high tide in Tromsø?", "expected": "noon"},
    {"query_id": "berth", "query": "Book a berth in Oban.", "expected": "berth 7"},
]
DEPTH = Binding(
    ToolSpec("depth", "The depth of a port.", {"type": "object", "properties": {}}, Effect.READ),
    "openapi",
    ("charts", "GET", "/depth"),
)
DEPTH_CALL = Key(DEPTH.source, DEPTH.address, {"port": "Oban"})
GENERATION = {"groups": "G1", "num_samples": 1, "hold_out": 0, "max_apis": 2, "local": True}


class Harbour(engine.Tool):
    @engine.observation
    def tide(self, port: str) -> str:
        """The time of high tide."""
        raise AssertionError("a stored reply must serve this call")

    @engine.action(irreversible=True)
    def book(self, port: str) -> str:
        """Book a berth."""
        raise AssertionError("a stored reply must serve this call")


class Pilot:
    """Makes one call, and answers with its result."""

    async def complete(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return answer(last.content.split('"')[-2])
        return reply(call("book", port="Oban") if "berth" in last.content else call("tide", port="Tromsø"))


def infer(folder, **settings):
    return engine.infer(
        QUERIES, tools=[Harbour], backbone_model=Pilot, output_answer_file=folder, local=True, **settings
    )
