"""The settings of `preprocess`. Its flags, YAML keys and keywords are these fields."""

from typing import Annotated, Literal

from engine.core.options import ONE_OR_MANY, LocalPath, PathText, Texts, described
from engine.inference.plan import SuiteSettings
from engine.models.settings import PromptSettings
from engine.tools.settings import SourceSettings


class PreprocessSettings(SourceSettings, PromptSettings, SuiteSettings):
    tool_data_dir: Texts = described("folders of answer files, ours or ToolBench's: paths or URIs", [])
    data_path: Annotated[list[LocalPath], ONE_OR_MANY] = described(
        "data sets in OpenAI's, TRL's, ShareGPT's, xLAM's, Hermes's, Glaive's or ToolACE's layout: "
        "JSON, JSON Lines or Parquet",
        [],
    )
    output_file: PathText | None = described("the training file to write")
    layout: Literal["rows", "messages", "steps"] = described(
        "rows for `toolgrove train`; for other trainers, whole conversations as messages, or single steps", "rows"
    )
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
    limit: int | None = described("read only the first so many trees or conversations", ge=1)
    dry_run: bool = described("write no file; print each supervised text, and why each row is dropped", False)
