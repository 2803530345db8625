"""`GET /health`, `/ping`, `/status`, `/load` and `/version`."""

from fastapi import APIRouter, Request, Response

from relight.core.errors import EngineUnavailableError
from relight.core.version import VERSION
from relight.server.access import KEY_DIGEST
from relight.server.encoding import json_response
from relight.server.limiter import SHUTTING_DOWN
from relight.server.served import Served

router = APIRouter()


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(request: Request, served: Served) -> Response:
    """Answer 200 while requests are accepted, and otherwise 503."""
    if served.limiter.draining:
        raise EngineUnavailableError(SHUTTING_DOWN)
    if failure := served.llm.failure:
        # This route needs no key, and the cause may name paths and nodes.
        may_know = not served.options.api_key or KEY_DIGEST in request.scope
        raise EngineUnavailableError(failure if may_know else "no engine is serving; send an API key to learn why")
    return Response()


@router.get("/status")
def status(served: Served) -> Response:  # It is not async, since it may wait a moment for the engine.
    return json_response(served.llm.status())


@router.get("/load")
async def load(served: Served) -> Response:
    return json_response({"server_load": served.limiter.num_requests})


@router.get("/version")
async def version() -> Response:
    return json_response({"version": VERSION})
