"""What an embedded Ray runs in place of a worker: it has a fork server start one, and lives as long as that does.

Its arguments are the usual server's socket, and then the worker's command. It runs as a script
without site packages, so that it starts at once.
"""

import json
import os
import socket
import sys
from contextlib import suppress

#: In a worker's runtime environment, this names the socket of the server to fork it from.
SERVER = "TOOLGROVE_FORK_SERVER"


def main(usual: str, *command: str) -> None:
    # A runtime environment may change the packages, or variables that are read on import.
    plain = all(word == "--runtime-env-hash=0" for word in command if word.startswith("--runtime-env-hash="))
    if server := os.environ.pop(SERVER, usual if plain else None):
        with socket.socket(socket.AF_UNIX) as link, suppress(OSError):
            link.connect(server)
            link.sendall(json.dumps([command, dict(os.environ), os.getcwd()]).encode() + b"\n")
            if link.recv(1):
                with suppress(OSError):
                    link.recv(1)
                return
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
