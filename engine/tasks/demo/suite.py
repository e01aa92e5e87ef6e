"""The demo's settings: those of an ordinary `toolgrove infer` run on the files beside this one."""

from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent

SETTINGS: dict[str, Any] = {
    "input_query_file": str(_HERE / "queries.jsonl"),
    "tools": ["engine.tasks.demo.depot"],
    "prompt_pack": str(_HERE / "pack.yaml"),
    "model_path": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "format": "toolllama",
    "method": "DFS_woFilter_w2",
    "single_chain_max_step": 13,
    "max_query_count": 6,
    "max_new_tokens": 96,
    "temperature": 0,
}
