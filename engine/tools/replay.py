"""Where a call's reply comes from: a recording, the tool itself, or a model that plays the tool.

The model is asked for a call of `respond`, so every format's grammar holds a small model to valid JSON of the
right shape. The values are invented.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from engine.core.errors import ContextOverflow, Outage, ToolgroveError, redact
from engine.core.literals import dump, encodable, literal_end, read_literal
from engine.core.model import Call, Completion, Message, Model, Request, assistant
from engine.core.tools import Binding, Code, Observation, ToolSpec, derive_seed
from engine.tools.recording import Key, Recording

MAX_EXAMPLES = 3
MAX_TOKENS = 768
TRIES = 3
_MAX_REASONING_TOKENS = 4096
_TEMPERATURE = 0.3
_MAX_FIELDS = 24
_MAX_ITEMS = 3
_MAX_DEPTH = 5
_MAX_DOCS = 2400
_MAX_EXAMPLE = 800
_RESPOND = "respond"
_SYSTEM = (
    "You play a web API. You are given its documentation and one request. Call respond once, with the data that the "
    "real API would return for that request. Invent specific, plausible values that fit the request. Keep it short."
)
_TYPES = {bool: "boolean", int: "integer", float: "number"}
_MAX_TEXT = 160
# Without bounds, a small model repeats keys until its tokens run out.
_PLAIN = {"type": ["string", "number", "boolean"], "maxLength": _MAX_TEXT}
_ROW = {"type": ["object", "string"], "maxProperties": 6, "additionalProperties": _PLAIN}
_ROWS = {"type": "array", "maxItems": _MAX_ITEMS, "items": _ROW}
_ANY_SHAPE = {"type": "object", "maxProperties": 6, "additionalProperties": {"anyOf": [_PLAIN, _ROW, _ROWS]}}
Live = Callable[[], Awaitable[Observation]]
_MAX_SHOWN = 200
# Some of a tool's recorded replies are errors, or were cut short.
_CANDIDATES = 4 * MAX_EXAMPLES


@dataclass(frozen=True, slots=True)
class SampleReply:
    arguments: Any
    response: Any


class Simulator:
    """`samples` gives, by address, a value with the shape of a tool's reply, for tools without a recorded one."""

    def __init__(self, model: Model, *, seed: int = 0, samples: Mapping[tuple[str, ...], Any] | None = None) -> None:
        self._model = model
        self._seed = seed
        self._samples = samples or {}

    async def reply(
        self, binding: Binding, arguments: dict[str, Any], examples: Sequence[SampleReply], key: str
    ) -> Observation:
        """The seed comes from the call's `key`, so equal calls get equal replies. Raises `Outage`."""
        responses = [_structured(example.response) for example in examples]
        samples = (*responses, self._samples.get(binding.address))
        sample = next((found for found in samples if found and isinstance(found, dict | list)), None)
        shape = _shape(sample, _MAX_FIELDS, _MAX_DEPTH) if sample else _ANY_SHAPE
        parameters = {"type": "object", "properties": {"response": shape}, "required": ["response"]}
        shown = [
            SampleReply(example.arguments, response) for example, response in zip(examples, responses, strict=True)
        ]
        messages = (Message("system", _SYSTEM), _question(binding.spec, arguments, shown))
        for attempt in range(TRIES):
            request = Request(
                messages,
                (ToolSpec(_RESPOND, "Send the API's reply.", parameters),),
                examples=(_DEMONSTRATION,),
                temperature=_TEMPERATURE * (attempt + 1),
                max_tokens=MAX_TOKENS,
                seed=derive_seed(self._seed, key, attempt),
                # Sixteen sessions spread over the replicas, and take few cache slots from the searches.
                session=f"simulate {key[0]}",
                calls="only",
                reasoning_tokens=_MAX_REASONING_TOKENS,
            )
            try:
                response = _response_in(await self._model.complete(request))
            except ContextOverflow:
                raise Outage(f"the docs of {binding.spec.name} do not fit the simulator's context") from None
            if response:
                return Observation(encodable(dump({"error": "", "response": response})), simulated=True)
        raise Outage(f"the simulator wrote no usable reply for {binding.spec.name} in {TRIES} tries")


def _question(spec: ToolSpec, arguments: dict[str, Any], examples: Sequence[SampleReply] = ()) -> Message:
    parameters = [
        f"- {name}: {schema.get('description') or schema.get('type', 'any')}"
        for name, schema in spec.parameters.get("properties", {}).items()
        if isinstance(schema, dict)
    ]
    lines = ["\n".join([f"API: {spec.name}", spec.description, *parameters])[:_MAX_DOCS]]
    for example in examples:
        lines.append(f"To {dump(example.arguments)[:_MAX_EXAMPLE]} it replied {dump(example.response)[:_MAX_EXAMPLE]}")
    return Message("user", "\n".join([*lines, f"Request: {dump(arguments)[:_MAX_DOCS]}"]))


def _demonstration() -> tuple[Message, ...]:
    island = {"island": {"description": "Where to sail."}}
    spec = ToolSpec("next_ferry", "The next ferry to an island.", {"properties": island})
    reply = {"island": "Mull", "leaves": "14:20", "vessel": "Loch Frisa", "fare": 4.7, "seats_left": 38}
    call = Call(_RESPOND, dump({"response": reply}), "example01")
    return _question(spec, {"island": "Mull"}), assistant(None, call), Message("tool", "Sent.", answers=call)


