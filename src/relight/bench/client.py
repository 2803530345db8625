"""A client of `/v1/completions` that notes when each chunk of a stream comes."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

LONGEST_EVENT = 2**24  # bytes; a reader that lags gets many tokens in one


@dataclass
class Reply:
    text: str = ""
    tokens: list[str] = field(default_factory=list)  # if logprobs were asked for
    times: list[float] = field(default_factory=list)  # since the epoch
    finish_reason: str | None = None
    error: str | None = None


def connect(url: str, patience: float) -> aiohttp.ClientSession:
    """Any number of connections, each of which may be silent for `patience` seconds."""
    timeout = aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience)
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout, read_bufsize=LONGEST_EVENT
    )


async def fetch_status(session: aiohttp.ClientSession) -> dict[str, Any]:
    async with session.get("/status") as response:
        status: dict[str, Any] = await response.json()
        return status


async def stream(session: aiohttp.ClientSession, body: dict[str, Any], reply: Reply, *, leave: bool = False) -> Reply:
    """Fill `reply` as the chunks come. With `leave`, disconnect after the first."""
    try:
        async with session.post("/v1/completions", json=body | {"stream": True}) as response:
            if response.status != 200:
                reply.error = f"status {response.status}: {await response.text()}"
                return reply
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _take(msgspec.json.decode(line[6:]), reply)
                    if leave:
                        response.close()
                        return reply
    except (aiohttp.ClientError, TimeoutError) as error:
        reply.error = repr(error)
    if not reply.finish_reason:
        reply.error = reply.error or "the stream ended with no finish reason"
    return reply


def _take(chunk: dict[str, Any], reply: Reply) -> None:
    if "error" in chunk:
        reply.error = chunk["error"]["message"]
    for choice in chunk.get("choices", ()):
        reply.times.append(time.time())
        reply.text += choice["text"]
        reply.tokens += choice["logprobs"]["tokens"] if choice["logprobs"] else ()
        reply.finish_reason = choice["finish_reason"]
