"""`toolgrove view`: finished runs with their queries paired up. A request names a row of the list, never a file."""

from collections.abc import Sequence
from dataclasses import asdict

from fastapi import FastAPI
from starlette.responses import Response

from engine.core.literals import Json
from engine.evaluation.run_set import MISSING, Attempt, Part, read_parts
from engine.web.guards import add_page, new_site
from engine.web.options import Address
from engine.web.replies import Refusal, reply


class Finished:
    """Two runs pair by subset and query id, or by id alone if each is one subset. Raises `InputError`."""

    def __init__(self, locations: Sequence[str], method: str | None = None) -> None:
        self._runs = [read_parts(location, method) for location in locations]
        by_subset = any(len(parts) > 1 for parts in self._runs)
        rows: dict[tuple[str, str], list[Part | None]] = {}
        for column, parts in enumerate(self._runs):
            for part in parts:
                for query_id in part.attempts:
                    rows.setdefault((part.subset * by_subset, query_id), [None] * len(self._runs))[column] = part
        self._rows = list(rows.items())

    def __len__(self) -> int:
        return len(self._rows)

    def index(self) -> Json:
        runs = [{"name": parts[0].owner, "method": parts[0].method, "model": parts[0].model} for parts in self._runs]
        queries = []
        for (subset, query_id), parts in self._rows:
            attempts = [part.attempts[query_id] if part else MISSING for part in parts]
            text = next((attempt.answer.query for attempt in attempts if attempt.answer), "")
            queries.append({"subset": subset, "id": query_id, "text": text, "outcomes": list(map(_outcome, attempts))})
        return {"runs": runs, "queries": queries}

    def attempts(self, row: int) -> list[Json]:
        (_, query_id), parts = self._rows[row]
        return [_shown(part, query_id) for part in parts]


def _outcome(attempt: Attempt) -> str:
    if attempt.answer is None:
        return attempt.status
    if attempt.answer.text is None:
        return "gave up" if attempt.gave_up else "no answer"
    return {None: "answered", True: "solved", False: "wrong"}[attempt.solved]


def _shown(part: Part | None, query_id: str) -> Json:
    """The whole tree is read only now."""
    attempt = part.attempts[query_id] if part else MISSING
    tree = part.trajectory(query_id) if part and attempt.answer else None
    return {
        "outcome": _outcome(attempt),
        "answer": attempt.answer.text if attempt.answer else None,
        "error": attempt.error,
        "stop": attempt.stop,
        "seconds": attempt.seconds,
        "counts": dict(attempt.counts),
        "tools": attempt.answer.functions if attempt.answer else [],
        "steps": list(map(asdict, tree.rows(tree.answer))) if tree else [],
    }


def build_viewer(finished: Finished, address: Address) -> FastAPI:
    app = new_site(address, lambda error: Refusal.of(error, ()), openapi_url=None)
    add_page(app, "/", "viewer.html")

    @app.get("/queries")
    def queries() -> Response:
        return reply(finished.index())

    @app.get("/queries/{row}")
    def attempts(row: int) -> Response:
        if not 0 <= row < len(finished):
            raise Refusal(404, "there is no such row")
        return reply({"attempts": finished.attempts(row)})

    return app
