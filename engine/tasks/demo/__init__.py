"""The demo is an ordinary `toolgrove infer` run on the files in this folder."""

from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
SETTINGS: dict[str, Any] = {
    "input_query_file": str(_HERE / "queries.jsonl"),
    "tools": ["engine.tasks.demo.depot"],
    "model_path": "ibm-granite/granite-4.0-350m",
}
