"""Bounds what requests may take of the server: places in the queue, memory, and the size of a body."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from relight.server.access import PROBES
from relight.server.errors import error_response, route_of
from relight.server.options import ServerOptions

MAX_JSON_DEPTH = 64
# Parsing and validating a body holds the event loop, for a time that these bound.
MAX_JSON_PARTS = 2**16  # objects, arrays and keys
MAX_JSON_COMMAS, BYTES_PER_COMMA = 2**21, 8  # a larger --max-body-bytes allows more
BODY_TIMEOUT = 60  # seconds
SMALL_BODY = 2**16  # bytes; such a body never waits, and the queue's length bounds their memory
PREPARED_AT_ONCE = 2**21  # bytes of larger bodies that are parsed and tokenized together; one alone may be more
LARGEST_BODIES_HELD = 16
LARGEST_UPLOADS_HELD = 4
UPLOAD_ROUTE = "/v1/files"  # It reads its own body, which goes to the disk.
STARTS_PER_TURN = 8  # requests, in one turn of the event loop
MAX_EXTRA_SAMPLES = 65536  # of all requests together, besides the first of each
SHUTTING_DOWN = "the server is shutting down"
PREPARATION = "relight.preparation"  # in a POST's scope: an `ExitStack`, to close once its prompts are tokenized


class Budget:
    """An amount that all requests share. A request that finds too little left gets a 503."""

    def __init__(self, capacity: int, unit: str) -> None:
        self.held = 0
        self.num_refusals = 0
        self._capacity = capacity
        self._unit = unit

    def check(self, amount: int) -> None:
        if self.held + amount > self._capacity:
            self.num_refusals += 1
            raise HTTPException(503, f"the queue has no room for {amount} more {self._unit}; try again shortly")

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        self.check(amount)
        self.held += amount
        try:
            yield
        finally:
            self.held -= amount


class RequestLimiter:
    """Only the event loop changes it. Its budgets never turn away a small request for one unscored sample of text."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.draining = False
        self.num_requests = 0
        self._num_refusals = 0
        self.extra_samples = Budget(MAX_EXTRA_SAMPLES, "samples")
        self.body_bytes = Budget(LARGEST_BODIES_HELD * options.max_body_bytes, "bytes of request bodies")
        self.upload_bytes = Budget(LARGEST_UPLOADS_HELD * (options.max_file_bytes + SMALL_BODY), "bytes of uploads")
        self.score_bytes = Budget(2 * options.max_reply_bytes, "bytes of prompt logprobs")
        self.pooled_bytes = Budget(2 * options.max_reply_bytes, "bytes of inputs and their vectors")
        self.image_bytes = Budget(options.max_queued_image_bytes, "bytes of images")
        self._num_starting = 0
        self._next_to_start = asyncio.Semaphore(STARTS_PER_TURN)
        self._preparing = 0  # bytes
        self._next_to_prepare = asyncio.Lock()
        self._prepared = asyncio.Event()

    @contextmanager
    def request(self) -> Iterator[None]:
        """Hold a place in the queue."""
        if self.draining:
            raise HTTPException(503, SHUTTING_DOWN)
        if self.num_requests >= self.options.max_num_queued_reqs:
            self._num_refusals += 1
            raise HTTPException(503, f"the queue is full, with {self.num_requests} requests; try again shortly")
        self.num_requests += 1
        try:
            yield
        finally:
            self.num_requests -= 1

    @property
    def refusals(self) -> dict[str, int]:
        """How many requests each limit has turned away."""
        budgets = {name: each.num_refusals for name, each in vars(self).items() if isinstance(each, Budget)}
        return {"max_num_queued_reqs": self._num_refusals} | budgets

    @property
    def in_burst(self) -> bool:
        """Whether requests are coming faster than they are checked and tokenized."""
        return self._num_starting > STARTS_PER_TURN

    async def take_turn(self, preparation: ExitStack) -> None:
        """Let a burst's requests start a few at a time. Each counts as starting until its `preparation` closes.

        Started together, they would pass each stage together, and the engine would idle until the last was tokenized.
        """
        self._num_starting += 1
        preparation.callback(self._note_started)
        async with self._next_to_start:
            await asyncio.sleep(0)

    def _note_started(self) -> None:
        self._num_starting -= 1

    async def start_preparing(self, size: int) -> None:
        """Wait in line to parse and tokenize a large body, which takes many times its size in memory."""
        async with self._next_to_prepare:
            while self._preparing and self._preparing + size > PREPARED_AT_ONCE:
                self._prepared.clear()
                await self._prepared.wait()
            self._preparing += size

    def end_preparing(self, size: int) -> None:
        self._preparing -= size
        self._prepared.set()


