"""Sends a reply while it is generated, and gives it up the moment that the client leaves."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relight.core.outputs import RequestOutput
from relight.front.outputs.stream import Stream
from relight.server.encoding import Json, json_pieces
from relight.server.errors import describe, error_response, route_of
from relight.server.limiter import PREPARATION, RequestLimiter

T = TypeVar("T")

KEEP_ALIVE_INTERVAL = 10  # seconds
BURST_PAUSE = 0.1  # seconds between a stream's chunks while a burst of requests needs the event loop
WRITE_BYTES = 2**16  # other streams get a turn after each write of this size
WHOLE_BYTES = 2**20  # a plain reply up to this size is sent with its length, and a larger one in chunks
LONG_REPLY_TOKENS = 4096  # wording more than this at once is left to a thread
LONG_REPLY_PROMPTS = 256


class Framing(NamedTuple):
    """How a stream's chunks are put on the wire."""

    content_type: bytes
    before: Callable[[Json], bytes]
    after: bytes
    ending: bytes = b""

    def frame(self, chunks: Iterable[Json]) -> Iterator[bytes]:
        for chunk in chunks:
            yield self.before(chunk)
            yield from json_pieces(chunk)
            yield self.after


EVENT_STREAM, COMMENT = b"text/event-stream; charset=utf-8", b": keep-alive\n\n"
DATA_EVENTS = Framing(EVENT_STREAM, lambda _: b"data: ", b"\n\n", b"data: [DONE]\n\n")
NAMED_EVENTS = Framing(EVENT_STREAM, lambda chunk: b"event: %b\ndata: " % chunk["type"].encode(), b"\n\n")
NUL_DELIMITED = Framing(b"application/octet-stream", lambda _: b"", b"\0")


class Writer(Protocol):
    """Words one request's outputs in a protocol. An iterator may stand for a list that can be long."""

    framing: Framing

    def whole(self, outputs: list[RequestOutput]) -> Json:
        """Make the plain reply, from each prompt's final output."""

    def chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        """Make the events for a new output of prompt `index`."""

    def last_chunks(self) -> Iterable[Json]: ...

    def keep_alive(self) -> Iterable[bytes]:
        """Make what a silent stream sends to show that it is alive, if the protocol has such a thing."""

    def failure(self, body: Json) -> Iterable[Json]:
        """Make the events that end a failed stream, from the body that a plain reply would have."""


class ResponseBody:
    """Writes the body of one response, and never holds the event loop for long."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self.is_mid_write = False  # whether the client has only a part of what the last `write` was given
        self._send = send
        self._last_write = 0.0
        self._writing = asyncio.Lock()

    async def start(self, content_type: bytes, *headers: tuple[bytes, bytes]) -> None:
        self.started, self._last_write = True, time.monotonic()
        listed = [(b"content-type", content_type), *headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": listed})

    async def write(self, pieces: Iterator[bytes], *, last: bool = False) -> None:
        async with self._writing:
            while len(data := take(pieces, WRITE_BYTES)) >= WRITE_BYTES:
                self.is_mid_write = True
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
                await asyncio.sleep(0)
            if data or last:
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
                self._last_write = time.monotonic()
            self.is_mid_write = False

    async def flush(self) -> None:
        """Wait until no write is under way."""
        async with self._writing:
            pass

    async def keep_alive(self, make: Callable[[], Iterable[bytes]]) -> None:
        """Write what `make` gives whenever the stream has been silent, so that no proxy or client gives up."""
        wait = float(KEEP_ALIVE_INTERVAL)
        while True:
            await asyncio.sleep(wait)
            wait = self._last_write + KEEP_ALIVE_INTERVAL - time.monotonic()
            if wait <= 0:
                wait = KEEP_ALIVE_INTERVAL
                if not self._writing.locked():
                    await self.write(iter(make()))


def take(pieces: Iterator[bytes], size: int) -> bytes:
    """Join pieces until they have `size` bytes, or there are no more."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        size -= len(piece)
        if size <= 0:
            break
    return b"".join(taken)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Generation(Response):
    """Submits its request when it is sent, so that no path leaves a request running without a reader."""

    def __init__(
        self,
        submission: AbstractAsyncContextManager[Stream],
        writer: Writer,
        limiter: RequestLimiter,
        *,
        streamed: bool,
        waits_for_disk: bool = False,
    ) -> None:
        super().__init__()
        self._limiter = limiter
        self._submission = submission
        self._writer = writer
        self._streamed = streamed
        self._waits_for_disk = waits_for_disk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            await wait_for_disconnect(receive)
            replying.cancel()

        scope[PREPARATION].close()
        async with asyncio.TaskGroup() as tasks:
            replying = tasks.create_task(self._reply(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            replying.add_done_callback(lambda _: watching.cancel())

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, framing = ResponseBody(send), self._writer.framing
        try:
            async with self._submission as stream:
                await (self._send_chunks(stream, body) if self._streamed else self._send_whole(stream, body))
        except Exception as error:
            if not body.started:
                await error_response(error, scope)(scope, receive, send)
            elif self._streamed:  # the status has been sent, so an event tells of the failure
                events = self._writer.failure(describe(error, route_of(scope))[1])
                broken_off = framing.after if body.is_mid_write else b""
                await body.write(iter([broken_off, *framing.frame(events), framing.ending]), last=True)
            else:
                raise  # the connection is cut, so the client cannot take a part of the reply for all of it

    async def _send_whole(self, stream: Stream, body: ResponseBody) -> None:
        outputs = {index: output async for index, output in stream}
        reply = await self._word(stream, lambda: self._writer.whole([outputs[index] for index in sorted(outputs)]))
        pieces, first = iter(json_pieces(reply)), bytearray()
        while len(data := take(pieces, WRITE_BYTES)) >= WRITE_BYTES and len(first) < WHOLE_BYTES:
            first += data
            await asyncio.sleep(0)
        first += data
        if len(data) < WRITE_BYTES:
            await body.start(b"application/json", (b"content-length", b"%d" % len(first)))
        else:
            await body.start(b"application/json")
        await body.write(itertools.chain([bytes(first)], pieces), last=True)

    async def _send_chunks(self, stream: Stream, body: ResponseBody) -> None:
        writer, framing = self._writer, self._writer.framing
        await body.start(framing.content_type, (b"cache-control", b"no-cache"))
        keeping_alive = asyncio.create_task(body.keep_alive(writer.keep_alive))
        try:
            async for index, output in stream:
                await body.write(framing.frame(writer.chunks(index, output)))
                if stream.has_more:  # such a stream must not keep the loop to itself
                    await asyncio.sleep(0)
                elif self._limiter.in_burst and not output.finished:
                    await asyncio.sleep(BURST_PAUSE)
            await body.flush()  # A keep-alive event must not be cut in two.
        finally:
            keeping_alive.cancel()
        last_chunks = await self._word(stream, lambda: list(writer.last_chunks()))
        await body.write(itertools.chain(framing.frame(last_chunks), [framing.ending]), last=True)

    async def _word(self, stream: Stream, make: Callable[[], T]) -> T:
        """Make what covers a whole reply: in a thread if that waits for a disk, or may parse a long text."""
        is_long = stream.num_tokens > LONG_REPLY_TOKENS or len(stream.requests) > LONG_REPLY_PROMPTS
        is_slow = self._waits_for_disk or is_long
        return await asyncio.to_thread(make) if is_slow else make()
