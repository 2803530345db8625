"""Runs the server: takes the port, loads the model, and serves until a signal comes."""

import errno
import logging
import socket
from typing import Any

import uvicorn

from relight.core.errors import StartupError
from relight.front.async_llm import AsyncLLM
from relight.server.app import create_app
from relight.server.options import ServerOptions

logger = logging.getLogger(__name__)

BACKLOG = 2048
SHUTDOWN_TIMEOUT = 30  # seconds that running requests get after a signal


def serve(model: str, server: ServerOptions, engine: dict[str, Any]) -> None:
    with _reserve_port(server.host, server.port) as listener, AsyncLLM(model, **engine) as llm:
        config = uvicorn.Config(
            create_app(llm, server.served_model_name or [model]),
            log_config=None,
            access_log=False,
            lifespan="off",
            backlog=BACKLOG,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        )
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(BACKLOG)
        host, port = listener.getsockname()[:2]
        logger.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        uvicorn.Server(config).run([listener])


def _reserve_port(host: str, port: int) -> socket.socket:
    """Bind before the model loads, so that a busy port is found at once. Until it listens, clients are turned away."""
    if port > 65535:
        raise StartupError(f"port must be at most 65535, got {port}")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        # Reuse lets this bind while a previous server's connections linger. Left on, it would let a second server
        # bind the port too, for as long as this one is loading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        listener.close()
        busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        reason = "it is in use; choose another with --port" if busy else str(error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from None
    return listener
