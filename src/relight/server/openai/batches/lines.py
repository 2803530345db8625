"""Reads a batch's input, which has a request on each line, and words the result of a line."""

import codecs
import json
import math
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field
from starlette.exceptions import HTTPException

from relight.core import checks
from relight.core.errors import InvalidRequestError, RelightError
from relight.front.journal.objects import PAGE_BYTES
from relight.server.body import JsonObject
from relight.server.encoding import Json, json_pieces
from relight.server.errors import describe
from relight.server.limiter import check_json_size, is_plainly_small
from relight.server.replies import take

MAX_CUSTOM_ID_CHARS = 1024
MAX_RESULT_BYTES = 512 * 2**20
PAGE_LINES = 512
PEEK_BYTES = 64
# A request's fields that its prompt is made from, in the order in which templates write them.
PROMPT_FIELDS = "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt", "query"
FIRST_PREFIX_BYTES, PREFIX_GROWTH = 32, math.sqrt(2)


class BadFileError(RelightError):
    """The input is wrong as a whole, so none of it runs."""

    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.details = {"code": code, "message": message, "line": line, "param": None}


class LineBody(JsonObject):
    custom_id: str = Field(min_length=1, max_length=MAX_CUSTOM_ID_CHARS)
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


class Line(NamedTuple):
    number: int  # from 1, with the blank lines counted, as an editor shows it
    text: bytes  # empty if the line is too long
    custom_id: str | None
    rank: bytes


def read_pages(pieces: Iterable[bytes], max_bytes: int) -> Iterator[list[Line]]:
    """Yield the lines that are not blank, some at a time. A bad line is kept too, and fails when its turn comes."""
    page, size, is_first = [], 0, True
    for number, (text, is_whole) in enumerate(_split(pieces, max_bytes), 1):
        if not (text := text.removeprefix(codecs.BOM_UTF8).strip()) and is_whole:
            continue
        if is_first:
            _check_format(text[:PEEK_BYTES], number)
        is_first = False
        page.append(_index(number, text, max_bytes) if is_whole else Line(number, b"", _peek_custom_id(text), b""))
        size += len(text)
        if len(page) == PAGE_LINES or size >= PAGE_BYTES:
            yield page
            page, size = [], 0
    if is_first:
        raise BadFileError("empty_file", "the input file has no requests")
    yield page


def _split(pieces: Iterable[bytes], max_bytes: int) -> Iterator[tuple[bytes, bool]]:
    """Yield each line, or the start of one that is too long, and whether it is whole."""
    line = bytearray()
    for piece in pieces:
        *ended, rest = piece.split(b"\n")
        for end in ended:
            line += end
            yield bytes(line), len(line) <= max_bytes
            line.clear()
        line += rest[: max(max_bytes + 1 - len(line), 0)]
    yield bytes(line), len(line) <= max_bytes


def _check_format(start: bytes, number: int) -> None:
    """Refuse a file whose first line shows that it is not JSON Lines in UTF-8."""
    wanted = "it must be JSON Lines in UTF-8, with one request on each line"
    if b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadFileError("invalid_encoding", f"the input file is in UTF-16, or is not text; {wanted}", number)
    if re.match(rb"\[\s*($|[{\]])", start):
        message = f"the input file is a JSON array; {wanted}, as `jq -c '.[]'` writes it"
        raise BadFileError("invalid_json_line", message, number)
    if start == b"{":
        raise BadFileError("invalid_json_line", f"the input file has JSON that spans several lines; {wanted}", number)


def _index(number: int, text: bytes, max_bytes: int) -> Line:
    try:
        given = _decode(text, max_bytes)
    except (InvalidRequestError, HTTPException):
        return Line(number, text, _peek_custom_id(text), b"")
    body = given.get("body")
    return Line(number, text, _usable_id(given.get("custom_id")), _rank(body) if isinstance(body, dict) else b"")


def _peek_custom_id(text: bytes) -> str | None:
    """Find the id of a line that cannot be parsed, if the line starts with it."""
    found = re.match(rb'\{\s*"custom_id"\s*:\s*"([ !#-\[\]-~]+)"', text[: PEEK_BYTES + MAX_CUSTOM_ID_CHARS])
    return _usable_id(found[1].decode()) if found else None


def _usable_id(custom_id: object) -> str | None:
    try:
        text = checks.text("custom_id", custom_id)
    except InvalidRequestError:
        return None
    return text if 0 < len(text) <= MAX_CUSTOM_ID_CHARS else None


def _rank(body: Json) -> bytes:
    """Make the key by which lines are run: their priority, and then the hashes of ever longer starts of their prompts.

    Lines whose prompts start alike are thus neighbours, however long that start is, and find it in the cache.
    """
    priority = body.get("priority")
    urgency = min(max(priority, -(2**63)), 2**63 - 1) if isinstance(priority, int) else 0
    prompt = json.dumps([body[name] for name in PROMPT_FIELDS if name in body]).encode()
    rank, checksum, start, end = (urgency + 2**63).to_bytes(8), 0, 0, FIRST_PREFIX_BYTES
    while start < len(prompt):
        checksum = zlib.crc32(prompt[start:end], checksum)
        rank += checksum.to_bytes(4)
        start, end = end, int(end * PREFIX_GROWTH)
    return rank


def _decode(text: bytes, max_bytes: int) -> Json:
    if not text:
        raise HTTPException(413, f"it is over the limit of {max_bytes} bytes; --max-body-bytes raises it")
    if not is_plainly_small(text):
        check_json_size(text, max_bytes)
    try:
        given = json.loads(text.decode())
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"it is not valid JSON: {error.msg} at character {error.pos + 1}") from None
    except ValueError as error:  # It has bytes that are not UTF-8, or a number of thousands of digits.
        raise InvalidRequestError(f"it is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise InvalidRequestError("it must be a JSON object, with custom_id, method, url and body")
    return given


def parse_line(text: bytes, max_bytes: int) -> LineBody:
    line = LineBody.model_validate(_decode(text, max_bytes))
    checks.text("custom_id", line.custom_id)
    return line


def success(custom_id: str | None, reply: Json) -> bytes:
    return _result(custom_id, 200, reply, None)


def failure(custom_id: str | None, number: int, error: Exception) -> bytes:
    """Word a line's error twice: OpenAI's clients read it as the body of the response, and vLLM's as `error`."""
    status, body = describe(error, "/v1/batches")
    details = body["error"] | {"message": f"line {number}: {body['message']}", "line": number}
    return _result(custom_id, status, {"error": details}, details | {"error": details})


def not_run(custom_id: str | None, number: int, ending: str) -> bytes:
    """Word the result of a line whose batch has expired or was cancelled."""
    message = f"line {number}: the batch is {ending}, and this request had not finished"
    return _result(custom_id, None, None, {"code": f"batch_{ending}", "message": message, "line": number})


def _result(custom_id: str | None, status: int | None, body: Json | None, error: Json | None) -> bytes:
    name = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{name}", "body": body} if status else None
    result = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error}
    data = take(iter(json_pieces(result)), MAX_RESULT_BYTES + 1)
    if len(data) > MAX_RESULT_BYTES:
        raise InvalidRequestError(f"its reply is over the limit of {MAX_RESULT_BYTES} bytes; split the request")
    return data + b"\n"
