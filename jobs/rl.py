#!/usr/bin/env python3
"""`toolgrove rl`, as a file for `ray job submit`."""

import sys

from engine.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rl", *sys.argv[1:]]))
