"""A sweep's file: its checks, and the settings that each of its trials gets."""

import itertools
import os
import re
from collections.abc import Collection
from itertools import count
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from engine.core.errors import InputError, one_line, redact, without_keys
from engine.core.files import read_yaml
from engine.core.options import FILES, LOCAL, MODEL, REMOTE, RETRIEVAL, RUNNING, TASKS, Options, overlaid
from engine.core.plugins import digest_all
from engine.evaluation.settings import EvaluationSettings
from engine.inference.plan import Settings
from engine.reinforcement.settings import RlSettings
from engine.training.settings import TrainSettings
from engine.tuning.space import Point, Range, Space, grid_size

WIDTH, HELD_BACK = "width", "queries_of_both_splits"
Training = TrainSettings | RlSettings
#: The sections that train a model. The space names their settings as `train.lora_r`.
_TRAINERS: dict[str, type[Training]] = {"train": TrainSettings, "rl": RlSettings}
_SECTIONS: dict[str, type[Options]] = {
    **dict.fromkeys(("infer", "tune_on", "test_on"), Settings),
    **_TRAINERS,
    "evaluate": EvaluationSettings,
}
MAX_TRIALS = 10_000
_KEYS = ("openai_key", "toolbench_key", "rapidapi_key")
Split = Literal["tune", "test"]
_OF_A_SPLIT = ("input_query_file", "limit", "task_split", "task_cases", "task_seed")
_SUITE_SPLITS: dict[Split, dict[str, Any]] = {
    "tune": {"task_split": "train", "task_seed": 1},
    "test": {"task_split": "test"},
}
_OF_EVERY_JOB = ("local", "ray_address", "overwrite", "forget_calls")
#: By section, what the sweep decides.
_RESERVED = {
    "infer": (*_OF_EVERY_JOB, "output_answer_file", "question"),
    "train": (*_OF_EVERY_JOB, "output_dir", "overwrite_output_dir"),
    "rl": (*_OF_EVERY_JOB, "output_dir", "overwrite_output_dir"),
    "evaluate": (*_OF_EVERY_JOB, "output", "reference", "test_ids", "labels", "price", "pass_rate_result_path"),
}
#: `rl` takes every other setting of `infer` as a default.
_NOT_FOR_RL = {*_OF_A_SPLIT, *RlSettings.UNUSED, *Settings.names_in(RUNNING), "temperature"}
_SENT_WITH_A_REQUEST = ("temperature", "max_new_tokens", "retrieved_api_nums", "tool_lookups")


class Stopping(Options):
    """ASHA keeps the best trial of each `factor`, after `first` queries and after each `factor` times as many."""

    first: int = Field(ge=1)
    factor: int = Field(2, ge=2)


