"""The access log: a line for each HTTP request. It holds no query, no body, and no header but the request's id."""

import logging
import re
from typing import Any

from relight.core.log_format import FIELDS
from relight.server.exchange import Exchange
from relight.server.options import ServerOptions

logger = logging.getLogger("relight.access")

POLLED_ROUTES = "/health", "/ping", "/metrics", "/status"  # Their successes are logged at DEBUG.
MAX_SHOWN_CHARS = 200
PLAIN_WORD = re.compile(r"[\w.:/{}@+-]+", re.ASCII)


class AccessLog:
    def __init__(self, options: ServerOptions) -> None:
        self._left_out = options.unlogged_routes
        self._keys = sorted(options.api_key or (), key=len, reverse=True)

    def write(self, exchange: Exchange) -> None:
        level = logging.DEBUG if exchange.status < 400 and exchange.route in POLLED_ROUTES else logging.INFO
        if not logger.isEnabledFor(level) or self._left_out.intersection([exchange.path, exchange.route]):
            return
        fields = self._describe(exchange)
        client, method, path, status, *_ = map(_as_word, fields.values())
        details = " ".join(f"{name}={_as_word(value)}" for name, value in list(fields.items())[4:])
        logger.log(level, "%s %s %s %s %s", client, method, path, status, details, extra={FIELDS: fields})

    def _describe(self, exchange: Exchange) -> dict[str, Any]:
        # A route's pattern stands for its path, since whoever knows a stored response's id may be able to read it.
        path = exchange.route or self._without_keys(exchange.path)[:MAX_SHOWN_CHARS]
        client = exchange.scope.get("client")
        fields: dict[str, Any] = {
            "client": client[0] if client else "-",
            "method": exchange.scope["method"],
            "path": path,
            "status": exchange.status,
            "request_id": exchange.id[:MAX_SHOWN_CHARS],
            "seconds": round(exchange.seconds, 4),
        }
        if exchange.requests:
            fields |= _describe_generation(exchange)
        if not exchange.is_whole:
            fields["cut_off"] = True
        return fields

    def _without_keys(self, path: str) -> str:
        """Hide the API keys in a path, where a client that is set up wrongly may have put one."""
        for key in self._keys:
            path = path.replace(key, "***")
        return path


def _describe_generation(exchange: Exchange) -> dict[str, Any]:
    requests = exchange.requests
    fields: dict[str, Any] = {
        "prompt_tokens": sum(len(request.prompt_ids) for request in requests),
        "cached_tokens": sum(request.num_cached_tokens for request in requests),
        "output_tokens": sum(request.num_generated for request in requests),
    }
    waits = [times.first_token_time - times.arrival_time for r in requests if (times := r.metrics).first_token_time]
    if waits:
        fields["first_token_seconds"] = round(min(waits), 4)
    if num_recoveries := max(len(request.interruptions) for request in requests):
        fields["recoveries"] = num_recoveries
    if any(request.has_failed for request in requests):  # A stream's status was sent before that.
        fields["failed"] = True
    if not requests[0].id.endswith(exchange.id):  # The body has named the reply, and a crash record has that name.
        fields["reply_id"] = requests[0].id[:MAX_SHOWN_CHARS]
    return fields


def _as_word(value: object) -> str:
    """Quote a value unless it is one plain word, so that no client can forge a field or a line."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if PLAIN_WORD.fullmatch(text) else ascii(text)
