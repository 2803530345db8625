"""Errors, as each protocol's clients expect them."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from relight.core.errors import EngineError, EngineUnavailableError, InvalidRequestError, JournalError, JournalFullError
from relight.server.encoding import json_response

logger = logging.getLogger(__name__)

OPENAI_TYPES = {
    403: "PermissionDeniedError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
    507: "InsufficientStorageError",
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# The official clients repeat a request after any 500, and one that crashed engines would crash them again.
ADVICE = {503: {"retry-after": "1"}, 500: {"x-should-retry": "false"}, 401: {"www-authenticate": "Bearer"}}


def error_response(error: Exception, scope: Scope) -> Response:
    status, body = describe(error, route_of(scope))
    response = json_response(body, status)
    response.headers.update(ADVICE.get(status, {}))
    return response


def route_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def describe(error: Exception, route: str) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and the body that this route's protocol has for an error."""
    message, param, code = str(error), None, None
    match error:
        case InvalidRequestError():
            status, param, code = 400, error.param, error.code
        case RequestValidationError():
            status, (message, param) = 400, _first_problem([e | {"loc": e["loc"][1:]} for e in error.errors()])
        case ValidationError():
            status, (message, param) = 400, _first_problem(error.errors())
        case HTTPException():
            status, message = error.status_code, error.detail
        case EngineError():
            status = 503 if isinstance(error, EngineUnavailableError) else 500
        case JournalError():
            status = 507 if isinstance(error, JournalFullError) else 503
        case _:
            logger.error("a request failed", exc_info=error)
            status, message = 500, "internal error; the server's log has the cause"
    message, param = _printable(message), param and _printable(param)
    if route == "/generate":  # its benchmarks send a request again, without end, while the reply has an `error` key
        return status, {"detail": message}
    if route.startswith("/v1/messages"):
        kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    if status == 401:
        return status, {"error": "Unauthorized"}
    kind = OPENAI_TYPES.get(status, "BadRequestError")
    # vLLM's clients read the status as a number here, while the types of Responses allow only a string.
    default_code = str(status) if route.startswith("/v1/responses") else status
    details = {"message": message, "type": kind, "param": param, "code": code or default_code}
    return status, {"error": details, "object": "error", **details}  # older clients read them at the top


@contextmanager
def respelled(names: Mapping[str, str]) -> Iterator[None]:
    """Have a refusal name the field that the client sent, where the front knows it by another name."""
    try:
        yield
    except InvalidRequestError as error:
        old, message = error.param or "", str(error)
        if new := names.get(re.split(r"\W", old)[0]):
            reworded = new + message.removeprefix(old) if message.startswith(old) else f"{new}: {message}"
            error.param, error.args = new, (reworded,)
        raise


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate


def _first_problem(problems: list[Any]) -> tuple[str, str | None]:
    """Word the first of pydantic's problems, and name its field."""
    first = problems[0]
    if first["type"] == "json_invalid":
        where = f" at character {first['loc'][-1]}" if first["loc"] else ""
        return f"the body is not valid JSON: {first['ctx']['error']}{where}", None
    if not first["loc"]:
        return "the body must be a JSON object, sent as application/json", None
    # A field that may have several forms has a problem for each, and the deepest is for the form that was meant.
    field = first["loc"][0]
    problem = max((each for each in problems if each["loc"][:1] == (field,)), key=lambda each: len(each["loc"]))
    steps = (step for step in problem["loc"][1:] if step != "str" and "[" not in str(step))  # without the forms' names
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return f"{field}{path}"[:200] + f": {problem['msg']}"[:400], field[:200]
