"""Every setting of an evaluation. The command's flags, the YAML keys and the function's keywords are these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from engine.core.errors import InputError
from engine.runs.given import Config
from engine.runs.options import Options, PathText, Texts, described
from engine.runs.settings import Settings, load_with_shared

#: The settings that mean the same as in a run.
SHARED = (
    *("compat", "base_url", "openai_key", "api_pool_file", "max_retries", "request_timeout"),
    *("device", "dtype", "local", "ray_address", "num_replicas", "disable_tqdm", "unchanged"),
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


class EvaluationSettings(Options):
    output: PathText = described("the folder for verdicts, tables and the report: a path or a URI", "evaluation")
    test_ids: PathText | None = described("the test set: a file of ids or queries, or a folder of <subset>.json")
    method: str | None = described("which answer files to take from a folder that holds several methods")
    reference: str | None = described("the run that the others are compared with (default: the first)")
    leaderboard: Texts = described("a ToolEval leaderboard CSV, shown as further rows", [])
    labels: PathText | None = described("a file of {query_id, label} to measure the judge against")
    price: Texts = described("NAME=PROMPT,COMPLETION[,CACHED] for a million tokens of a run, or of `judge`", [])
    pass_rate_result_path: PathText | None = described("take answer statuses from the pass-rate files in this folder")
    win_rate: bool = described("compare each run's answers with the reference's", True)
    solvability: bool = described("also ask whether each task can be solved, for ToolEval's pass rate", False)
    fac: bool = described("also ask for StableToolBench's FAC, from the final answer alone", False)

    judge_model: str | None = described("the judge's name at --base_url (default: $EVAL_MODEL)")
    judge_path: PathText | None = described("a Hugging Face model to deploy as the judge")
    evaluator: PathText | Callable[..., Any] | None = described("file.py:name of a judging function of your own")
    evaluate_times: int = described("rounds of votes", 1, ge=1, le=100)
    judge_temperature: float | None = described("(default: 0 for one round, 0.2 for more)", ge=0, le=5)
    max_eval_threads: int = described("judge calls in flight", 32, ge=1, le=65_536)
    requests_per_minute: float | None = described("the most judge calls to start in a minute", gt=0)
    num_actors: int | None = described("evaluation actors (default: one for 64 calls in flight)", ge=1, le=4096)
    overwrite: bool = described("ask again for the verdicts that are stored", False)

    shared: Settings = Field(default_factory=Settings.model_construct)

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


def load_evaluation(given: Mapping[str, Any], config: Config = None) -> EvaluationSettings:
    """What is given wins over the YAML file, and that over the environment. Empty text means not set."""
    return load_with_shared(EvaluationSettings, SHARED, given, config)
