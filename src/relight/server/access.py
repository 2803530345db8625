"""Checks the API key of each request."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from relight.server.errors import error_response, route_of

PROBES = "/health", "/ping"
OPEN_ROUTES = *PROBES, "/metrics", "/"  # The page at / has no data in it, and makes its own 401.
KEY_DIGEST = "relight.key_digest"


class KeyMiddleware:
    """Answers 401 to a request with no valid key, and puts a valid key's hex SHA-256 into `scope[KEY_DIGEST]`."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        digest = self._matching_digest(Headers(scope=scope))
        if digest is not None:
            scope[KEY_DIGEST] = digest.hex()
        elif route_of(scope) not in OPEN_ROUTES:
            refusal = HTTPException(401, "the API key is missing or wrong; send it as a Bearer token, or in x-api-key")
            await error_response(refusal, scope)(scope, receive, send)
            return
        await self._app(scope, receive, send)

    def _matching_digest(self, headers: Headers) -> bytes | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        # Starlette decodes headers as Latin-1, so encoding them again gives the bytes that the client sent.
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        for digest in digests:
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        return None
