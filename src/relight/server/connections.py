"""Accepts connections, but leaves the descriptors that a recovery needs, and closes those that bring no request."""

import asyncio
import contextlib
import logging
import resource
import socket
from typing import Any

import psutil
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from relight.core.clock import RunningClock
from relight.core.errors import StartupError

logger = logging.getLogger(__name__)

RESERVED_FDS = 64  # for the event loop, the grammar checker, and the files that imports and templates open
RESERVED_FDS_PER_RANK = 24  # A child costs the front 7, and more while it starts; a rank has up to three children.
MAX_CONNECTIONS = 16384  # unless the queue is longer than half of this
MAX_HEAD_BYTES = 2**16
HEAD_TIMEOUT = 30  # seconds in which a connection must bring a request's line and headers
CROWDED_HEAD_TIMEOUT = 5  # seconds after which it loses its place to a connection that waits
TLS_HANDSHAKE_TIMEOUT = 10
ACCEPTS_PER_TURN = 64  # so that a burst of connections does not hold up the streams


def raise_fd_limit() -> None:
    """Raise the soft limit on open files to the hard one, if the system allows it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connection_limit(num_ranks: int, max_requests: int) -> int:
    """Return how many connections may be open at once, given the descriptors that are open now."""
    wanted = max(MAX_CONNECTIONS, 2 * max_requests)
    fd_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if fd_limit == resource.RLIM_INFINITY:
        return wanted
    needed = psutil.Process().num_fds() + RESERVED_FDS + RESERVED_FDS_PER_RANK * num_ranks
    room = fd_limit - needed
    if room < 1:
        raise StartupError(
            f"the limit on open files is {fd_limit}, and the server needs {needed} besides one for each connection; "
            "raise it with `ulimit -n`"
        )
    if room < max_requests:
        logger.warning(
            "the limit on open files is %d, so connections past %d wait for a place; `ulimit -n` raises it",
            *(fd_limit, room),
        )
    return min(room, wanted)


class Acceptor:
    """Takes the place of the event loop's own accepting, which has no limit. Excess connections wait in the backlog."""

    def __init__(self, server: uvicorn.Server, listener: socket.socket, max_connections: int) -> None:
        self._server = server
        self._listener = listener
        self._max_connections = max_connections
        self._loop = asyncio.get_running_loop()
        self._clock = RunningClock()
        self._opening: set[asyncio.Task[None]] = set()  # accepted, but not yet among the server's connections
        self._awaiting_head: dict[Connection, float] = {}  # since when, oldest first
        self._kept_alive: dict[Connection, float] = {}  # since when, oldest first; no next request has begun
        self._paused = True
        self._closed = False
        listener.setblocking(False)
        self.resume()

    def tick(self) -> None:
        """Close the connections that have brought no request in time. Call this several times a second."""
        while self._close_oldest(self._awaiting_head, HEAD_TIMEOUT):
            pass
        while self._close_oldest(self._kept_alive, self._server.config.timeout_keep_alive):
            pass
        self.resume()
        if self._paused:
            self._free_a_place()

    def resume(self) -> None:
        """Accept again, if there is a place."""
        if self._paused and not self._closed and self._has_room():
            self._paused = False
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._pause()
        self._closed = True
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def start_head_timer(self, connection: "Connection") -> None:
        self._kept_alive.pop(connection, None)
        self._awaiting_head.setdefault(connection, self._clock.now())

    def start_keep_alive_timer(self, connection: "Connection") -> None:
        self._awaiting_head.pop(connection, None)
        self._kept_alive.setdefault(connection, self._clock.now())

    def stop_timers(self, connection: "Connection") -> None:
        self._awaiting_head.pop(connection, None)
        self._kept_alive.pop(connection, None)

    def _free_a_place(self) -> None:
        if not self._close_oldest(self._awaiting_head, CROWDED_HEAD_TIMEOUT):
            self._close_oldest(self._kept_alive, CROWDED_HEAD_TIMEOUT)

    def _close_oldest(self, waiting: "dict[Connection, float]", timeout: float) -> bool:
        """Close the connection that has been in `waiting` for longest, if that is over `timeout`, and say so."""
        now = self._clock.now()
        connection = next(iter(waiting), None)
        if not connection or now - waiting[connection] <= timeout:
            return False
        del waiting[connection]
        connection.close_idle()
        return True

    def _has_room(self) -> bool:
        return len(self._opening) + len(self._server.server_state.connections) < self._max_connections

    def _pause(self) -> None:
        if not self._paused:
            self._paused = True
            self._loop.remove_reader(self._listener.fileno())

    def _accept(self) -> None:
        """Accept the connections that wait. If there is no place for the first, try to free one."""
        if not self._has_room():
            self._pause()
            self._free_a_place()
        for _ in range(ACCEPTS_PER_TURN):
            if not self._has_room():
                return
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Descriptors or memory have run out. The next tick tries again.
                self._pause()
                return
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._note_opened)

    def _note_opened(self, task: "asyncio.Task[None]") -> None:
        self._opening.discard(task)
        self.resume()

    async def _open(self, client: socket.socket) -> None:
        tls, connection = self._server.config.ssl, Connection(self._server, self)
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                client,
                ssl=tls,
                ssl_handshake_timeout=TLS_HANDSHAKE_TIMEOUT if tls else None,
            )
        except OSError:  # The client has left, or its handshake has failed.
            client.close()
        except asyncio.CancelledError:
            # uvloop closes the transport without telling its protocol, for which the shutdown would then wait.
            if connection in self._server.server_state.connections:
                connection.connection_lost(ConnectionAbortedError())
            raise


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with the limits that it lacks on the time and the size of a request's head."""

    def __init__(self, server: uvicorn.Server, acceptor: Acceptor) -> None:
        super().__init__(server.config, server.server_state, server.lifespan.state)
        self._acceptor = acceptor
        self._head_bytes = 0  # since the last piece of a body, so that trailers count too
        self._is_mid_request = False  # whether some of a request has come, and some has not

    def close_idle(self) -> None:
        if self.cycle is None:
            self.transport.abort()  # An orderly close of TLS would wait for the silent client.
        else:
            self.transport.close()  # The last reply may still be leaving.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._acceptor.start_head_timer(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._acceptor.stop_timers(self)
        self._acceptor.resume()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            if not room:
                self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")
                return
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_mid_request = True
        self._start_timer_if_idle()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._acceptor.stop_timers(self)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_mid_request = False
        self._start_timer_if_idle()  # A refusal may have been sent before the body had come.

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer_if_idle()

    def _start_timer_if_idle(self) -> None:
        """If no reply is owed, limit the wait for the next request, or for the rest of one."""
        if (self.cycle and not self.cycle.response_complete) or self.transport.is_closing():
            return
        if self._is_mid_request:
            self._acceptor.start_head_timer(self)
        else:
            self._acceptor.start_keep_alive_timer(self)
