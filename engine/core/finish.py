"""The `Finish` call, which ends an attempt with an answer or by giving up.

A tree records every ending as this call, also where the model wrote plain text or called `give_up`.
"""

import re
from dataclasses import replace
from typing import Any

from engine.core.literals import dump
from engine.core.messages import Call, Message
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, GIVE_UP_TOOL, Code, Observation

# These two texts are part of the answer file format.
_ANSWERED = Observation('{"response":"successfully giving the final answer."}', Code.ANSWER)
_GAVE_UP = Observation('{"response":"chose to give up and restart"}', Code.GAVE_UP)

_RETURN_TYPE = re.compile(r'"return_type"\s*:\s*"(\w+)"')
_FINAL_ANSWER = re.compile(r'"final_answer"\s*:\s*"(.*)', re.DOTALL)


def answering(text: str) -> Call:
    return Call(FINISH, dump({"return_type": GIVE_ANSWER, "final_answer": text}))


def giving_up() -> Call:
    return Call(FINISH, dump({"return_type": GIVE_UP}))


def without_finish(reply: Message) -> Message:
    """A reply that is one accepted `Finish` call, as a model's own protocol writes it. Any other stays as it is."""
    if [call.name for call in reply.calls] != [FINISH]:
        return reply
    (call,) = reply.calls
    code = finish(call, salvage=not call.values_or_empty()).code
    if code == Code.ANSWER:
        return replace(reply, content=final_answer(call), calls=())
    return replace(reply, calls=(Call(GIVE_UP_TOOL, id=call.id),)) if code == Code.GAVE_UP else reply


def finish(call: Call, *, salvage: bool = False) -> Observation:
    fields = _salvage(call.arguments) if salvage else call.values()
    if fields.get("return_type") == GIVE_UP:
        return _GAVE_UP
    if fields.get("return_type") != GIVE_ANSWER:
        return Observation.failure(f"return_type must be {GIVE_ANSWER} or {GIVE_UP}.", Code.BAD_INPUT)
    if fields.get("final_answer") is None:
        return Observation.failure(f"{GIVE_ANSWER} needs final_answer.", Code.BAD_INPUT)
    return _ANSWERED


def final_answer(call: Call) -> str:
    """The text of an accepted answer."""
    answer = (call.values_or_empty() or _salvage(call.arguments))["final_answer"]
    return answer if isinstance(answer, str) else dump(answer)


def partial_answer(call: Call) -> bool:
    """Whether a call that was cut short still holds an answer worth keeping."""
    return call.name == FINISH and bool(call.values_or_empty().get("final_answer"))


def _salvage(text: str) -> dict[str, Any]:
    kind, answer = _RETURN_TYPE.search(text), _FINAL_ANSWER.search(text)
    return {
        "return_type": kind and kind[1],
        "final_answer": answer and answer[1].rstrip().removesuffix("}").rstrip().removesuffix('"'),
    }
