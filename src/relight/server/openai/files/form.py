"""Reads an upload's `multipart/form-data` body. The body lies in a temporary file, so its size takes no memory."""

import asyncio
import os
import re
from contextlib import ExitStack
from email.utils import unquote
from typing import IO, NamedTuple

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from relight.core.errors import InvalidRequestError
from relight.server.limiter import BODY_TIMEOUT, SMALL_BODY, RequestLimiter
from relight.server.once_log import quoted

MAX_FIELDS = 16
MAX_HEAD_BYTES = 2**12  # of one field's headers
SEARCH_BYTES = 2**20
PARAMETER = re.compile(r""";\s*([^\s;=]+)=("(?:[^"\\]|\\.)*"|[^\s;"]+)""")


class Field(NamedTuple):
    filename: str | None
    start: int  # of its content in the body
    size: int


def boundary_of(request: Request) -> bytes:
    content_type = request.headers.get("content-type", "")
    boundary = _parameters(content_type).get("boundary")
    if not content_type.lower().startswith("multipart/form-data") or not boundary:
        raise InvalidRequestError("the body must be multipart/form-data, with the fields file and purpose", "file")
    return boundary.encode("latin-1")


def _parameters(header: str) -> dict[str, str]:
    """Read a header's parameters. The `email` package would decode what forms do not encode, and raises on some."""
    return {name.lower(): unquote(value) for name, value in PARAMETER.findall(header)}


def too_large(max_bytes: int) -> HTTPException:
    return HTTPException(413, f"the file is over the limit of {max_bytes} bytes; --max-file-bytes raises it")


async def spool(request: Request, body: IO[bytes], limiter: RequestLimiter, held: ExitStack) -> None:
    """Write a request's body to a file. Its bytes count against the limiter until `held` closes."""
    max_bytes, size = limiter.options.max_file_bytes, 0
    counted = held.enter_context(ExitStack())  # It has one hold, however many pieces a slow client sends.
    declared, pieces = int(request.headers.get("content-length", 0)), request.stream()
    try:
        while max(declared, size) <= max_bytes + SMALL_BODY:
            async with asyncio.timeout(BODY_TIMEOUT):
                if not (piece := await anext(pieces, b"")):
                    return await asyncio.to_thread(body.flush)
            counted.close()
            counted.enter_context(limiter.upload_bytes.hold(size + len(piece)))
            size += await asyncio.to_thread(body.write, piece)
    except TimeoutError:
        raise HTTPException(408, f"nothing more of the body came for {BODY_TIMEOUT} s") from None
    except ClientDisconnect:
        raise HTTPException(400, "the client left before its body had come") from None
    raise too_large(max_bytes)


def find_fields(body: IO[bytes], boundary: bytes) -> dict[str, Field]:
    """Find each field of a form by its name."""
    fields: dict[str, Field] = {}
    delimiter = b"\r\n--" + boundary
    position = _find(body, delimiter[2:], 0) + len(delimiter[2:])
    for _ in range(MAX_FIELDS + 1):
        head, blank_line, _content = os.pread(body.fileno(), MAX_HEAD_BYTES, position).partition(b"\r\n\r\n")
        if head.startswith(b"--"):
            return fields
        start = position + len(head) + len(blank_line)
        if not blank_line or (end := _find(body, delimiter, start)) < 0:
            break
        disposition = re.search(r"(?im)^content-disposition:.*", head.decode(errors="replace"))
        parameters = _parameters(disposition[0] if disposition else "")
        name = parameters.get("name", "")
        if name in fields:
            raise InvalidRequestError(f"the form has the field {quoted(name)} twice; upload one file at a time", "file")
        fields[name] = Field(parameters.get("filename"), start, end - start)
        position = end + len(delimiter)
    raise InvalidRequestError(f"the body is not a whole multipart form of up to {MAX_FIELDS} fields", "file")


def _find(body: IO[bytes], wanted: bytes, start: int) -> int:
    while piece := os.pread(body.fileno(), SEARCH_BYTES + len(wanted), start):
        if (found := piece.find(wanted)) >= 0:
            return start + found
        start += SEARCH_BYTES
    return -1
