"""Run an MCP server, and end it with all its children when the process that wanted it is gone, however that went.

It is run as a script, at the head of a process group: `python launcher.py PARENT_ID COMMAND [ARGUMENT ...]`.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 2


def main(parent: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{os.path.basename(command[0])}: {error.strerror}")
    # The pipes must close when the server ends.
    os.close(0)
    os.close(1)
    told: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: told.append(number))
    while os.getppid() == parent and server.poll() is None and not told:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
