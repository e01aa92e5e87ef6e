"""Print this machine's limits: how fast all its cores multiply in each precision, and read memory."""

import ctypes
import json
import platform
import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import psutil

_REPEATS = 5


def cores() -> int:
    """The physical cores that this process may use."""
    return min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))


def processor() -> str:
    """A virtual machine often gives one name to several generations, so the family and the model go with it."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = facts.get("model name", platform.machine())
    return f"{name} (family {facts.get('cpu family')}, model {facts.get('model')})"


def limits() -> dict:
    """A multiplication and an addition count as two operations. A precision that has no instruction is left out."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/loops.so"], check=True)
        loops = ctypes.CDLL(f"{folder}/loops.so")

    def best(name: str, *arguments: int) -> float:
        loop = loops[name]
        loop.restype = ctypes.c_double
        return round(max(loop(cores(), *arguments) for _ in range(_REPEATS)) / 1e9, 1)

    return {
        "processor": processor(),
        "threads": cores(),
        "vector_bits": loops.vector_bits(),
        **{f"{name}_gops": best(name) for name in ("float32", "bfloat16", "int8") if hasattr(loops, name)},
        "memory_gb_per_second": max(best("reading", *way) for way in product((1, 2, 4, 8), (0, 2048))),
    }


if __name__ == "__main__":
    print(json.dumps(limits()))
