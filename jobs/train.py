#!/usr/bin/env python3
"""`toolgrove train`, as a file for `ray job submit`."""

import sys

from engine.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
