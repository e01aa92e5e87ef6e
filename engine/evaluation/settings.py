"""Every setting of an evaluation. The command's flags, the YAML keys and the function's keywords are these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from engine.core.errors import InputError
from engine.core.options import PathText, Texts, described, free
from engine.execution import ExecutionSettings
from engine.models.settings import DeviceSettings, EndpointSettings

JUDGE = "judge"


@dataclass(frozen=True, slots=True)
class Price:
    """For a million tokens, in any currency."""

    prompt: float
    completion: float
    cached: float

    def of(self, prompt: int, completion: int, cached: int = 0) -> float:
        return ((prompt - cached) * self.prompt + cached * self.cached + completion * self.completion) / 1e6


class EvaluationSettings(ExecutionSettings, DeviceSettings, EndpointSettings):
    output: PathText = described("the folder for verdicts, tables and the report: a path or a URI", "evaluation")
    test_ids: PathText | None = described("the test set: a file of ids or queries, or a folder of <subset>.json")
    method: str | None = described("which answer files to take from a folder that holds several methods")
    reference: str | None = described("the run that the others are compared with (default: the first)")
    leaderboard: Texts = described("a ToolEval leaderboard CSV, shown as further rows", [])
    scorer: str | None = described("score every trajectory again with this scorer of your own: file.py:name")
    labels: PathText | None = described("a file of {query_id, label} to measure the judge against")
    price: Texts = described("NAME=PROMPT,COMPLETION[,CACHED] for a million tokens of a run, or of `judge`", [])
    pass_rate_result_path: PathText | None = described("take answer statuses from the pass-rate files in this folder")
    win_rate: bool = described("compare each run's answers with the reference's", True)
    compat: Literal["toolbench"] | None = described("`toolbench` reports ToolEval's pass rate and win rate")
    solvability: bool = described("also ask whether each task can be solved, for ToolEval's pass rate", False)
    fac: bool = described("also ask for StableToolBench's FAC, from the final answer alone", False)

    judge_model: str | None = free(JUDGE, "the judge's name at --base_url (default: $EVAL_MODEL)")
    judge_path: PathText | None = free(JUDGE, "a Hugging Face model to deploy as the judge")
    evaluator: PathText | Callable[..., Any] | None = free(JUDGE, "file.py:name of a judging function of your own")
    evaluate_times: int = free(JUDGE, "rounds of votes", 1, ge=1, le=100)
    judge_temperature: float | None = free(JUDGE, "(default: 0 for one round, 0.2 for more)", ge=0, le=5)
    num_thread: int = free(JUDGE, "judge calls in flight", 32, ge=1, le=65_536, aliases=["max_eval_threads"])
    requests_per_minute: float | None = free(JUDGE, "the most judge calls to start in a minute", gt=0)

    overwrite: bool = free(JUDGE, "ask again for the verdicts that are stored", False)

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
