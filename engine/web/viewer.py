"""`toolgrove view`: runs as their folders hold them now. A request names a run and a query, never a file."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Query
from starlette.responses import Response

from engine.core.literals import Json
from engine.evaluation.run_set import MISSING, WHOLE, Attempt, Known, Part, read_parts
from engine.web.guards import add_page, new_site
from engine.web.options import Address
from engine.web.replies import Refusal, reply

#: How the names of ToolBench's subsets begin.
_SUBSET = re.compile(r"G[123](_|\.|$)")


@dataclass(frozen=True, slots=True)
class _Run:
    """`attempts` are by subset and query id. Only ToolBench's subsets are named."""

    about: Json
    attempts: dict[tuple[str, str], Attempt]


class Finished:
    """The attempts that runs have finished so far. Raises `InputError`."""

    def __init__(self, locations: Sequence[str], method: str | None = None) -> None:
        self._locations, self._method = locations, method
        self._known: Known = {}
        self._reading = threading.Lock()
        self._runs = self._read()

    def index(self) -> Json:
        """The folders are read anew. `version` changes with anything in the rest."""
        with self._reading:
            self._runs = runs = self._read()
        listed = [
            {"name": name, **run.about, "queries": [_line(*key, attempt) for key, attempt in run.attempts.items()]}
            for name, run in runs.items()
        ]
        return {"version": hashlib.sha256(json.dumps(listed).encode()).hexdigest(), "runs": listed}

    def attempts(self, query_id: str, names: Sequence[str] = (), subsets: Sequence[str] = ()) -> list[Json]:
        """Those of the named runs, or of all, each in its subset. A verdict and its tree come from one reading."""
        runs = self._runs
        wanted = zip(names or runs, subsets or [""] * len(names or runs), strict=False)
        found = [runs[name].attempts.get((subset, query_id)) if name in runs else None for name, subset in wanted]
        if not any(found):
            raise Refusal(404, "there is no such query")
        return [_shown(attempt or MISSING) for attempt in found]

    def _read(self) -> dict[str, _Run]:
        found = [run for place in self._locations for run in _grouped(read_parts(place, self._method, self._known))]
        alike, runs = Counter(name for name, _ in found), dict[str, _Run]()
        for number, (name, parts) in enumerate(found, 1):
            subsets = [part.subset if _is_subset(part) else "" for part in parts]
            attempts = {(s, key): a for s, part in zip(subsets, parts, strict=True) for key, a in part.attempts.items()}
            about = {"method": parts[0].method, "model": parts[0].model}
            runs[name if alike[name] == 1 else f"{name} ({number})"] = _Run(about, attempts)
        return runs


def _is_subset(part: Part) -> bool:
    return bool(_SUBSET.match(part.subset))


def _grouped(parts: list[Part]) -> Iterator[tuple[str, list[Part]]]:
    """Each run's name and parts. In a folder, ToolBench's subsets make one run, and whatever else is a run itself."""
    subsets: dict[tuple[str | None, str | None], list[Part]] = {}
    for part in parts:
        if _is_subset(part):
            subsets.setdefault((part.method, part.model), []).append(part)
        else:
            yield part.owner if part.subset == WHOLE else Path(part.place).name.removesuffix(".json"), [part]
    yield from ((group[0].owner, group) for group in subsets.values())


def _outcome(attempt: Attempt) -> str:
    if attempt.answer is None:
        return attempt.status
    if attempt.answer.text is None:
        return "gave up" if attempt.gave_up else "no answer"
    return {None: "answered", True: "solved", False: "wrong"}[attempt.solved]


def _totals(attempt: Attempt) -> Json:
    totals = {"tokens": attempt.counts.get("tokens"), "seconds": attempt.seconds}
    return {"query": attempt.query, "outcome": _outcome(attempt), "reason": attempt.error or attempt.reason, **totals}


def _line(subset: str, query_id: str, attempt: Attempt) -> Json:
    return {"subset": subset, "id": query_id, "size": len(attempt.tree) if attempt.answer else None, **_totals(attempt)}


def _shown(attempt: Attempt) -> Json:
    answer, steps = attempt.answer.text if attempt.answer else None, list(map(asdict, attempt.tree))
    return {"answer": answer, "steps": steps, **attempt.about, **_totals(attempt)}


def build_viewer(finished: Finished, address: Address) -> FastAPI:
    app = new_site(address, lambda error: Refusal.of(error, ()), openapi_url=None)
    add_page(app, "/", "viewer.html")

    @app.get("/queries")
    def queries(known: str = "") -> Response:
        index = finished.index()
        return reply({"version": known} if index["version"] == known else index)

    @app.get("/queries/{query_id:path}")
    def attempts(
        query_id: str, run: Annotated[tuple[str, ...], Query()] = (), subset: Annotated[tuple[str, ...], Query()] = ()
    ) -> Response:
        return reply({"attempts": finished.attempts(query_id, run, subset)})

    return app
