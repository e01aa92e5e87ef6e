"""A run is a folder: a manifest, an answer file and a record for each query, and a Parquet summary.

The answer file is written after its record, so its presence is what makes a query done.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from engine.core.errors import InputError
from engine.core.folder import SCRATCH, Folder
from engine.core.mirror import placed
from engine.core.version import __version__
from engine.runs.identity import differences
from engine.runs.journal import JOURNAL
from engine.runs.records import Record
from engine.runs.settings import Settings
from engine.search.budget import Counts
from engine.tasks.scoring import Score
from engine.toolbench.answers import answer_name

FORMAT_VERSION = 1
MANIFEST, QUERIES, SUMMARY, RECORDS = "manifest.json", "queries.json", "summary.parquet", "records"
CUT_SHORT = "cut_short"
_WAY_OUT = "choose another folder, or pass --overwrite"
_REPEATS = "this run has made irreversible calls, which a fresh one would make again"


def refuse_if_temporary(flag: str, folder: Folder) -> None:
    """`ray job submit` runs in a copy of the working folder, which Ray deletes afterwards."""
    if "/runtime_resources/working_dir_files/" in folder.name:
        raise InputError(f"{flag} is inside Ray's temporary copy of the working folder; give an absolute path or a URI")


class RunStore:
    def __init__(self, location: str, method: str) -> None:
        self.folder = Folder(location)
        self._method = method
        refuse_if_temporary("--output_answer_file", self.folder)

    def open(self, identity: dict[str, Any], query_ids: Sequence[str], settings: Settings) -> list[str]:
        """Start a run here, or check that the one which is here has the same identity. The folder must be claimed.

        Returns the ids of all the folder's queries, of which a rerun with a lower limit has only some.
        """
        stored = self._manifest()
        earlier = stored["settings"] if stored else {}
        endings = tuple(answer_name("", method) for method in {self._method, earlier.get("method", self._method)})
        files = self.folder.sizes()
        answers = [name for name in files if name.endswith(endings)]
        journals = [f"{JOURNAL}/{name}" for name in self.folder.sizes(JOURNAL)]
        if journals and settings.overwrite and not settings.forget_calls:
            raise InputError(
                f"{self.folder.name}: it cannot be overwritten: {_REPEATS}; the same command without that flag resumes"
            )
        resuming = bool(answers or journals or earlier == identity) and not settings.overwrite
        if resuming and not stored:
            raise InputError(
                f"{self.folder.name}: it holds results but no {MANIFEST}; {'restore it' if journals else _WAY_OUT}"
            )
        if not stored and QUERIES in files:
            raise InputError(f"{self.folder.name}: a run would replace its {QUERIES}; choose another folder")
        if changed := differences(earlier if resuming else {}, identity, settings.unchanged):
            changes = "; ".join(f"{name} was {earlier[name]}, now {identity[name]}" for name in changed)
            otherwise = f"undo the change: {_REPEATS}" if journals else _WAY_OUT
            raise InputError(
                f"{self.folder.name}: it holds a run with other settings ({changes}). If that cannot change the "
                f"answers, resume with `--unchanged {' '.join(changed)}`; if it can, {otherwise}"
            )
        self.folder.create(RECORDS, JOURNAL)
        if resuming:
            query_ids = list(dict.fromkeys([*_decode(self.folder.read(QUERIES)).get("query_ids", ()), *query_ids]))
        else:
            records = [f"{RECORDS}/{name}" for name in self.folder.sizes(RECORDS)] if stored else []
            list(self.folder.each(self.folder.delete, (*answers, *records, *journals)))
        # `preprocess` needs the model's chat template.
        model_path = settings.model_path and placed(settings.model_path)
        manifest = {
            "toolgrove_run": FORMAT_VERSION,
            "created_by": __version__,
            "settings": identity,
            "model_path": model_path,
        }
        if not (resuming and earlier == identity):
            self.folder.write(MANIFEST, _encode(manifest))
        self.folder.write(QUERIES, _encode({"toolgrove_run": FORMAT_VERSION, "query_ids": query_ids}))
        return list(query_ids)

    def note_cut_short(self, query_ids: Sequence[str]) -> None:
        """Outages have stopped the run, so the queries that it did not reach are no misses of the model's."""
        self.folder.write(QUERIES, _encode({"toolgrove_run": FORMAT_VERSION, "query_ids": query_ids, CUT_SHORT: True}))

    def tried(self) -> set[str]:
        """The ids of the queries that have a record, of a failure or not."""
        return {name.removesuffix(".json") for name in self.folder.sizes(RECORDS)}

    def implies_finish(self) -> bool:
        """Whether there are results here of a run that names no protocol, and so offered Finish."""
        stored = self._manifest()
        return bool(
            stored
            and "protocol" not in stored["settings"]
            and (self.folder.sizes(RECORDS) or self.folder.sizes(JOURNAL))
        )

    def _manifest(self) -> dict[str, Any] | None:
        data = self.folder.read(MANIFEST)
        if data is None:
            return None
        if not data and not self.folder.sizes(RECORDS) and not self.folder.sizes(JOURNAL):
            return None
        manifest = _decode(data)
        if "toolgrove_run" in manifest and manifest["toolgrove_run"] != FORMAT_VERSION:
            raise InputError(
                f"{self.folder.name}/{MANIFEST}: run format {manifest['toolgrove_run']} needs a later release"
            )
        if "toolgrove_run" not in manifest or not isinstance(manifest.get("settings"), dict):
            raise InputError(f"{self.folder.name}/{MANIFEST}: not the manifest of a run; choose another folder")
        return manifest

    def finished(self, ids: Iterable[str]) -> dict[str, Record]:
        """The records of those queries that have a whole answer."""
        sizes = self.folder.sizes()

        def whole(query_id: str) -> Record | None:
            record, size = self.record(query_id), sizes[answer_name(query_id, self._method)]
            intact = record and record.whole and (size == record.answer_bytes or self.answer(query_id))
            return record if intact else None

        present = [query_id for query_id in ids if sizes.get(answer_name(query_id, self._method))]
        return {record.query_id: record for record in self.folder.each(whole, present) if record}

    def done(self, query_id: str) -> Record | None:
        """The record of a query that has a whole answer."""
        record = self.record(query_id)
        return record if record and record.whole and self.answer(query_id) else None

    def mark(self, query_id: str) -> str:
        """A note on a query that outlives the process which set it, but not the run."""
        return (self.folder.read(f"{SCRATCH}/{query_id}.mark") or b"").decode()

    def set_mark(self, query_id: str, mark: str) -> None:
        self.folder.write(f"{SCRATCH}/{query_id}.mark", mark.encode())

    def record(self, query_id: str) -> Record | None:
        fields = _decode(self.folder.read(f"{RECORDS}/{query_id}.json"))
        try:
            counts = Counts(**fields.pop("counts"))
            score = fields.pop("score", None)
            fields["in_doubt"] = tuple(fields.get("in_doubt", ()))
            return Record(**fields, counts=counts, score=score and Score(**score))
        except (KeyError, TypeError):
            return None

    def answer(self, query_id: str) -> dict[str, Any] | None:
        return _decode(self.folder.read(answer_name(query_id, self._method))) or None

    def save(self, record: Record, answer: dict[str, Any] | None = None) -> Record:
        data = _encode(answer) if answer else b""
        record = replace(record, answer_bytes=len(data))
        self.folder.write(f"{RECORDS}/{record.query_id}.json", _encode(asdict(record)))
        if data:
            self.folder.write(answer_name(record.query_id, self._method), data)
        return record


def _encode(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode()


def _decode(data: bytes | None) -> dict[str, Any]:
    """Empty for a file that is missing or damaged."""
    try:
        value = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
