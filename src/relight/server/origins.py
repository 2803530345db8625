"""Keeps other people's web pages from using a server that has no API key.

A page can reach the server from its visitor's browser in two ways. It can send a cross-origin request, which carries
the page's `Origin`. Or it can point its own DNS name at the server's address (DNS rebinding), and then the request
carries that name as its `Host`.
"""

import fnmatch
import ipaddress
import logging
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from relight.server.access import PROBES
from relight.server.errors import error_response, route_of
from relight.server.once_log import OnceLog, quoted
from relight.server.options import ServerOptions

logger = logging.getLogger(__name__)

# Only programs that the user has installed have origins with these schemes.
APP_SCHEMES = {"app", "capacitor", "file", "tauri", "vscode-file", "vscode-webview"}
EXTENSION_SCHEMES = {"chrome-extension", "moz-extension", "safari-web-extension"}
# Nobody can register a name under these domains, so no page on the internet is served from one.
PRIVATE_DOMAINS = ".localhost", ".local", ".internal"


class OriginMiddleware:
    """Answers 403 to a request with a foreign `Origin` or `Host`.

    CORS headers are not enough: they hide the reply from a page, but a POST with no preflight has run by then.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._origins = options.allowed_origins or []
        self._host_patterns = [host.lower() for host in options.allowed_hosts or []]
        self._own_names = {options.host.lower(), socket.gethostname().lower()}
        self._checks_origin = not options.api_key and "*" not in self._origins
        # On another address, clients use names that the server cannot know.
        is_open_on_loopback = not options.api_key and _is_loopback(options.host.lower())
        self._checks_host = is_open_on_loopback or options.allowed_hosts is not None
        self._log = OnceLog(logger, "foreign origins and hosts", max_lines=32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._reason_to_refuse(scope)
        if reason is None:
            await self._app(scope, receive, send)
            return
        self._log.warn(f"refused a request: {reason}")  # A browser does not show the page this reply.
        await error_response(HTTPException(403, reason), scope)(scope, receive, send)

    def _reason_to_refuse(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        is_probe = route_of(scope) in PROBES
        if self._checks_host and host and not is_probe and not self._allows_host(host):
            return (
                f"the Host {quoted(host)} is not a name of this server; "
                "if a proxy or a tunnel sends it, add the name to --allowed-hosts"
            )
        if self._checks_origin and origin is not None and not self._allows_origin(origin, host):
            return (
                f"pages from the Origin {quoted(origin)} may not use a server that has no API key; "
                "add the origin to --allowed-origins, or set --api-key"
            )
        return None

    def _allows_host(self, host: str) -> bool:
        """Tell whether a `Host` header is listed, or is one that a stranger's DNS cannot point at this server."""
        name = _host_name(host)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self._host_patterns):
            return True
        if not name:
            return False
        is_private = "." not in name or name.endswith(PRIVATE_DOMAINS)
        return is_private or name in self._own_names or _ip_address(name) is not None

    def _allows_origin(self, origin: str, host: str) -> bool:
        if origin in self._origins:
            return True
        scheme, _, authority = origin.lower().partition("://")
        if scheme not in ("http", "https"):
            return scheme in APP_SCHEMES or scheme in EXTENSION_SCHEMES
        # After DNS rebinding a foreign page has the server's origin too, so the host must be a trusted one.
        is_own_page = authority == host.lower() and self._allows_host(host)
        return is_own_page or _is_loopback(_host_name(authority))


def _host_name(authority: str) -> str:
    """Return the lower-case name or address in `host[:port]`, or an empty string if it is malformed."""
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _ip_address(name)
    if address is not None:
        return address.is_loopback
    return name == "localhost" or name.endswith(".localhost")
