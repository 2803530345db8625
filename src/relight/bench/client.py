"""A streaming client of the completions and chat routes, which notes when each chunk comes."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from relight.core.errors import RelightError, brief

LONGEST_EVENT = 2**24  # bytes; a reader that lags gets many tokens in one
LONGEST_QUOTE = 400  # characters of a server's error
KEEP_ALIVE = 2  # seconds; under uvicorn's 5, so that no request goes out on a connection that is being closed
METRICS_TIMEOUT = 5  # seconds
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class ReplyError(RelightError):
    """The server could not be reached, refused, or did not finish. The message is one line, safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(message.split())[:LONGEST_QUOTE]))


class UnauthorizedError(ReplyError):
    """The server wants a key, or another one."""


class Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the former name


class Logprobs(msgspec.Struct):
    tokens: tuple[str, ...] = ()


class Choice(msgspec.Struct):
    text: str | None = None
    delta: Delta | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta.reasoning or self.delta.reasoning_content or "") if self.delta else ""


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None  # "error" from older servers


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None


class ModelList(msgspec.Struct):
    data: list[ModelCard]


decode_chunk = msgspec.json.Decoder(Chunk).decode


@dataclass
class Reply:
    text: str = ""
    tokens: list[str] = field(default_factory=list)  # if logprobs were asked for
    token_ids: list[int] = field(default_factory=list)  # if `return_token_ids` was asked for
    times: list[float] = field(default_factory=list)
    usage: Usage | None = None
    finish_reason: str | None = None
    error: str | None = None


def printable(text: str) -> str:
    """With its control characters spelt out, so that it cannot drive a terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def connect(url: str | None, patience: float | None, api_key: str | None = None) -> aiohttp.ClientSession:
    """Any number of connections, each of which may be silent for `patience` seconds. Routes are relative to `url`."""
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
        timeout=aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def fetch_status(session: aiohttp.ClientSession) -> dict[str, Any]:
    try:
        async with _request(session, "GET", "/status") as response:
            status: dict[str, Any] = await response.json()
            return status
    except ReplyError as error:
        raise ReplyError(f"cannot read the server's status: {error}") from None


async def fetch_metrics(session: aiohttp.ClientSession, route: str) -> str:
    """Empty where the server has none to give."""
    try:
        async with asyncio.timeout(METRICS_TIMEOUT), _request(session, "GET", route) as response:
            return (await response.read()).decode(errors="replace")
    except (ReplyError, TimeoutError):
        return ""


async def first_model(session: aiohttp.ClientSession, route: str) -> ModelCard:
    try:
        async with _request(session, "GET", route) as response:
            return msgspec.json.decode(await response.read(), type=ModelList).data[0]
    except ReplyError as error:
        raise type(error)(f"cannot list the models at {route}: {error}") from None
    except IndexError:
        raise ReplyError(f"{route} lists no model") from None


async def stream(
    session: aiohttp.ClientSession,
    body: dict[str, Any],
    reply: Reply,
    *,
    route: str = "/v1/completions",
    clock: Callable[[], float] = time.time,
    leave: bool = False,
) -> Reply:
    """Fill `reply` as the chunks come. With `leave`, disconnect after the first."""
    try:
        async with aclosing(chunks(session, route, body)) as arriving:
            async for chunk in arriving:
                _take(chunk, clock(), reply)
                if leave:
                    break
    except ReplyError as error:
        reply.error = str(error)
    return reply


async def chunks(session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    """Raises `ReplyError` unless the stream brings a finish reason and no error."""
    finish_reason, rest = None, b""
    async with _request(session, "POST", route, body | {"stream": True}) as response:
        while received := await response.content.readany():  # far cheaper than reading line by line
            *lines, rest = (rest + received).split(b"\n")
            if len(rest) > LONGEST_EVENT:
                raise ReplyError(f"the stream has a line of more than {LONGEST_EVENT} bytes")
            for line in lines:
                if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"[DONE]", b""):
                    continue
                chunk = decode_chunk(data)
                if chunk.error or chunk.object == "error":
                    raise ReplyError(_complaint(data))
                for choice in chunk.choices or ():
                    finish_reason = choice.finish_reason or finish_reason
                yield chunk
    if not finish_reason:
        raise ReplyError("the stream ended with no finish reason")
    if finish_reason in ("abort", "error"):
        raise ReplyError(f"the stream ended with the finish reason {finish_reason!r}")


def _take(chunk: Chunk, now: float, reply: Reply) -> None:
    reply.usage = chunk.usage or reply.usage
    for choice in chunk.choices or ():
        text = choice.reasoning + choice.content
        if choice.delta and choice.delta.role and not (text or choice.finish_reason or reply.times):
            continue  # a chat's opening, which stands for no token
        reply.times.append(now)
        reply.text += text
        reply.tokens += choice.logprobs.tokens if choice.logprobs else ()
        reply.token_ids += choice.token_ids or ()
        reply.finish_reason = choice.finish_reason or reply.finish_reason


@asynccontextmanager
async def _request(
    session: aiohttp.ClientSession, method: str, route: str, body: dict[str, Any] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """A response with status 200. Whatever goes wrong with it, or in decoding it, becomes a `ReplyError`."""
    try:
        data = body and aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        async with session.request(method, route, data=data) as response:
            if response.status != 200:
                kind = UnauthorizedError if response.status in (401, 403) else ReplyError
                raise kind(f"status {response.status}: {_complaint(await response.read()) or response.reason}")
            yield response
    except TimeoutError:
        raise ReplyError("the server was silent for too long") from None
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise ReplyError(f"{route} is not an http:// or https:// address") from None
    except aiohttp.ClientPayloadError:
        raise ReplyError("the connection broke in the middle of the reply") from None
    except msgspec.DecodeError as error:
        raise ReplyError(f"the reply is not in OpenAI's format: {error}") from None
    except (aiohttp.ClientError, ValueError) as error:  # the second for text that a header or JSON cannot carry
        raise ReplyError(brief(error)) from None


def _complaint(data: bytes) -> str:
    """The message in an error's body, wherever this server puts it."""
    try:
        found = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return data.decode(errors="replace").strip()
    for key in "error", "detail", "message":
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return str(found)
