"""A scripted model for load benchmarks. A query's first word is the number of calls that its search makes."""

import asyncio
import time

from engine import Call, Completion, Message, Request, observation

__all__ = ["look_up"]


@observation
def look_up(key: str) -> str:
    """Look a key up."""
    return key


class Instant:
    async def complete(self, request: Request) -> Completion:
        made = sum(message.role == "assistant" for message in request.messages) + 1
        if made < int(request.messages[1].content.split()[0]):
            call = Call("look_up", '{"key": "k"}')
        else:
            call = Call("Finish", '{"return_type": "give_answer", "final_answer": "done"}')
        return Completion(Message("assistant", None, (call,)))


class Slow(Instant):
    """Takes a second for each reply, and logs when it worked on which search."""

    def __init__(self, log: str) -> None:
        self._log = open(log, "a", buffering=1)  # noqa: SIM115

    async def complete(self, request: Request) -> Completion:
        started = time.time()
        await asyncio.sleep(1)
        self._log.write(f"{request.session} {started} {time.time()}\n")
        return await super().complete(request)
