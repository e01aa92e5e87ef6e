"""A sweep is a folder: a manifest, and for each trial its record, its runs and any model. Trial 0 has the defaults."""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Literal

from engine.core.errors import InputError
from engine.core.folder import Folder, below
from engine.core.version import __version__
from engine.runs.identity import differences
from engine.runs.journal import JOURNAL
from engine.runs.store import refuse_if_temporary
from engine.tuning.space import Point

VERSION = 1
MANIFEST, TRIALS, LOGS, TUNE_REPORT, TEST_REPORT = "sweep.json", "trials", "tensorboard", "tune", "test"
_MARK = "toolgrove_sweep"
_MAX_LABEL = 100

Status = Literal["running", "finished", "stopped", "failed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    """Over the first so many `queries`: rates in percent, and the mean tokens of a query."""

    queries: int
    pass_rate: float
    win_rate: float
    tokens: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One that ASHA has `stopped` stays so. One that has `failed` runs again with the sweep."""

    number: int
    point: Point
    status: Status = "running"
    measures: tuple[Measure, ...] = ()
    error: str | None = None

    @property
    def label(self) -> str:
        """It can name a run in a report."""
        if not self.number:
            return "defaults"
        values = (f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in self.point.items())
        return re.sub(r"[^\w .,@+-]+", "_", f"{self.number} - {', '.join(values)}")[:_MAX_LABEL].rstrip(" .")


class SweepStore:
    def __init__(self, location: str) -> None:
        self.folder = Folder(location)
        self._location = self.folder.name if self.folder.local else location
        refuse_if_temporary("--output_dir", self.folder)

    def open(
        self, identity: dict[str, Any], *, overwrite: bool, forget_calls: bool = False, unchanged: Collection[str] = ()
    ) -> None:
        """Start a sweep here, or check that the one which is here is the same."""
        stored = self._read(MANIFEST)
        if stored is None and any(not info.base_name.startswith(".") for info in self.folder.entries()):
            raise InputError(f"{self.folder.name}: it holds files of something else; choose another --output_dir")
        if stored and overwrite:
            if not forget_calls and any(name.split("/")[-2:-1] == [JOURNAL] for name, _ in self.folder.walk(TRIALS)):
                raise InputError(
                    f"{self.folder.name}: it cannot be overwritten: its trials have made irreversible calls"
                )
            for name in (TRIALS, LOGS, TUNE_REPORT, TEST_REPORT):
                self.folder.delete_folder(name)
        elif stored and self.trials():
            earlier, now = ({**given, "defaults": None} for given in (stored["settings"], identity))
            changed = differences(earlier, now)
            changed += differences(stored["settings"].get("defaults", {}), identity.get("defaults", {}), unchanged)
            if changed:
                raise InputError(
                    f"{self.folder.name}: it holds a sweep that differs in {', '.join(changed)}; "
                    "choose another --output_dir, or pass --overwrite"
                )
        self.folder.create(TRIALS)
        self._write(MANIFEST, {"created_by": __version__, "settings": identity})

    def implies_finish(self) -> bool:
        """Whether there are trials here of a sweep that names no protocol, and so offered Finish."""
        defaults = ((self._read(MANIFEST) or {}).get("settings") or {}).get("defaults")
        return bool(defaults and "protocol" not in defaults and self.trials())

    def place(self, *names: object) -> str:
        """The location of a subfolder."""
        return below(self._location, "/".join(map(str, names)))

    def trials(self) -> list[Trial]:
        names = (name.removesuffix(".json") for name in self.folder.sizes(TRIALS))
        return list(self.folder.each(self.trial, sorted(int(name) for name in names if name.isdecimal())))

    def trial(self, number: int) -> Trial:
        name = f"{TRIALS}/{number}.json"
        try:
            fields = (self._read(name) or {})["trial"]
            return Trial(**fields | {"measures": tuple(Measure(**each) for each in fields["measures"])})
        except (KeyError, TypeError):
            raise InputError(f"{self.folder.name}/{name}: not the record of a trial") from None

    def save(self, trial: Trial) -> Trial:
        self._write(f"{TRIALS}/{trial.number}.json", {"trial": asdict(trial)})
        return trial

    def _read(self, name: str) -> dict[str, Any] | None:
        if (data := self.folder.read(name)) is None:
            return None
        try:
            if (value := json.loads(data))[_MARK] == VERSION:
                return value
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"{self.folder.name}/{name}: not a sweep's file of version {VERSION}")

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        self.folder.write(name, json.dumps({_MARK: VERSION} | fields, indent=1).encode())
