"""Become a server, and leave a watcher that ends its process group once the owner is gone, however that went.

It is run as a script at the head of a group: `python keeper.py PROGRAM [ARGUMENT ...]`. Its input is a pipe that the
owner holds open. The watcher is no child of the owner or of the server: Ray and SGLang kill theirs as they exit.
"""

import os
import signal
import sys
import time

_GRACE_SECONDS = 2


def watch() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.close(1)
    os.close(2)
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main(command: list[str]) -> None:
    if not os.fork():
        if not os.fork():
            watch()
        os._exit(0)
    os.wait()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