class Sweep(Options):
    infer: dict[str, Any]
    train: dict[str, Any] | None = None
    rl: dict[str, Any] | None = None
    evaluate: dict[str, Any] = Field(default_factory=dict)
    tune_on: dict[str, Any] = Field(default_factory=dict)
    test_on: dict[str, Any] = Field(default_factory=dict)
    space: Space = Field(min_length=1)
    search: Literal["grid", "random", "optuna"] = "grid"
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    metric: Literal["pass_rate", "win_rate", "value"] = "pass_rate"
    asha: Stopping | None = None
    parallel: int | None = Field(None, ge=1, le=1024)
    seed: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _countable(self) -> Self:
        if self.search != "grid" and not self.trials:
            raise ValueError(f"a {self.search} search needs `trials`")
        if self.search == "grid" and any(isinstance(values, Range) for values in self.space.values()):
            raise ValueError("a grid takes lists of values; for a range, set `search` to random or optuna")
        if self.search == "grid" and (size := grid_size(self.space)) > (most := self.trials or MAX_TRIALS):
            raise ValueError(f"the grid has {size:,} points, and `trials` allows {most:,}; use a random search")
        return self

    @property
    def trainer(self) -> str | None:
        """The section that trains each trial's model."""
        return next((name for name in _TRAINERS if getattr(self, name) is not None), None)

    @property
    def shares_model(self) -> bool:
        """Whether one deployment of the model can serve every trial."""
        return not self.trainer and not self._varies((MODEL, LOCAL, REMOTE), ("max_parallel_calls", "compat"))

    @property
    def shares_retriever(self) -> bool:
        """`rl` deploys its own."""
        others = ("compat", "tools", "openapi", "mcp", "tool_root_dir")
        return self.rl is None and not self._varies((RETRIEVAL,), others)

    def _varies(self, groups: tuple[str, ...], others: tuple[str, ...]) -> bool:
        names = (self.space.keys() & Settings.model_fields.keys()) - set(_SENT_WITH_A_REQUEST)
        return any(name in others or Settings.note(name, "group") in groups for name in names)

    def stages(self, queries: int) -> list[int]:
        """After how many queries a trial is measured."""
        sizes, size = [], self.asha.first if self.asha else queries
        while self.asha and size < queries:
            sizes.append(size)
            size *= self.asha.factor
        return [*sizes, queries]

    def samples(self) -> list[Point]:
        """Every point of a grid, or else a few that hold each listed value and both ends of each range."""
        lists = [[each.low, each.high] if isinstance(each, Range) else each for each in self.space.values()]
        few = itertools.islice(zip(*map(itertools.cycle, lists), strict=True), max(map(len, lists)))
        rows = itertools.product(*lists) if self.search == "grid" else few
        return [dict(zip(self.space, row, strict=True)) for row in rows]

    def infer_values(self, point: Point, model: str | None = None) -> dict[str, Any]:
        """A trained `model` takes the place of the model and the adapter that it started from."""
        values = self.infer | _of_section("infer", point)
        if model:
            values = {name: v for name, v in values.items() if name not in ("lora", "lora_path")}
            values["model_path"] = model
        if WIDTH in values:
            method = str(values.get("method") or Settings.model_fields["method"].default)
            values["method"] = re.sub(r"\d+$", "", method) + str(values.pop(WIDTH))
        return values

    def train_values(self, point: Point) -> dict[str, Any]:
        if self.rl is None:
            return (self.train or {}) | _of_section("train", point)
        defaults = {name: value for name, value in self.infer_values(point).items() if name not in _NOT_FOR_RL}
        return overlaid(defaults, self.rl | _of_section("rl", point))

    def train_settings(self, point: Point, output: str = "checked") -> Training:
        assert self.trainer
        return _TRAINERS[self.trainer].load(self.train_values(point) | {"output_dir": output})

    def run_settings(self, point: Point, split: Split, model: str | None = None, **more: Any) -> Settings:
        defaults = _SUITE_SPLITS[split] if self.infer.get("task") else {}
        chosen = defaults | (self.tune_on if split == "tune" else self.test_on)
        return Settings.load(self.infer_values(point, model) | chosen | {"disable_tqdm": True} | more)

    def judge_settings(self, output: str) -> EvaluationSettings:
        return EvaluationSettings.load(self.evaluate | {"output": output, "disable_tqdm": True})

    def identity(self, held_back: Collection[str] = ()) -> dict[str, Any]:
        """What a resumed sweep must keep. Its runs and trainings check their own settings.

        `rl` does not know what was `held_back` from it, and with more steps it would change a model that has a score.
        """
        kept = self.model_dump(mode="json", include={"space", "search", "metric", "asha", "seed"})
        if self.rl is not None:
            kept |= {"rl.max_steps": self.train_settings({}).max_steps, HELD_BACK: digest_all(sorted(held_back))}
        return kept


def _section_of(name: str) -> tuple[str, str]:
    """The section that a name of the space belongs to, and its setting there."""
    section, _, own = name.partition(".")
    return (section, own) if section in _TRAINERS and own else ("infer", name)


def _as_stored(name: str) -> str:
    section, own = _section_of(name)
    return name.removesuffix(own) + _SECTIONS[section].field_of(own)


def _of_section(section: str, point: Point) -> dict[str, Any]:
    return {_section_of(name)[1]: value for name, value in point.items() if _section_of(name)[0] == section}


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Every value that a trial could get is checked. A section's `config` names a file that it overrides."""
    given = read_yaml(os.fspath(path))
    try:
        for name, kind in _SECTIONS.items():
            if isinstance(section := given.get(name), dict):
                base = read_yaml(str(section.pop("config"))) if "config" in section else {}
                given[name] = {kind.field_of(str(key)): value for key, value in (*base.items(), *section.items())}
        if isinstance(space := given.get("space"), dict):
            given["space"] = {_as_stored(str(name)): values for name, values in space.items()}
        sweep = Sweep.model_validate(given)
        _check_sections(sweep)
        return sweep.model_copy(update={"space": {name: _checked(sweep, name) for name in sweep.space}})
    except (ValidationError, InputError) as error:
        raise InputError(f"{path}: {one_line(error)}") from None


