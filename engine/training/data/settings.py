"""The settings of `preprocess` and `generate`. Their flags, YAML keys and keywords are these fields."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError

from engine.core.errors import InputError, one_line
from engine.core.files import read_yaml
from engine.runs.options import LOCAL, MODEL, ONE_OR_MANY, REMOTE, RUNNING, Options, PathText
from engine.runs.settings import Settings, field_note, load_settings

Paths = Annotated[list[PathText], ONE_OR_MANY]
Group = Literal["G1", "G2", "G3"]


def _own(help: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class DataSettings(Options):
    """`shared` holds the settings named in `SHARED`, which mean the same as in a run."""

    SHARED: ClassVar[tuple[str, ...]] = ()
    shared: Settings

    @classmethod
    def own(cls) -> list[str]:
        return [name for name in cls.model_fields if name != "shared"]

    @classmethod
    def load(cls, given: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Self:
        """What is given wins over the YAML file. Empty text means not set."""
        filed = read_yaml(os.fspath(config)) if config else {}
        named = [(name.replace("-", "_"), value) for name, value in (*filed.items(), *given.items())]
        known = [*cls.own(), *cls.SHARED]
        if unknown := next((name for name, _ in named if name not in known), None):
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(unknown, known, 1))
            raise InputError(f"{'' if unknown in given else f'{config}: '}{unknown} is not a setting here{hint}")
        values = {name: value for name, value in named if value not in (None, "")}
        shared = load_settings({name: values.pop(name) for name in cls.SHARED if name in values})
        try:
            return cls(**values, shared=shared)
        except ValidationError as error:
            raise InputError(one_line(error)) from None


class PreprocessSettings(DataSettings):
    SHARED = (
        *("task", "task_cases", "task_seed", "max_observation_length"),
        *("format", "prompt_pack", "model_path", "today"),
    )

    tool_data_dir: Paths = _own("folders of answer files, ours or ToolBench's: paths or URIs", [])
    output_file: PathText | None = _own("the training file to write")
    method: str | None = _own("take the files with this in their name (default: the run's, or DFS_woFilter_w2)")
    only_passed: bool = _own("keep only the paths that a scorer or a judge passed", False)
    pass_rate_file: Paths = _own("a judge's verdicts, one file for each folder; implies --only_passed", [])
    pairs: bool = _own("write preference pairs: a good step, and a failed one from the same point", False)
    drop_hints: bool = _own("leave out the search's requests for a different step", False)
    task_split: Literal["train", "test"] = _own("the split whose reference solutions --task gives", "train")
    with_examples: bool = _own("keep the suite's worked examples in each prompt", False)
    compat: Literal["toolbench"] | None = _own("`toolbench` writes ToolBench's own file, by its rules")
    limit: int | None = _own("read only the first so many trees", ge=1)
    dry_run: bool = _own("write no file; print each supervised text, and why each row is dropped", False)


class GenerationSettings(DataSettings):
    SHARED = (
        *("tool_root_dir", "seed"),
        *(name for name in Settings.model_fields if field_note(name, "group") in (MODEL, LOCAL, REMOTE, RUNNING)),
    )

    output_dir: PathText | None = _own("the folder for the query files: a path or a URI")
    api_files: Paths = _own("query files whose inline API docs to draw from, beside or instead of --tool_root_dir", [])
    groups: Annotated[list[Group], ONE_OR_MANY] = _own(
        "G1 draws APIs from one tool, G2 from one category, G3 from a collection", ["G1", "G2", "G3"], min_length=1
    )
    collections: PathText | None = _own("a JSON object of names and lists of tools (default: G3 mixes categories)")
    num_samples: int = _own("sets of APIs to draw for each group", 100, ge=1, le=1_000_000)
    queries_per_sample: int = _own("queries to ask for about each set", 5, ge=1, le=20)
    max_apis: int = _own("APIs in one set", 8, ge=2, le=64)
    hold_out: float = _own("the share of categories, of tools and of instructions to test on", 0.1, ge=0, le=0.3)
    max_similarity: float = _own("drop a query with this share of word pairs in common with another", 0.7, ge=0.3, le=1)
    overwrite: bool = _own("ask the model again for the replies that are stored", False)
