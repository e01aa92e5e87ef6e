"""Read the attempts that a path holds: a run of ours, upstream's answer files, or converted answers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.folder import Folder, below
from engine.evaluation.attempts import MISSING, Attempt, from_answer_file, from_converted, with_record
from engine.runs.store import CUT_SHORT, FORMAT_VERSION, MANIFEST, QUERIES, RECORDS
from engine.toolbench.answers import answer_name
from engine.toolbench.converted import expecting, read_converted
from engine.toolbench.subsets import SUBSETS, id_order

WHOLE = "all"
_UNREACHED = Attempt(status="failed", error="outages stopped the run before this query")
_ANSWER_FILE = re.compile(r"([^_.][^_]*)_(.+)\.json")


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """One subset of a run, once. `owner` is the name that the run takes if it is given none.

    `listed` says that `attempts` has every query that was meant to run, and not only those with a file.
    """

    place: str
    owner: str
    subset: str
    attempts: dict[str, Attempt]
    listed: bool = False
    method: str | None = None
    model: str | None = None


class _Source(Folder):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.location = location
        self.files = sorted(name for name in self.sizes() if not name.startswith("."))

    def children(self) -> list["_Source"]:
        names = sorted(info.base_name for info in self.entries() if not info.is_file)
        return [_Source(below(self.location, name)) for name in names if not name.startswith(".")]

    def load(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.read(name) or b"")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name}/{name}: not valid JSON ({one_line(error)})") from None
        if not isinstance(value, dict):
            raise InputError(f"{self.name}/{name}: expected one JSON object")
        return value


def read_parts(location: str, method: str | None = None) -> list[Part]:
    """`location` is one subset, as a folder or a converted file, or a folder of either."""
    if "://" not in location and not (path := Path(location).expanduser()).is_dir():
        if not path.exists():
            raise InputError(f"{location}: no such file or folder")
        return [_converted(path.absolute(), alone=True)]
    source = _Source(location)
    if part := _run(source, method, alone=True):
        return [part]
    parts = [part for child in source.children() if (part := _run(child, method, alone=False))]
    if not parts and source.local:
        parts = [_converted(Path(source.name, name), alone=False) for name in source.files if name.endswith(".json")]
    if not parts:
        raise InputError(f"{source.name}: it holds no run, no answer files and no converted answers")
    return parts


def read_answers(location: str, method: str) -> dict[str, Attempt]:
    """The attempts in one folder whose file names hold `method`."""
    source = _Source(location)
    part = _run(source, method, alone=True)
    if part is None or method not in (part.method or ""):
        raise InputError(f"{source.name}: there is no answer file with {method} in its name")
    return part.attempts


def _names(path: Path, name: str, alone: bool) -> tuple[str, str]:
    """The owner and the subset."""
    return (name, WHOLE) if alone and name not in SUBSETS else (path.parent.name, name)


def _converted(path: Path, *, alone: bool) -> Part:
    owner, subset = _names(path, path.stem, alone)
    attempts = {key: from_converted(answer) for key, answer in read_converted(path).items()}
    return Part(place=str(path), owner=owner, subset=subset, attempts=attempts)


def _run(source: _Source, wanted: str | None, *, alone: bool) -> Part | None:
    settings = run_settings(source.load(MANIFEST) if MANIFEST in source.files else {}, source.name)
    if settings:
        method, ending = settings["method"], answer_name("", settings["method"])
        names = {name.removesuffix(ending): name for name in source.files if name.endswith(ending)}
    elif found := _upstream_files(source, wanted):
        method, names = found
    else:
        return None

    def answered(key: str) -> Attempt:
        with expecting(f"{source.name}/{names[key]}", "an answer file"):
            return from_answer_file(source.load(names[key]), method)

    def recorded(key: str) -> Attempt:
        with expecting(f"{source.name}/{RECORDS}/{key}.json", "a record"):
            return with_record(attempts.get(key, MISSING), source.load(f"{RECORDS}/{key}.json"))

    attempts = dict(zip(names, source.each(answered, names), strict=True))
    records = source.sizes(RECORDS) if settings else ()
    keys = [name.removesuffix(".json") for name in records if name.endswith(".json") and not name.startswith(".")]
    attempts |= dict(zip(keys, source.each(recorded, keys), strict=True))
    if listed := bool(settings) and QUERIES in source.files:
        with expecting(f"{source.name}/{QUERIES}", "a list of queries"):
            queries = source.load(QUERIES)
            attempts = dict.fromkeys(queries["query_ids"], _UNREACHED if queries.get(CUT_SHORT) else MISSING) | attempts
    owner, subset = _names(Path(source.name), Path(source.name).name, alone)
    if settings.get("task"):
        subset = re.sub(r"[^\w.-]+", "_", str(settings["task"]))
    return Part(
        place=source.name,
        owner=owner,
        subset=subset,
        attempts={key: attempts[key] for key in sorted(attempts, key=id_order)},
        listed=listed,
        method=method,
        model=settings.get("model"),
    )


def run_settings(manifest: dict[str, Any], folder: str) -> dict[str, Any]:
    """Empty unless the manifest is that of a run of ours."""
    if "toolgrove_run" not in manifest:
        return {}
    if manifest["toolgrove_run"] != FORMAT_VERSION:
        raise InputError(f"{folder}/{MANIFEST}: run format {manifest['toolgrove_run']} needs a later release")
    with expecting(f"{folder}/{MANIFEST}", "the manifest of a run"):
        return manifest["settings"] | {"method": str(manifest["settings"]["method"])}


def _upstream_files(source: _Source, wanted: str | None) -> tuple[str, dict[str, str]] | None:
    """The method, and its files by query id. `wanted` may be part of a method, but `CoT@1` is not `CoT@10`."""
    methods: dict[str, dict[str, str]] = {}
    for name in source.files:
        match = _ANSWER_FILE.fullmatch(name)
        if match and any(word in match[2] for word in ("CoT", "DFS", wanted) if word):
            methods.setdefault(match[2], {})[match[1]] = name
    if not methods:
        return None
    chosen = [wanted] if wanted in methods else [method for method in methods if (wanted or "") in method]
    if len(chosen) != 1:
        raise InputError(f"{source.name}: it holds answers of {', '.join(sorted(methods))}; choose one with --method")
    return str(chosen[0]), methods[str(chosen[0])]