def shareable(values: dict[str, Any]) -> dict[str, Any]:
    """Settings without their keys. Each key in an MCP command or URL gives way to an environment variable."""
    numbers = count(1)

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [plain(name, item) for item in value]
        if name == "mcp" and isinstance(value, str) and (not value.lower().endswith(".json") or " " in value):
            from engine.tools.mcp.config import read_servers

            for key in (key for _, server in read_servers(value) for key in server.secrets()):
                if "[key]" in (blanked := redact(value, [key])):
                    value = blanked.replace("[key]", f"${{MCP_KEY_{next(numbers)}}}")
            return value
        return without_keys(value) if isinstance(value, str) else value

    return {name: plain(name, value) for name, value in values.items() if name not in _KEYS}


def _check_sections(sweep: Sweep) -> None:
    for section, names in _RESERVED.items():
        if taken := set(names) & set(getattr(sweep, section) or ()):
            raise InputError(f"{section}: the sweep decides {min(taken)}; leave it out")
    for section in ("tune_on", "test_on"):
        if other := getattr(sweep, section).keys() - set(_OF_A_SPLIT):
            raise InputError(f"{section}: {min(other)} belongs under infer; a split has {', '.join(_OF_A_SPLIT)}")
    if sweep.train is not None and sweep.rl is not None:
        raise InputError("a sweep has `train` or `rl`, not both; fine-tune first, and give that model to `rl`")
    if sweep.trainer:
        sweep.train_settings({})
        models = {"backbone_model", *(("model_path", "lora_path") if sweep.rl is None else ())}
        if named := models & {*sweep.infer, *sweep.space}:
            raise InputError(f"each trial runs the model that it has trained; leave out {min(named)}")
    sweep.run_settings({}, "tune")
    sweep.run_settings({}, "test")
    sweep.judge_settings("checked")


def _checked(sweep: Sweep, name: str) -> list[Any] | Range:
    """The values as their setting reads them: to YAML, 1e-4 is text."""
    (section, own), values = _section_of(name), sweep.space[name]
    owners = [each for each in (sweep.trainer, *_TRAINERS) if each and name in _TRAINERS[each].model_fields]
    if name != own:
        if section != sweep.trainer:
            raise InputError(f"space: {name} needs {'an' if section == 'rl' else 'a'} `{section}` section")
        kind = _TRAINERS[section]
        fixed = own in (*_RESERVED[section], *kind.names_in(RUNNING)) or (
            own in kind.model_fields and bool(kind.note(own, "env"))
        )
    elif name not in Settings.model_fields and owners:
        raise InputError(f"space: write {name} as {owners[0]}.{name}")
    else:
        group = Settings.note(name, "group") if name in Settings.model_fields else None
        fixed = group in (FILES, TASKS, RUNNING) or bool(group and Settings.note(name, "env"))
    if fixed or (isinstance(values, list) and any(shareable({own: value}) != {own: value} for value in values)):
        raise InputError(f"space: {name} must be the same in every trial")

    def read(value: Any) -> Any:
        point = {name: value}
        try:
            loaded = sweep.train_settings(point) if name != own else sweep.run_settings(point, "tune")
        except InputError as error:
            raise InputError(f"space: {error}") from None
        parsed = getattr(loaded, own, value)
        return parsed if isinstance(parsed, int | float) else value

    if isinstance(values, Range):
        ends = [read(values.low), read(values.high)]
        if not all(type(end) in (int, float) for end in ends):
            raise InputError(f"space: {name} is not a number, so it takes a list")
        return values.model_copy(update={"low": ends[0], "high": ends[1]})
    choices = list(map(read, values))
    if len(set(map(repr, choices))) < len(choices):
        raise InputError(f"space: {name} lists a value twice")
    return choices
