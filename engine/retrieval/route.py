"""`POST /retrieve`: `{query, top_k, excluded_tools}` gives `{hits}`, and a refusal gives `{error}`."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.retrieval.lookup import Lookup, Retriever

ROUTE = "/retrieve"
MAX_TOP_K = 10_000


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    query: str
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] = 5
    excluded_tools: tuple[str, ...] = ()


async def respond(request: Request, retriever: Retriever) -> Response:
    """For a request that has passed the guards."""
    if request.method != "POST":
        return _reply(405, {"error": "use POST"}, Allow="POST")
    try:
        body = _Body.model_validate_json(await request.body())
        hits = await retriever.retrieve(Lookup(body.query, body.top_k, body.excluded_tools))
    except (ValidationError, ToolgroveError) as error:
        return _reply(400 if isinstance(error, ValidationError | InputError) else 500, {"error": one_line(error)})
    return _reply(200, {"hits": [hit.row() for hit in hits]})


def _reply(status: int, body: dict[str, Any], **headers: str) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")
