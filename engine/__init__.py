"""Toolgrove: a Ray engine for language models that use tools.

The names in `__all__` are the public Python API. Importing them loads neither Ray nor torch.
"""

from engine.api import infer
from engine.core.errors import InputError, ToolgroveError
from engine.core.messages import Call, Message
from engine.core.model import Completion, Model, Request
from engine.core.version import __version__
from engine.distributed.evaluation import evaluate
from engine.distributed.training import train
from engine.distributed.tuning import tune
from engine.evaluation.questions import Question
from engine.evaluation.results import Results
from engine.runs.settings import Settings
from engine.runs.summary import Run
from engine.tasks.agents import score_agent
from engine.tasks.suite import Case, Step, Suite
from engine.tools.adapters import tool, tool_from_cls, tool_from_function, tool_from_object
from engine.tools.marks import action, observation
from engine.tools.tool import Action, MultiTool, Observation, Tool
from engine.training.reports import Trained
from engine.tuning.outcome import Tuned

__all__ = [
    "Action",
    "Call",
    "Case",
    "Completion",
    "InputError",
    "Message",
    "Model",
    "MultiTool",
    "Observation",
    "Question",
    "Request",
    "Results",
    "Run",
    "Settings",
    "Step",
    "Suite",
    "Tool",
    "ToolgroveError",
    "Trained",
    "Tuned",
    "__version__",
    "action",
    "evaluate",
    "infer",
    "observation",
    "score_agent",
    "tool",
    "tool_from_cls",
    "tool_from_function",
    "tool_from_object",
    "train",
    "tune",
]
