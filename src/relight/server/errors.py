"""Errors as OpenAI's clients expect them."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from relight.core.errors import EngineError, EngineUnavailableError, InvalidRequestError

logger = logging.getLogger(__name__)

TYPES = {404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message, param, code = str(error), None, None
    match error:
        case InvalidRequestError():
            status, param, code = 400, error.param, error.code
        case RequestValidationError():
            status, (message, param) = 400, _first_problem(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case EngineError():
            status = 503 if isinstance(error, EngineUnavailableError) else 500
        case _:
            logger.error("a request failed", exc_info=error)
            status, message = 500, "internal error; the server's log has the cause"
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    kind = TYPES.get(status, "BadRequestError")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code or status}}


def _first_problem(error: RequestValidationError) -> tuple[str, str | None]:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}", None
    if len(problem["loc"]) < 2:
        return "the body must be a JSON object, sent as application/json", None
    field = problem["loc"][1]
    return f"{field}: {problem['msg']}", field
