"""A scripted model whose score depends on the settings. Ray's workers load this file by its path."""

import os
from pathlib import Path

from engine import Call, Completion, Message, observation
from engine.core.model import Usage

__all__ = ["ping"]


@observation
def ping() -> str:
    """Check the line."""
    return "pong"


def note(*words):
    with Path(os.environ["SWEEP_LOG"]).open("a") as log:
        print(*words, file=log)


class Guesser:
    """Query n is solved at a temperature of n % 10 tenths or more. It spends `max_tokens`, and an outage is 0.3."""

    def __init__(self):
        note("loaded")

    async def complete(self, request):
        number = int(request.messages[1].content)
        if request.temperature == 0.3 and Path(os.environ["SWEEP_LOG"]).with_name("outage").exists():
            raise RuntimeError("the model is down")
        note(number, request.temperature, request.max_tokens)
        text = "right" if number % 10 <= round(request.temperature * 10) else "wrong"
        finish = Call("Finish", f'{{"return_type": "give_answer", "final_answer": "{text}"}}')
        return Completion(Message("assistant", None, (finish,)), Usage(10, request.max_tokens))
