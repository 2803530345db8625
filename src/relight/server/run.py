"""Runs the server: takes the port, loads the model, and serves until a signal comes."""

import asyncio
import errno
import ipaddress
import logging
import math
import signal
import socket
import ssl
import sys
import time
from types import FrameType
from typing import Any

import uvicorn

from relight.core.collector import settle_collector
from relight.core.errors import EngineUnavailableError, StartupError
from relight.dropin.async_llm import AsyncLLM
from relight.front.async_front import AsyncFront
from relight.server.app import create_app
from relight.server.connections import Acceptor, connection_limit, raise_fd_limit
from relight.server.durable.state import StateFolder, default_folder
from relight.server.durable_work import DurableWork
from relight.server.limiter import RequestLimiter
from relight.server.options import ServerOptions

logger = logging.getLogger(__name__)

ENGINE_DEFAULTS = {"standby": True, "interactive": True, "disable_log_stats": False}
BACKLOG = 4096  # connections that wait for a place
FLUSH_TIMEOUT = 1  # seconds that the last replies get to leave, once the deadline has passed
STALLED_READER_TIMEOUT = 300  # seconds that a client may read nothing before it counts as gone


class DrainingServer(uvicorn.Server):
    """After SIGTERM it answers 503 while running requests finish. At the deadline, or on Ctrl-C, they get an error.

    Batches and background responses stop at once, since the next start goes on with them.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        llm: AsyncFront,
        limiter: RequestLimiter,
        listener: socket.socket,
        work: DurableWork,
    ) -> None:
        super().__init__(config)
        self.interrupted = False
        self._llm = llm
        self._limiter = limiter
        self._listener = listener
        self._work = work
        self._max_connections = connection_limit(llm.options.total_ranks, limiter.options.max_num_queued_reqs)
        self._deadline = math.inf
        self._has_logged_drain = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._work.start()
        await super().startup([])  # With no sockets, uvicorn leaves the accepting to us.
        self._acceptor = Acceptor(self, self._listener, self._max_connections)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        self._drain(0 if self.interrupted else self._limiter.options.shutdown_timeout)

    def _drain(self, seconds: float) -> None:
        """Refuse new requests, and give the running ones at most this long."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._limiter.draining = True

    def _log_drain(self) -> None:
        """Say once that the server is shutting down. A signal handler must not do that, since logging takes locks."""
        if not self._has_logged_drain:
            self._has_logged_drain = True
            seconds = max(self._deadline - time.monotonic(), 0)
            logger.info("shutting down; %d running requests have %.0f s to finish", self._limiter.num_requests, seconds)

    async def on_tick(self, counter: int) -> bool:
        """Say whether the server is to exit now. uvicorn asks ten times a second."""
        self._acceptor.tick()
        if self._llm.fatal_error:
            self._drain(FLUSH_TIMEOUT)
        if self._limiter.draining:
            self._log_drain()
            await self._work.stop()
        left = self._deadline - time.monotonic()
        if not self._limiter.draining or (self._limiter.num_requests and left > 0):
            return await super().on_tick(counter)
        if self._limiter.num_requests:
            logger.warning("shutting down with %d requests unfinished", self._limiter.num_requests)
        self.config.timeout_graceful_shutdown = max(int(left), FLUSH_TIMEOUT)
        await asyncio.to_thread(self._llm.close)
        return True


def serve(model: str, server: ServerOptions, engine: dict[str, Any]) -> None:
    """Serve `model` until a signal comes. Raise if it cannot start, or if the front is beyond repair."""
    _check_certificate(server)
    raise_fd_limit()
    with (
        _reserve_port(server.host, server.port) as listener,
        StateFolder(server, default_folder(model, listener.getsockname()[1]), engine.get("seed")) as state,
        AsyncLLM(model, **ENGINE_DEFAULTS | engine) as llm,
    ):
        if engine.get("seed") is None:
            llm.randomize_seeds()
        if server.allow_runtime_lora_updating and not llm.options.enable_lora:  # An adapter as the model sets that.
            logger.warning("allow_runtime_lora_updating has no effect and is safe to drop: enable_lora is not set")
        limiter = RequestLimiter(server)
        app = create_app(llm, server.served_model_name or [model], limiter, state)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=server.timeout_keep_alive,
            lifespan="off",
            http="httptools",
            ws="none",
            ssl_certfile=server.ssl_certfile,
            ssl_keyfile=server.ssl_keyfile,
        )
        running = DrainingServer(config, llm, limiter, listener, app.state.durable_work)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # Connections inherit this option.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_TIMEOUT * 1000)
        listener.listen(BACKLOG)
        host, port = listener.getsockname()[:2]
        scheme = "https" if server.ssl_certfile else "http"
        if not server.api_key and not ipaddress.ip_address(host).is_loopback:
            logger.warning("there is no --api-key, so whoever can reach %s port %d may use the model", host, port)
        settle_collector()
        logger.info("serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        running.run()
        state.counts_as_death = llm.fatal_error is not None
    if llm.fatal_error:
        raise EngineUnavailableError(llm.fatal_error)
    if running.interrupted:
        raise KeyboardInterrupt


def _check_certificate(server: ServerOptions) -> None:
    if server.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                server.ssl_certfile, server.ssl_keyfile, password=""
            )
        except (OSError, ValueError) as error:
            raise StartupError(
                f"cannot use ssl_certfile and ssl_keyfile, which must be unencrypted PEM: {error}"
            ) from None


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
    except (OSError, TypeError) as error:  # A host name that cannot be encoded raises TypeError.
        listener.close()
        busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        reason = "it is in use; choose another with --port" if busy else str(error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from None
    return listener
