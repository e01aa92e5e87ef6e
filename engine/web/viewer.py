"""`toolgrove view` as an ASGI application. A request names a row of the list, and never a file."""

from fastapi import FastAPI
from starlette.responses import Response

from engine.web.finished import Finished
from engine.web.options import Address
from engine.web.replies import Refusal, reply
from engine.web.site import add_page, new_site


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
