"""Check and time the GPU path, with random weights. It needs no Ray, no data and no download.

    python benchmarks/gpu.py [--toy] [PART ...]

It prints a line of JSON for each part, and exits with 1 if any fails. The whole is sized for eight minutes on a GPU
of 80 GB. `--toy` shrinks the model and the trees, and also runs on a CPU.
"""

import argparse
import gc
import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parents[1]
# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(ROOT)
# transformers may otherwise fetch an attention kernel.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

# The model's loop imports these for settings, schemas and grammars, none of which is used here.
UNUSED = {"pydantic": [], "jsonschema": [], "referencing": ["exceptions"], "llguidance": ["hf"]}
PARTS = ("results", "sampling", "steps", "trees", "lora", "transformers_trees")


def import_parts() -> ModuleType:
    """Import the model's loop without the rest of the package, and with blanks for the `UNUSED` that are missing."""
    importlib.import_module("peft")  # Before it could take a blank for the real thing.
    sys.modules["engine"] = package = ModuleType("engine")
    package.__path__ = [str(ROOT / "engine")]
    missing = [name for name in UNUSED if importlib.util.find_spec(name) is None]
    blanks = missing + [f"{name}.{inner}" for name in missing for inner in UNUSED[name]]
    sys.modules.update({name: MagicMock(BaseModel=object) for name in blanks})
    parts = importlib.import_module("benchmarks.gpu_parts")
    sys.modules.update(dict.fromkeys(blanks))
    return parts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="a tiny model and short trees, whose times mean nothing")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    cuda = torch.cuda.is_available()
    if not (cuda or arguments.toy):
        parser.error("torch finds no GPU; pass --toy to run on a CPU")
    parts = import_parts()
    bench = parts.Bench(torch.device("cuda" if cuda else "cpu"), arguments.toy)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    print(json.dumps({"device": torch.cuda.get_device_name() if cuda else "cpu", **versions}), flush=True)
    passed = True
    for name in arguments.parts or PARTS:
        started = time.perf_counter()
        try:
            found = getattr(parts, name)(bench)
        except Exception as error:
            traceback.print_exc()
            found = {"ok": False, "error": f"{type(error).__name__}: {error}"[:300]}
        passed &= found.get("ok", True)
        print(json.dumps({"part": name, **found, "took": round(time.perf_counter() - started, 1)}), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
