"""Builds the ASGI application from the routes and the middleware."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from relight.core.errors import RelightError
from relight.core.version import VERSION
from relight.front.async_front import AsyncFront
from relight.server import adapters, generate, health, metrics, prefix_cache, status_page, tokens
from relight.server.access import KeyMiddleware
from relight.server.access_log import AccessLog
from relight.server.anthropic import messages
from relight.server.durable.state import StateFolder
from relight.server.durable_work import DurableWork
from relight.server.encoding import Json
from relight.server.errors import error_response
from relight.server.exchange import ExchangeMiddleware
from relight.server.http_metrics import HttpMetrics
from relight.server.limiter import LimiterMiddleware, RequestLimiter
from relight.server.openai import chat, completions, models
from relight.server.openai.batches import routes as batches
from relight.server.openai.files import routes as files
from relight.server.openai.responses import routes as responses
from relight.server.origins import OriginMiddleware
from relight.server.pooling import classify, embeddings, scores
from relight.server.served import ServedModel

# The modules that have a router.
ROUTES = [
    completions,
    chat,
    responses,
    messages,
    generate,
    embeddings,
    classify,
    scores,
    files,
    batches,
    models,
    tokens,
    adapters,
    health,
    metrics,
    prefix_cache,
    status_page,
]


def create_app(llm: AsyncFront, names: list[str], limiter: RequestLimiter, state: StateFolder) -> FastAPI:
    options = limiter.options
    refusals: dict[int | str, Json] = {
        "4XX": {"description": "The request is refused, and the message names the field."}
    }
    app = FastAPI(
        title="Relight", version=VERSION, root_path=options.root_path or "", responses=refusals, redoc_url=None
    )
    app.state.served = ServedModel(llm, names, limiter)
    app.state.folder = state
    app.state.durable_work = work = DurableWork(state, app.state.served)
    app.state.response_stores, app.state.batches, app.state.background = work.stores, work.batches, work.background
    # The middleware that is added last runs first. CORS precedes the key, because a browser's preflight has no key,
    # and the key precedes the limiter, so that no body is read for a stranger. Foreign origins are refused before
    # CORS sees them, so its wildcard covers only those that may use the server.
    app.add_middleware(LimiterMiddleware, limiter=limiter)
    if options.api_key:
        app.add_middleware(KeyMiddleware, keys=options.api_key)
    origins = ["*"] if options.allowed_origins is None else options.allowed_origins
    app.add_middleware(
        CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
    )
    app.add_middleware(OriginMiddleware, options=options)
    app.state.http_metrics = HttpMetrics(route.path for module in ROUTES for route in module.router.routes)
    observers = [app.state.http_metrics.observe]
    if not options.disable_uvicorn_access_log:
        observers.append(AccessLog(options).write)
    app.add_middleware(ExchangeMiddleware, limiter=limiter, observers=observers)
    for module in ROUTES:
        app.include_router(module.router)
    for kind in RelightError, RequestValidationError, ValidationError, HTTPException:
        app.add_exception_handler(kind, _handle)
    return app


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)
