"""A slow tool that cannot be undone. Ray's workers load this file by its path."""

import asyncio
import os
from pathlib import Path

from engine import action


@action
async def pay(account: str) -> str:
    """Pay into an account. The account is a file, which gets this process's id. The reply waits until it is gone."""
    await asyncio.to_thread(Path(account).write_text, str(os.getpid()))
    while await asyncio.to_thread(Path(account).exists):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    return "paid"