class LimiterMiddleware:
    """Applies the limits to every POST but a probe, and answers for a route that raises before it has replied.

    It is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide disconnects.
    """

    def __init__(self, app: ASGIApp, limiter: RequestLimiter) -> None:
        self._app = app
        self._limiter = limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or route_of(scope) in PROBES:
            await self._app(scope, receive, send)
            return
        replying = False

        def note_reply(message: Message) -> Awaitable[None]:
            nonlocal replying
            if not replying:
                replying = True
                scope[PREPARATION].close()  # sending waits for the client, who may read nothing
            return send(message)

        try:
            with self._limiter.request(), ExitStack() as held:
                if route_of(scope) == UPLOAD_ROUTE:
                    scope[PREPARATION] = ExitStack()
                    await self._app(scope, receive, note_reply)
                    return
                body = await self._read_body(scope, receive, held)
                unread = [{"type": "http.request", "body": body}]

                async def replay() -> Message:
                    return unread.pop() if unread else await receive()

                with ExitStack() as scope[PREPARATION]:
                    if len(body) > SMALL_BODY:
                        await self._limiter.start_preparing(len(body))
                        scope[PREPARATION].callback(self._limiter.end_preparing, len(body))
                    await self._limiter.take_turn(scope[PREPARATION])
                    if not is_plainly_small(body):
                        await asyncio.to_thread(check_json_size, body, self._limiter.options.max_body_bytes)
                    await self._app(scope, replay, note_reply)
        except Exception as error:
            if replying:
                raise
            await error_response(error, scope)(scope, receive, send)

    async def _read_body(self, scope: Scope, receive: Receive, held: ExitStack) -> bytes:
        """Read a whole body. Its bytes count as they come, so a client that only declares a length takes no room."""
        limit, body, more = self._limiter.options.max_body_bytes, bytearray(), True
        declared, counted = int(Headers(scope=scope).get("content-length", 0)), SMALL_BODY
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                while more and max(declared, len(body)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise HTTPException(400, "the client left before its body had come")
                    body += message["body"]
                    more = message.get("more_body", False)
                    if len(body) > counted:
                        step = max(len(body) - counted, SMALL_BODY)
                        held.enter_context(self._limiter.body_bytes.hold(step))
                        counted += step
        except TimeoutError:
            raise HTTPException(408, f"the body did not come within {BODY_TIMEOUT} s") from None
        if max(declared, len(body)) > limit:
            raise HTTPException(413, f"the body is over the limit of {limit} bytes; --max-body-bytes raises it")
        return bytes(body)


def is_plainly_small(body: bytes) -> bool:
    """Say whether a body passes `check_json_size` with no need to measure it."""
    return len(body) <= SMALL_BODY and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH and b"\0" not in body


def check_json_size(body: bytes, max_body_bytes: int) -> None:
    """Refuse JSON that would take too long to parse and to validate."""
    if b"\0" in body:  # Python would parse UTF-16 and UTF-32, which `json_size` cannot measure
        raise HTTPException(400, "the body has a NUL byte, so it is not JSON in UTF-8; UTF-16 is not accepted")
    depth, parts, commas = json_size(body)
    max_commas = max(MAX_JSON_COMMAS, max_body_bytes // BYTES_PER_COMMA)
    if depth > MAX_JSON_DEPTH:
        raise HTTPException(400, f"the body's JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if parts > MAX_JSON_PARTS:
        raise HTTPException(400, f"the body has over the limit of {MAX_JSON_PARTS} objects, arrays and keys")
    if commas >= max_commas:
        raise HTTPException(400, f"the body has over the limit of {max_commas} values; --max-body-bytes raises it")


def json_size(text: bytes | bytearray) -> tuple[int, int, int]:
    """Find, without parsing, the deepest nesting, the number of objects, arrays and keys, and the number of commas."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}:,'))), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    structure = marks[marks != ord(",")]
    opens, closes = (np.isin(structure, list(brackets)).view(np.int8) for brackets in (b"[{", b"]}"))
    depth = int((opens - closes).cumsum(dtype=np.int32).max(initial=0))
    return depth, len(structure) - int(np.count_nonzero(closes)), len(marks) - len(structure)
