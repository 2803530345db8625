"""`GET /health` and `GET /status`."""

from fastapi import APIRouter, Response

from relight.core.errors import EngineUnavailableError
from relight.server.gate import SHUTTING_DOWN
from relight.server.openai.models import Served
from relight.server.replies import json_response

router = APIRouter()


@router.get("/health")
async def health(served: Served) -> Response:
    if failure := SHUTTING_DOWN if served.gate.draining else served.llm.failure:
        raise EngineUnavailableError(failure)
    return Response()


@router.get("/status")
def status(served: Served) -> Response:  # not async: it may wait a moment for the engine
    return json_response(served.llm.status())
