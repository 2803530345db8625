"""Replies that are generated while the client waits, and given up the moment that it leaves."""

import asyncio
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relight.core.outputs import RequestOutput
from relight.front.async_llm import Stream
from relight.server.errors import describe, route_of

Json = dict[str, Any]
_encode = msgspec.json.Encoder().encode

# The official clients repeat a request after any 500, and one that crashed engines would crash them again.
ADVICE = {503: {"retry-after": "1"}, 500: {"x-should-retry": "false"}, 401: {"www-authenticate": "Bearer"}}


class Framing(NamedTuple):
    """How a stream's chunks are put on the wire."""

    content_type: bytes
    frame: Callable[[Json], bytes]
    ending: bytes = b""


EVENT_STREAM = b"text/event-stream; charset=utf-8"
DATA_EVENTS = Framing(EVENT_STREAM, lambda chunk: b"data: %b\n\n" % _encode(chunk), b"data: [DONE]\n\n")
NAMED_EVENTS = Framing(
    EVENT_STREAM, lambda chunk: b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), _encode(chunk))
)
NUL_DELIMITED = Framing(b"application/octet-stream", lambda chunk: _encode(chunk) + b"\0")


class Writer(Protocol):
    """Words one request's outputs in a protocol."""

    framing: Framing

    def whole(self, outputs: list[RequestOutput]) -> Json:
        """The plain reply, from each prompt's final output."""

    def chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        """The events for news of prompt `index`."""

    def last_chunks(self) -> Iterable[Json]: ...

    def failure(self, body: Json) -> Json:
        """The event that ends a stream which has failed, from the body that a plain reply would have."""


def json_response(body: Json, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    status, body = describe(error, route_of(scope))
    response = json_response(body, status)
    response.headers.update(ADVICE.get(status, {}))
    return response


class Generation(Response):
    """Submits when it is sent, so that no path leaves a request running without a reader."""

    def __init__(self, submission: AbstractAsyncContextManager[Stream], writer: Writer, *, streamed: bool) -> None:
        super().__init__()
        self._submission = submission
        self._writer = writer
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            replying.cancel()

        async with asyncio.TaskGroup() as tasks:
            replying = tasks.create_task(self._reply(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            replying.add_done_callback(lambda _: watching.cancel())

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await (self._send_chunks(scope, send) if self._streamed else self._whole())
        except Exception as error:
            response = error_response(error, scope)
        if response:
            await response(scope, receive, send)

    async def _whole(self) -> Response:
        async with self._submission as stream:
            outputs = {index: output async for index, output in stream}
        word = functools.partial(self._writer.whole, [outputs[index] for index in sorted(outputs)])
        is_large = any(output.prompt_logprobs or output.outputs[0].logprobs for output in outputs.values())
        return json_response(await asyncio.to_thread(word) if is_large else word())

    async def _send_chunks(self, scope: Scope, send: Send) -> None:
        writer, begun = self._writer, False
        content_type, frame, ending = writer.framing
        headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
        try:
            async with self._submission as stream:
                begun = True
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                async for index, output in stream:
                    if body := b"".join(map(frame, writer.chunks(index, output))):
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    if stream.has_more:  # such a stream must not keep the loop to itself
                        await asyncio.sleep(0)
            last = b"".join(map(frame, writer.last_chunks()))
        except Exception as error:
            if not begun:
                raise
            last = frame(writer.failure(describe(error, route_of(scope))[1]))  # the status is sent already
        await send({"type": "http.response.body", "body": last + ending})
