"""The ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from relight.core.errors import RelightError
from relight.core.version import VERSION
from relight.front.async_llm import AsyncLLM
from relight.server import health
from relight.server.gate import Gate, GateMiddleware
from relight.server.openai import chat, completions, models
from relight.server.replies import error_response


def create_app(llm: AsyncLLM, names: list[str], gate: Gate) -> FastAPI:
    app = FastAPI(title="Relight", version=VERSION)
    app.state.served = models.ServedModel(llm, names, gate)
    app.add_middleware(GateMiddleware, gate=gate)
    for module in completions, chat, models, health:
        app.include_router(module.router)
    for kind in RelightError, RequestValidationError, HTTPException:
        app.add_exception_handler(kind, _handle)
    return app


async def _handle(_: Request, error: Exception) -> Response:
    return error_response(error)
