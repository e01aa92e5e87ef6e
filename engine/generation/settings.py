"""The settings of `generate`. Its flags, YAML keys and keywords are these fields."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from engine.core.options import ONE_OR_MANY, TASKS, PathText, Texts, described, option
from engine.execution import ExecutionSettings
from engine.inference.plan import SearchSettings, Settings, SuiteSettings
from engine.models.settings import ModelSettings
from engine.tools.settings import ToolSettings

Group = Literal["G1", "G2", "G3"]
_GROUNDED = "engine.generation.grounding:Grounded"
_AUTHORS = {"temperature", "max_new_tokens", "overwrite"}
#: What a run's identity holds of its queries. A check goes on when queries are added.
_OF_THE_QUERIES = ("queries_and_api_docs", "conversations", "expected_calls", "api_files")


class GenerationSettings(ExecutionSettings, ToolSettings, ModelSettings, SearchSettings, SuiteSettings):
    UNUSED: ClassVar[Mapping[str, str]] = {"task_cases": "--num_samples"}

    task_split: Literal["train", "test"] = option(TASKS, "the split whose cases give the tools and states", "train")
    check: bool = described("run each query, and keep only those that the model solves", False)
    scorer: str | None = described("with --check, a scorer of your own that says what is solved: file.py:name")
    output_dir: PathText | None = described("the folder for the query files: a path or a URI")
    api_files: Texts = described(
        "query files whose inline API docs to draw from, beside or instead of --tool_root_dir", []
    )
    groups: Annotated[list[Group], ONE_OR_MANY] = described(
        "G1 draws APIs from one tool, G2 from one category, G3 from a collection", ["G1", "G2", "G3"], min_length=1
    )
    collections: PathText | None = described("a JSON object of names and lists of tools (default: G3 mixes categories)")
    num_samples: int = described("sets of APIs to draw for each group", 100, ge=1, le=1_000_000)
    queries_per_sample: int = described("queries to ask for about each set", 5, ge=1, le=20)
    max_apis: int = described("APIs in one set", 8, ge=2, le=64)
    hold_out: float = described("the share of categories, of tools and of instructions to test on", 0.1, ge=0, le=0.3)
    max_similarity: float = described(
        "drop a query with this share of word pairs in common with another", 0.7, ge=0.3, le=1
    )
    overwrite: bool = described("ask the model again for the replies that are stored", False)

    def for_search(self) -> Settings:
        """The settings of `--check`. The temperature and the length are the author's alone."""
        given: dict[str, Any] = self.given(Settings) | {
            "task_split": self.task_split,
            "scorer": self.scorer or _GROUNDED,
            "unchanged": [*self.unchanged, *_OF_THE_QUERIES],
        }
        return Settings.model_construct(**{name: given[name] for name in given.keys() - _AUTHORS})
