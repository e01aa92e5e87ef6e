"""Ask a model for queries about a set of APIs, read its drafts, and find those that repeat another.

The model is asked for a call of `submit`, so a format's grammar holds a local model to the offered APIs' names.

Two sets with a Jaccard similarity of t or more share one of the rarest |s| - ceil(t |s|) + 1 members of each. So
only those are indexed, and the phrases that most texts have lead to no comparison.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from engine.core.errors import ContextOverflow, ToolgroveError
from engine.core.literals import dump, encodable, literal_end, read_literal
from engine.core.model import Call, Completion, Message, Request, assistant
from engine.core.tools import ToolSpec, derive_seed, exactly
from engine.generation.catalog import Api
from engine.generation.sampling import Sample
from engine.models.settings import ModelSettings
from engine.tasks.suite import Case
from engine.toolbench.queries import ApiEntry, Parameter, function_name, identifier, standardize

MIN_QUERY, MAX_QUERY = 20, 500
#: A query's id has two digits for its place in the reply.
MAX_IN_REPLY = 100
_TEMPERATURE = 0.8
_TOKENS_PER_QUERY = 256
_MAX_RELEVANT = 5
_MAX_DOCS, _MAX_SETUP = 200, 4000
_MAX_PARAMETERS = 6
_SUBMIT = "submit"
_SYSTEM = (
    "You write requests that a person might send to an assistant which can call the listed web APIs. "
    "For each request, first choose the APIs that it needs, and then write it in the person's own words. "
    "Give every specific value that the calls need, and never name an API. Make each request unlike the others. "
    "Call submit once, with all of them."
)
EXAMPLE_QUERIES = (
    "I'm taking my bike to Mull on Friday. When does the first ferry leave, and how windy will it be in Oban?",
    "My parents want to visit Islay on 3 June. Find them a sailing, and tell me what two adult tickets would cost.",
)
#: A name of several words. A name of one, such as `search`, may stand in any sentence.
_JOINED = re.compile(r"_|[a-z][A-Z]")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")


@dataclass(frozen=True, slots=True)
class Reply:
    """The arguments that the model wrote, or the `problem` with them. One with an `error` is asked for again."""

    text: str = ""
    problem: str | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Draft:
    """A query, and the reason to drop it if there is one."""

    query: str
    relevant: tuple[Api, ...] = ()
    fault: str | None = None
    #: What a search calls the `relevant` APIs.
    names: tuple[str, ...] = ()


def request_for(sample: Sample, count: int, settings: ModelSettings) -> Request:
    named = _named(sample.apis)
    several = sample.group != "G1"
    apis = {
        "type": "array",
        "items": {"type": "string", "enum": list(named)},
        "minItems": 1 + several,
        "maxItems": min(len(named), _MAX_RELEVANT),
    }
    item = exactly(apis=apis, query={"type": "string", "maxLength": MAX_QUERY})
    schema = exactly(requests={"type": "array", "items": item, "minItems": count, "maxItems": count})
    return Request(
        (Message("system", _SYSTEM), _question(named, count, several, sample.case)),
        (ToolSpec(_SUBMIT, "Hand in the requests.", schema),),
        examples=(_DEMONSTRATION,),
        temperature=_TEMPERATURE if settings.temperature is None else settings.temperature,
        max_tokens=settings.max_new_tokens or _TOKENS_PER_QUERY * (count + 1),
        seed=derive_seed(settings.seed, sample.number),
        session=str(sample.number),
        calls="only",
        reasoning=settings.reasoning,
        reasoning_tokens=settings.max_reasoning_tokens,
    )


def read_completion(completion: Completion | ToolgroveError) -> Reply:
    """Whatever goes wrong is this sample's failure, and stops no other."""
    if isinstance(completion, ContextOverflow):
        return Reply(problem="the APIs' docs do not fit the model's context")
    if isinstance(completion, ToolgroveError):
        return Reply(error=str(completion))
    message = completion.message
    texts = [call.arguments for call in message.calls] or [message.content or ""]
    # A model without a grammar may make one call for each query, or write the JSON as text.
    items = [item for text in texts for item in _items(text)]
    if len(items) > MAX_IN_REPLY:
        return Reply(texts[0], f"the reply holds more than {MAX_IN_REPLY} queries")
    if items:
        return Reply(dump(items))
    return Reply(texts[0], "the reply reached its token limit" if completion.cut else "the reply holds no query")


