"""Run one contender on a pickled workload, and print its figures."""

import importlib
import json
import pickle
import sys
from pathlib import Path

module, workload_file, *options = sys.argv[1:]
workload = pickle.loads(Path(workload_file).read_bytes())
result = importlib.import_module(f"benchmarks.contenders.{module}").run(workload, *options)
expected = sum(len(step.reply) for step in workload.steps())
if result["decoded"] != expected:
    sys.exit(f"{module} decoded {result['decoded']} tokens, not {expected}")
print(json.dumps({name: round(value, 2) if isinstance(value, float) else value for name, value in result.items()}))
