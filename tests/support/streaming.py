"""A scripted model that streams. Ray's workers load this file by its path."""

import asyncio
import os
from pathlib import Path

from engine import Completion, Message
from engine.core.streams import Delta


class Halting:
    """The query names a file. It sends one word, and the next once the file exists; it dies at a folder."""

    async def complete(self, request):
        marker = Path(request.messages[-1].content)
        request.listener(Delta("text", "One"))
        try:
            while not marker.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            marker.write_text("cancelled")
            raise
        if marker.is_dir():
            os._exit(1)
        request.listener(Delta("text", " two"))
        return Completion(Message("assistant", "One two three"))
