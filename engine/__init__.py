"""Toolgrove: a Ray engine for language models that use tools.

The names in `__all__` are the public Python API. Importing them loads neither Ray nor torch.
"""

from engine.api import infer
from engine.core.errors import InputError, ToolgroveError
from engine.core.messages import Call, Message
from engine.core.model import Completion, Model, Request
from engine.core.version import __version__
from engine.runs.settings import Settings
from engine.runs.summary import Run

__all__ = [
    "Call",
    "Completion",
    "InputError",
    "Message",
    "Model",
    "Request",
    "Run",
    "Settings",
    "ToolgroveError",
    "__version__",
    "infer",
]
