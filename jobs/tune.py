#!/usr/bin/env python3
"""`toolgrove tune`, as a file for `ray job submit`."""

import sys

from engine.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
