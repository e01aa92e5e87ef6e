"""Every setting of an evaluation. The command's flags, the YAML keys and the function's keywords are these."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from engine.core.errors import InputError, one_line
from engine.core.files import read_yaml
from engine.runs.settings import PathText, Settings, load_settings

#: The settings that mean the same as in a run.
SHARED = (
    *("compat", "base_url", "openai_key", "api_pool_file", "max_retries", "request_timeout"),
    *("device", "dtype", "local", "ray_address", "num_replicas", "disable_tqdm"),
)
JUDGE = "judge"


@dataclass(frozen=True, slots=True)
class Price:
    """For a million tokens, in any currency."""

    prompt: float
    completion: float
    cached: float

    def of(self, prompt: int, completion: int, cached: int = 0) -> float:
        return ((prompt - cached) * self.prompt + cached * self.cached + completion * self.completion) / 1e6


def _option(help: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class EvaluationSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    output: PathText = _option("the folder for verdicts, tables and the report: a path or a URI", "evaluation")
    test_ids: PathText | None = _option("the test set: a file of ids or queries, or a folder of <subset>.json")
    method: str | None = _option("which answer files to take from a folder that holds several methods")
    reference: str | None = _option("the run that the others are compared with (default: the first)")
    leaderboard: list[PathText] = _option("a ToolEval leaderboard CSV, shown as further rows", [])
    labels: PathText | None = _option("a file of {query_id, label} to measure the judge against")
    price: list[str] = _option("NAME=PROMPT,COMPLETION[,CACHED] for a million tokens of a run, or of `judge`", [])
    pass_rate_result_path: PathText | None = _option("take answer statuses from the pass-rate files in this folder")
    win_rate: bool = _option("compare each run's answers with the reference's", True)
    solvability: bool = _option("also ask whether each task can be solved, for ToolEval's pass rate", False)
    fac: bool = _option("also ask for StableToolBench's FAC, from the final answer alone", False)

    judge_model: str | None = _option("the judge's name at --base_url (default: $EVAL_MODEL)")
    judge_path: PathText | None = _option("a Hugging Face model to deploy as the judge")
    evaluator: PathText | Callable[..., Any] | None = _option("file.py:name of a judging function of your own")
    evaluate_times: int = _option("rounds of votes", 1, ge=1, le=100)
    judge_temperature: float | None = _option("(default: 0 for one round, 0.2 for more)", ge=0, le=5)
    max_eval_threads: int = _option("judge calls in flight", 32, ge=1, le=65_536)
    requests_per_minute: float | None = _option("the most judge calls to start in a minute", gt=0)
    num_actors: int | None = _option("evaluation actors (default: one for 64 calls in flight)", ge=1, le=4096)
    overwrite: bool = _option("ask again for the verdicts that are stored", False)

    shared: Settings = Field(default_factory=Settings.model_construct)

    @field_validator("leaderboard", "price", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @property
    def compat(self) -> bool:
        return self.shared.compat == "toolbench"

    def prices(self) -> dict[str, Price]:
        prices = {}
        for text in self.price:
            name, _, amounts = text.rpartition("=")
            try:
                numbers = [float(amount) for amount in amounts.split(",")]
            except ValueError:
                numbers = []
            if not name or len(numbers) not in (2, 3) or not all(0 <= number < 1e9 for number in numbers):
                raise InputError(f"--price {text}: expected NAME=PROMPT,COMPLETION or NAME=PROMPT,COMPLETION,CACHED")
            prices[name] = Price(*(numbers + numbers[:1])[:3])
        return prices


OWN = tuple(name for name in EvaluationSettings.model_fields if name != "shared")


def load_evaluation(given: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> EvaluationSettings:
    """What is given wins over the YAML file, and that over the environment. Empty text means not set."""
    from_file = {name.replace("-", "_"): v for name, v in read_yaml(os.fspath(config)).items()} if config else {}
    values = {name: value for name, value in (*from_file.items(), *given.items()) if value not in (None, "")}
    for name in (*from_file, *given):
        if name not in (*OWN, *SHARED):
            close = difflib.get_close_matches(name, (*OWN, *SHARED), 1)
            place = f"{config}: " if name in from_file else ""
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"{place}{name} is not a setting of an evaluation{hint}")
    shared = load_settings({name: values.pop(name) for name in SHARED if name in values})
    try:
        return EvaluationSettings(**values, shared=shared)
    except ValidationError as error:
        raise InputError(one_line(error)) from None
