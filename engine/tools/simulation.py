"""A model plays a tool: it writes a reply from the tool's docs and a few of its real replies.

The model is asked for a call of `respond`, so every format's grammar holds a small model to valid JSON of the
right shape. The values are invented.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from engine.core.errors import ContextOverflow, Outage
from engine.core.literals import dump, encodable, literal_end, read_literal
from engine.core.messages import Call, Message, assistant
from engine.core.model import Completion, Model, Request
from engine.core.task import Binding, derive_seed
from engine.core.tools import Observation, ToolSpec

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


@dataclass(frozen=True, slots=True)
class Example:
    arguments: Any
    response: Any


class Simulator:
    """`samples` gives, by address, a value with the shape of a tool's reply, for tools without a recorded one."""

    def __init__(self, model: Model, *, seed: int = 0, samples: Mapping[tuple[str, ...], Any] | None = None) -> None:
        self._model = model
        self._seed = seed
        self._samples = samples or {}

    async def reply(
        self, binding: Binding, arguments: dict[str, Any], examples: Sequence[Example], key: str
    ) -> Observation:
        """The seed comes from the call's `key`, so equal calls get equal replies. Raises `Outage`."""
        responses = [_structured(example.response) for example in examples]
        samples = (*responses, self._samples.get(binding.address))
        sample = next((found for found in samples if found and isinstance(found, dict | list)), None)
        shape = _shape(sample, _MAX_FIELDS, _MAX_DEPTH) if sample else _ANY_SHAPE
        parameters = {"type": "object", "properties": {"response": shape}, "required": ["response"]}
        shown = [Example(example.arguments, response) for example, response in zip(examples, responses, strict=True)]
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


def _question(spec: ToolSpec, arguments: dict[str, Any], examples: Sequence[Example] = ()) -> Message:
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
