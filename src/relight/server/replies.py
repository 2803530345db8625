"""Replies that are generated while the client waits, and given up the moment that it leaves."""

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relight.core.outputs import RequestOutput
from relight.front.async_llm import Stream
from relight.server.errors import describe

Json = dict[str, Any]
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

# The official clients repeat a request after any 500, and one that crashed engines would crash them again.
ADVICE = {503: {"retry-after": "1"}, 500: {"x-should-retry": "false"}}


class Writer(Protocol):
    """Words one request's outputs in a protocol."""

    def whole(self, outputs: list[RequestOutput]) -> Json:
        """The plain reply, from each prompt's final output."""

    def chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        """The events for news of prompt `index`."""

    def last_chunks(self) -> Iterable[Json]: ...


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    status, body = describe(error)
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
            async with self._submission as stream:
                if self._streamed:
                    await self._send_events(stream, send)
                    return
                outputs = {index: output async for index, output in stream}
            response = json_response(self._writer.whole([outputs[index] for index in sorted(outputs)]))
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for index, output in stream:
                body = _events(self._writer.chunks(index, output))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                await asyncio.sleep(0)  # a stream that always has news must not keep the loop to itself
            ending = _events(self._writer.last_chunks())
        except Exception as error:  # the status is sent, so the error becomes an event
            ending = _events([describe(error)[1]])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
