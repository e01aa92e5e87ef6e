"""Real clients each complete a tool exchange with `toolgrove serve`, and the SDK times the first token of a stream.

    python -m venv clients && clients/bin/pip install openai langchain-openai inspect_ai
    python benchmarks/clients.py clients/bin/python [flags of serve]

The exchanges are in `client_exchanges.py`, which runs with the clients' Python. One that fails ends the run.
"""

import subprocess
import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.toolgrove_server import NAME, toolgrove_server

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    python, *flags = sys.argv[1:]
    with toolgrove_server("ibm-granite/granite-4.0-350m", *flags) as (url, _):
        exchanges = Path(__file__).with_name("client_exchanges.py")
        sys.exit(subprocess.run([python, "-I", exchanges, f"{url}/v1", NAME]).returncode)