_DEMONSTRATION = _demonstration()


def _structured(response: Any) -> Any:
    """ToolBench holds many replies as the text of a Python value."""
    with suppress(ValueError):
        return read_literal(response) if isinstance(response, str) else response
    return response


def _shape(sample: Any, fields: int, depth: int) -> dict[str, Any]:
    """A schema with the sample's keys and types, and few enough values to fit in a reply."""
    if isinstance(sample, dict) and sample and depth:
        kept = dict(islice(sample.items(), fields))
        nested = sum(isinstance(item, dict | list) for item in kept.values())
        share = 1 + (fields - len(kept)) // max(nested, 1)
        properties = {name: _shape(item, share, depth - 1) for name, item in kept.items()}
        return {"type": "object", "properties": properties, "required": list(kept), "additionalProperties": False}
    if isinstance(sample, list) and depth:
        items = _shape(sample[0] if sample else "", max(fields // 2, 1), depth - 1)
        most = min(_MAX_ITEMS, max(fields // len(items.get("required", [0])), 1))
        return {"type": "array", "items": items, "minItems": min(len(sample), 1), "maxItems": most}
    return {"type": _TYPES[type(sample)]} if type(sample) in _TYPES else {"type": "string", "maxLength": _MAX_TEXT}


def _response_in(completion: Completion) -> Any:
    """A model without a grammar may leave out the wrapper, or write the JSON as text."""
    message = completion.message
    value: Any
    try:
        if message.calls:
            value = message.calls[0].values()
        else:
            text = message.content or ""
            start = min(index for index in (text.find("{"), text.find("[")) if index >= 0)
            value = None if completion.problem else read_literal(text[start : literal_end(text, start)])
    except ValueError:
        return None
    wrapped = isinstance(value, dict) and value.keys() - {"error"} == {"response"}
    return _structured(value["response"]) if wrapped else value


class Miss(ToolgroveError):
    """The recording has no reply for a call, and nothing else may give one."""


@dataclass(eq=False)
class Replies:
    """One for each process. `replay` and `record` may be the same recording."""

    replay: Recording | None = None
    record: Recording | None = None
    simulator: Simulator | None = None
    secrets: Sequence[str] = ()
    examples: dict[str, list[SampleReply]] = field(default_factory=dict)

    def tape(self, query: str) -> "Tape":
        """`query` tells this search from the others in the recording."""
        return Tape(self, query)

    async def find(
        self, key: Key, binding: Binding, visit: tuple[str, int] | None = None, *, documented: bool = True
    ) -> Observation | None:
        spec = binding.spec
        arguments = key, spec.name, visit, spec.description if documented else None
        return await asyncio.to_thread(self.replay.find, *arguments) if self.replay else None

    async def simulate(self, key: Key, binding: Binding) -> Observation:
        """Raises `Miss` if there is no simulator."""
        if not self.simulator:
            call = f"{binding.spec.name} {dump(key.arguments)[:_MAX_SHOWN]}"
            after = f" after these {len(key.writes)} write(s)" if key.writes else ""
            raise Miss(f"the recording has no reply to {call}{after}; record it, or add --simulate")
        if self.replay and key.tool not in self.examples:
            entries = await asyncio.to_thread(self.replay.examples, key, binding.spec.name, _CANDIDATES)
            read = [(entry.arguments, reply_in(entry.text)) for entry in entries]
            good = [SampleReply(given, r["response"]) for given, r in read if r.get("response") and not r.get("error")]
            self.examples[key.tool] = good[:MAX_EXAMPLES]
        return await self.simulator.reply(binding, key.arguments, self.examples.get(key.tool, ()), key.call)

    def redacted(self, reply: Observation) -> Observation:
        return replace(reply, text=redact(reply.text, self.secrets))

    async def keep(self, key: Key, reply: Observation, visit: tuple[str, int] | None = None) -> None:
        """A failure may pass, so it is kept only for the visit that met it."""

        def write(recording: Recording) -> None:
            if succeeded(reply):
                recording.add(key, reply, self.secrets)
            if visit:
                recording.add_visit(key, visit, reply, self.secrets)

        if self.record:
            await asyncio.to_thread(write, self.record)


@dataclass(eq=False)
class Tape:
    """The calls of one search. It counts repeats, so a tool that fails and then works, or tells the time, replays."""

    replies: Replies
    query: str
    made: Counter[str] = field(default_factory=Counter)

    async def call(
        self, binding: Binding, arguments: dict[str, Any], *, writes: Sequence[Any] = (), live: Live | None = None
    ) -> Observation:
        """`writes` is JSON data for the writes before this call on its path. Without `live`, no tool is called."""
        key = Key(binding.source, binding.address, arguments, writes)
        visit = (self.query, self.made[key.call])
        self.made[key.call] += 1
        reply = await self.replies.find(key, binding, visit)
        reply = reply or await (live() if live else self.replies.simulate(key, binding))
        await self.replies.keep(key, reply, visit)
        return reply


def reply_in(text: str) -> dict[str, Any]:
    """An observation's `{error, response}`, or an empty object if it was cut short."""
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return reply if isinstance(reply, dict) else {}


def succeeded(reply: Observation) -> bool:
    """The code alone does not tell: ToolBench gives some failures the code of a success."""
    return reply.code == Code.OK and not reply_in(reply.text).get("error")
