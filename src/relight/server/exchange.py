"""Gives each HTTP request an id, and notes how it went, for the access log and the HTTP metrics."""

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from relight.front.request import Request
from relight.server.errors import error_response, route_of
from relight.server.limiter import RequestLimiter

EXCHANGE = "relight.exchange"  # in the scope
MAX_ID_CHARS = 1024
CLIENT_LEFT = 499  # nginx's status for a request that got no reply


@dataclass(slots=True)
class Exchange:
    """One HTTP request and its reply."""

    id: str
    scope: Scope
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    status: int = CLIENT_LEFT
    is_whole: bool = False  # whether the reply was sent to its end
    requests: Sequence[Request] = ()  # what it has asked of the engine

    @property
    def route(self) -> str | None:
        """The pattern that its path has matched, such as `/v1/files/{file_id}`, unless it was refused before that."""
        return getattr(self.scope.get("route"), "path_format", None)

    @property
    def path(self) -> str:
        return route_of(self.scope)


class ExchangeMiddleware:
    """Puts an `Exchange` into the scope and its id into the reply's headers, and gives it to `observers` at the end."""

    def __init__(self, app: ASGIApp, limiter: RequestLimiter, observers: Sequence[Callable[[Exchange], None]]) -> None:
        self._app = app
        self._limiter = limiter
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        exchange = scope[EXCHANGE] = Exchange(given if 0 < len(given) <= MAX_ID_CHARS else uuid.uuid4().hex, scope)

        def note_reply(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *self._reply_headers(exchange)]
            elif not message.get("more_body"):
                exchange.is_whole = True
            return send(message)

        try:
            await self._app(scope, receive, note_reply)
        except Exception as error:
            if exchange.status != CLIENT_LEFT:
                raise
            await error_response(error, scope)(scope, receive, note_reply)  # Starlette's own 500 would have no id.
        finally:
            exchange.seconds = time.monotonic() - exchange.began
            for observe in self._observers:
                observe(exchange)
            del scope[EXCHANGE]  # The two refer to each other, so the prompts would wait for the garbage collector.

    def _reply_headers(self, exchange: Exchange) -> list[tuple[bytes, bytes]]:
        request_id = exchange.id.encode("latin-1")
        headers = [(b"x-request-id", request_id), (b"request-id", request_id)]  # Anthropic's clients read the second.
        if self._limiter.draining:  # The client's next request must not come to this server.
            headers.append((b"connection", b"close"))
        return headers
