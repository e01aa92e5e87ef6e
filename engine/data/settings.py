"""The settings of `preprocess` and `generate`. Their flags, YAML keys and keywords are these fields."""

from typing import Annotated, Literal

from engine.core.options import ONE_OR_MANY, LocalPath, PathText, Texts, described
from engine.execution import ExecutionSettings
from engine.inference.plan import SuiteSettings
from engine.models.settings import ModelSettings, PromptSettings

Group = Literal["G1", "G2", "G3"]


class PreprocessSettings(PromptSettings, SuiteSettings):
    tool_data_dir: Texts = described("folders of answer files, ours or ToolBench's: paths or URIs", [])
    output_file: PathText | None = described("the training file to write")
    method: str | None = described("take the files with this in their name (default: the run's, or DFS_woFilter_w2)")
    only_passed: bool = described("keep only the paths that a scorer or a judge passed", False)
    keep_failed: bool = described("also keep the answers that a scorer failed", False)
    pass_rate_file: Texts = described("a judge's verdicts, one file for each folder; implies --only_passed", [])
    scorer: str | None = described("score every trajectory again with this scorer of your own: file.py:name")
    pairs: bool = described("write preference pairs: a good step, and a failed one from the same point", False)
    drop_hints: bool = described("leave out the search's requests for a different step", False)
    task_split: Literal["train", "test"] = described("the split whose reference solutions --task gives", "train")
    max_observation_length: int | None = described("characters of a reference solution's result to keep", ge=1)
    with_examples: bool = described("keep the suite's worked examples in each prompt", False)
    compat: Literal["toolbench"] | None = described("`toolbench` writes ToolBench's own file, by its rules")
    limit: int | None = described("read only the first so many trees", ge=1)
    dry_run: bool = described("write no file; print each supervised text, and why each row is dropped", False)


class GenerationSettings(ExecutionSettings, ModelSettings):
    tool_root_dir: LocalPath | None = described("a ToolBench tool directory to draw APIs from")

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
