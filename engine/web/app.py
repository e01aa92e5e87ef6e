"""The service as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse, Response

from engine.execution import DEFAULT_IN_FLIGHT, fitted
from engine.models.loading import build_model
from engine.retrieval.lookup import Corpus
from engine.web.agent import MAX_ATTEMPTS, MAX_TEXT, MAX_TOP_K, MAX_WIDTH, ServicePlan
from engine.web.chat_routes import chat_routes
from engine.web.guards import MAX_BODY_BYTES, add_page, new_site
from engine.web.replies import REFUSALS, reply
from engine.web.search_routes import search_routes
from engine.web.service import Service


class Readiness(BaseModel):
    ready: bool
    waiting_for: list[str]


class Info(BaseModel):
    model: str
    methods: list[str] = Field(description="The first is the default")
    top_k: int | None = Field(description="The default, or null without a corpus")
    limits: dict[str, int]
    examples: list[str] = Field(description="Questions to try")


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service.running():
            yield

    app = new_site(service.options, service.refuse, lifespan=lifespan)
    # The guards check the token; this only tells the docs of it.
    documented = [Depends(HTTPBearer(auto_error=False))] if service.options.token else []
    for routes in (search_routes, chat_routes, _status_routes):
        app.include_router(routes(service), dependencies=documented)
    app.include_router(_probes(service))
    add_page(app, "/", "chat.html")
    add_page(app, "/docs", "docs.html")
    return app


def local_app(planned: ServicePlan, corpus: Corpus | None) -> FastAPI:
    """With the model and the retriever in this process."""
    retriever = corpus.index().searcher() if corpus else None
    model = build_model(planned.plan.model)
    slots = planned.plan.settings.num_thread or fitted(DEFAULT_IN_FLIGHT, model)
    return build_app(Service(planned, model, retriever, slots=slots))


def _status_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=REFUSALS, tags=["Status"])

    @router.get("/info", summary="The defaults and the limits")
    async def info() -> Info:
        agent = service.agent
        limits = {
            "body_bytes": MAX_BODY_BYTES,
            "text": MAX_TEXT,
            "top_k": MAX_TOP_K,
            "depth": service.plan.settings.single_chain_max_step,
            "width": MAX_WIDTH,
            "attempts": MAX_ATTEMPTS,
            "running": service.gate.slots,
            "waiting": service.options.max_queue,
        }
        top_k = agent.top_k if agent.retriever else None
        return Info(
            model=service.model_name, methods=agent.methods, top_k=top_k, limits=limits, examples=agent.examples
        )

    @router.get("/metrics", summary="Prometheus metrics, summed over the replicas", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await service.report(), media_type=CONTENT_TYPE_LATEST)

    return router


def _probes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.get("/healthz", summary="Whether the service is up")
    async def health() -> dict[str, bool]:
        return {"alive": True}

    @router.get(
        "/readyz",
        summary="Whether the model and the retriever answer",
        response_model=Readiness,
        responses={503: {"model": Readiness}},
    )
    async def readiness() -> Response:
        missing = await service.missing()
        status, headers = (503, {"Retry-After": "5"}) if missing else (200, {})
        return reply(Readiness(ready=not missing, waiting_for=missing).model_dump(), status, headers)

    return router
