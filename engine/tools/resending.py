"""The one rule by which a call is sent again: it only reads, or it is certain that it did not reach its tool."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from engine.core.errors import Outage
from engine.core.retry import MAX_WAIT, backoff
from engine.core.tools import Observation, Unsent

RETRIES = 3


class Busy(Exception):
    """The server's reply says that another try may go better. `reply` stands if there is none.

    Its code tells whether the call was certainly turned away. `pause` is for a server whose `headers` name none.
    """

    def __init__(
        self, reply: Observation, headers: Mapping[str, str] | None = None, pause: float | None = None
    ) -> None:
        self.reply = reply
        self.headers = headers
        self.pause = pause


async def resending(send: Callable[[int], Awaitable[Observation]], *, reads: bool) -> Observation:
    """`send` makes one try, and gets its number. It raises `Unsent`, `Busy`, or `Outage` if the call may have arrived.

    `reads` comes from the tool's final effect, after the user's `--effects`.
    """
    attempt = 0
    while True:
        try:
            return await send(attempt)
        except Busy as busy:
            pause = backoff(attempt, busy.headers) if busy.pause is None else busy.pause
            if attempt == RETRIES or pause > MAX_WAIT or not (reads or busy.reply.code.refused):
                return busy.reply
        except Unsent as error:
            pause = backoff(attempt, error.headers)
            if attempt == RETRIES or pause > MAX_WAIT or error.lasting:
                raise
        except Outage:
            pause = backoff(attempt)
            if attempt == RETRIES or not reads:
                raise
        await asyncio.sleep(pause)
        attempt += 1
