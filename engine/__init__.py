"""Toolgrove: a Ray engine for language models that use tools.

The names in `__all__` are the public Python API. Importing them loads neither Ray nor torch.
"""

from engine.api import evaluate, evaluate_bfcl, infer, rl, serve_app, train, tune
from engine.core.errors import InputError, ToolgroveError
from engine.core.model import Call, Completion, Message, Model, Request
from engine.core.task import SimulatedUser, UserTurn
from engine.core.tools import ToolSpec
from engine.core.trajectory import Node, Trajectory
from engine.core.version import __version__
from engine.evaluation.judges import Question
from engine.evaluation.results import Results
from engine.formats.base import Format
from engine.inference.plan import Settings
from engine.inference.reading import Run
from engine.reinforcement.reports import Reinforced
from engine.search.expand import Search
from engine.search.strategies import Strategy
from engine.tasks.agents import score_agent
from engine.tasks.bfcl.suites import bfcl_suite
from engine.tasks.suite import Case, Scorer, Step, Suite
from engine.tools.function import action, observation
from engine.tools.listing import ToolSource
from engine.tools.tool import (
    Action,
    MultiTool,
    Observation,
    Tool,
    tool,
    tool_from_cls,
    tool_from_function,
    tool_from_object,
)
from engine.training.reports import Trained
from engine.tuning.trials import Tuned

__all__ = [
    "Action",
    "Call",
    "Case",
    "Completion",
    "Format",
    "InputError",
    "Message",
    "Model",
    "MultiTool",
    "Node",
    "Observation",
    "Question",
    "Reinforced",
    "Request",
    "Results",
    "Run",
    "Scorer",
    "Search",
    "Settings",
    "SimulatedUser",
    "Step",
    "Strategy",
    "Suite",
    "Tool",
    "ToolSource",
    "ToolSpec",
    "ToolgroveError",
    "Trained",
    "Trajectory",
    "Tuned",
    "UserTurn",
    "__version__",
    "action",
    "bfcl_suite",
    "evaluate",
    "evaluate_bfcl",
    "infer",
    "observation",
    "rl",
    "score_agent",
    "serve_app",
    "tool",
    "tool_from_cls",
    "tool_from_function",
    "tool_from_object",
    "train",
    "tune",
]