def read_drafts(sample: Sample, reply: Reply) -> Iterator[Draft]:
    apis = _named(sample.apis)
    for item in _items(reply.text):
        query, names = (item.get("query"), item.get("apis")) if isinstance(item, dict) else (item, None)
        if not (isinstance(query, str) and isinstance(names, list) and names):
            yield Draft(encodable(str(query)), fault="it lacks its text or its APIs")
            continue
        query, names = encodable(" ".join(query.split())), list(dict.fromkeys(map(str, names)))
        relevant = tuple(apis[name] for name in names if name in apis)
        fault = None
        if len(relevant) < len(names):
            fault = "it names an invented API"
        elif sample.group != "G1" and len({api.entry.tool_name for api in relevant}) < 2:
            fault = "it needs only one tool"
        elif not MIN_QUERY <= len(query) < MAX_QUERY:
            fault = "it is too short" if len(query) < MIN_QUERY else "it is too long"
        elif any(name.lower() in query.lower() for name in apis if _JOINED.search(name)):
            fault = "it spells a function's name"
        yield Draft(query, relevant, fault, tuple(names))


def _items(text: str) -> list[Any]:
    start = re.search(r"[{\[]", text)
    try:
        value = read_literal(text[start.start() : literal_end(text, start.start())]) if start else []
    except ValueError:
        return []
    if isinstance(value, dict):
        value = [value] if "query" in value else value.get("requests")
    return value if isinstance(value, list) else []


def _named(apis: Sequence[Api]) -> dict[str, Api]:
    named: dict[str, Api] = {}
    for api in apis:
        entry = api.entry
        joined = function_name(identifier(entry.api_name), standardize(entry.tool_name), named)
        named[joined if api.place is None else entry.api_name] = api
    return named


def _question(named: dict[str, Api], count: int, several: bool, case: Case | None = None) -> Message:
    lines, tool = [], None
    for name, api in named.items():
        entry = api.entry
        if (several or api.place is None) and entry.tool_name != tool:
            tool = entry.tool_name
            lines.append(f"Tool {tool} ({entry.category_name}). {_brief(entry.tool_description)}".rstrip())
        parameters = [*(entry.required_parameters or ()), *(entry.optional_parameters or ())][:_MAX_PARAMETERS]
        takes = [p.name + (f" (such as {_brief(p.default, 40)})" if p.default else "") for p in parameters]
        about = _brief(entry.api_description) or entry.api_name
        lines.append(f"- {name}: {about}" + (f" Takes {', '.join(takes)}." if takes else ""))
    if case and case.setup:
        lines.append(f"Take names and numbers from this data: {_brief(dump(case.setup), _MAX_SETUP)}")
    if case:
        lines.append(f"An earlier request was: {_brief(case.question, MAX_QUERY)}")
    need = " Each must need APIs of at least two tools." if several else ""
    return Message("user", "\n".join([*lines, f"Write {count} request{'s' * (count > 1)} for these APIs.{need}"]))


def _brief(text: object, limit: int = _MAX_DOCS) -> str:
    return " ".join(str(text or "").split())[:limit]


def _demonstration() -> tuple[Message, ...]:
    def api(tool: str, name: str, about: str, **examples: str) -> Api:
        parameters = [Parameter(name=key, default=value) for key, value in examples.items()]
        names = {"category_name": "Travel", "tool_name": tool, "api_name": name}
        return Api(ApiEntry.model_validate(names | {"api_description": about, "required_parameters": parameters}))

    named = _named(
        [
            api("Ferries", "Sailings", "The ferries to an island on a day.", island="Arran", date="2024-05-01"),
            api("Ferries", "Fares", "The price of tickets.", island="Arran", adults="1"),
            api("Coast", "Wind", "The wind forecast for a port.", port="Troon"),
        ]
    )
    sailings, fares, wind = named
    needs = ([sailings, wind], [sailings, fares])
    requests = [{"apis": apis, "query": query} for apis, query in zip(needs, EXAMPLE_QUERIES, strict=True)]
    call = Call(_SUBMIT, dump({"requests": requests}), "example01")
    return _question(named, len(requests), False), assistant(None, call), Message("tool", "Received.", answers=call)


_DEMONSTRATION = _demonstration()


def word_pairs(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {f"{first} {second}" for first, second in pairwise(words)} or {" ".join(words)}


def near_duplicates(texts: Sequence[str], threshold: float) -> dict[int, int]:
    """For each text that is at least `threshold` like an earlier one that is kept, its index and that one's."""
    counts = Counter(pair for text in texts for pair in word_pairs(text))
    holders: dict[str, list[int]] = defaultdict(list)
    found = {}
    for index, text in enumerate(texts):
        pairs = word_pairs(text)
        needed = math.ceil(threshold * len(pairs) - 1e-9)
        rarest = sorted(pairs, key=lambda pair: (counts[pair], pair))[: len(pairs) - needed + 1]
        shared = [pair for pair in rarest if counts[pair] > 1]
        for earlier in sorted({earlier for pair in shared for earlier in holders[pair]}):
            theirs = word_pairs(texts[earlier])
            if len(pairs & theirs) / len(pairs | theirs) >= threshold:
                found[index] = earlier
                break
        else:
            for pair in shared:
                holders[pair].append(index)
    return found
