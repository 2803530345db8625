"""A two-way link between the front and one child: typed messages, over Unix sockets in a private folder or over TCP.

Each child has a folder or a secret of its own, so a late message from one that is gone reaches nobody.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from relight.core import sockets
from relight.core.messages import Command, Event

Sent = TypeVar("Sent")
Received = TypeVar("Received")
Context = zmq.Context[zmq.Socket[bytes]]

# An engine that is this many steps ahead of the front waits for it.
MAX_UNREAD_REPORTS = 256
KEEPALIVE = 10  # seconds between probes of a quiet TCP connection
ASSERT_SIGNAL = signal.SIGUSR2  # tells an engine to fail an assertion on its device, as a drill
STACK_SIGNAL = signal.SIGUSR1  # tells a child that reads no messages to write its stack and die
SOCKET_NAMES = "events", "commands"  # the files of a local link


class Ticket(msgspec.Struct, frozen=True):
    """How a child on any machine reaches the front."""

    commands: str
    events: str
    secret: bytes


class Link(Generic[Sent, Received]):
    """One end of a link, which sends and receives typed messages.

    One thread may send while another receives, but two may not do the same. The front's end never waits in `send`, and
    drops what is sent while it is not `connected`. All of the front's ends share a context that was made at the start,
    because libzmq aborts the process if it cannot make a context's threads.
    """

    def __init__(self, context: Context, at_front: bool) -> None:
        self._context = context
        self._at_front = at_front
        with contextlib.ExitStack() as undo:
            self._outbox = undo.enter_context(context.socket(zmq.PUSH))
            self._inbox = undo.enter_context(context.socket(zmq.PULL))
            undo.pop_all()
        self._outbox.sndhwm = 0 if at_front else MAX_UNREAD_REPORTS
        self._inbox.rcvhwm = MAX_UNREAD_REPORTS if at_front else 0
        self._outbox.reconnect_ivl = self._inbox.reconnect_ivl = 10
        self._send_flags = zmq.DONTWAIT if at_front else 0
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Event if at_front else Command)

    @staticmethod
    def to_engine(context: Context, folder: Path) -> "Link[Command, Event]":
        """Open the front's end of a local link.

        The front only connects, because libzmq aborts a process that has no descriptor left when it accepts on a Unix
        socket. A connection that fails is simply tried again.
        """
        link: Link[Command, Event] = Link(context, at_front=True)
        with link._closed_on_error():
            link._outbox.immediate = True
            link._inbox.connect(f"ipc://{folder}/events")
            link._outbox.connect(f"ipc://{folder}/commands")
        return link

    @staticmethod
    def to_front(folder: Path) -> "Link[Event, Command]":
        """Open a child's end of a local link. Once the front's end is `connected`, the folder is needed no more."""
        link: Link[Event, Command] = Link(zmq.Context(), at_front=False)
        link._outbox.bind(f"ipc://{folder}/events")
        link._outbox.poll(None, zmq.POLLOUT)
        link._inbox.bind(f"ipc://{folder}/commands")
        return link

    @staticmethod
    def to_remote_engine(context: Context, host: str) -> "tuple[Link[Command, Event], Ticket]":
        """Open the front's end of a link over TCP. It binds, since it has to name the ports before the child exists."""
        link: Link[Command, Event] = Link(context, at_front=True)
        secret = sockets.new_secret()
        with link._closed_on_error():
            commands, events = (sockets.listen(half, host, secret) for half in (link._outbox, link._inbox))
        return link, Ticket(commands, events, secret)

    @staticmethod
    def to_remote_front(ticket: Ticket, on_break: Callable[[], None]) -> "Link[Event, Command]":
        """Open a child's end of a link over TCP.

        A broken connection may have lost messages, so it is never made again. `on_break` runs in another thread.
        """
        link: Link[Event, Command] = Link(zmq.Context(), at_front=False)
        monitor = sockets.thread_socket(link._context, zmq.PULL)
        for number, (half, address) in enumerate([(link._inbox, ticket.commands), (link._outbox, ticket.events)]):
            half.reconnect_ivl = -1
            half.tcp_keepalive = 1
            half.tcp_keepalive_idle = half.tcp_keepalive_intvl = KEEPALIVE
            half.monitor(f"inproc://breaks-{number}", zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            monitor.connect(f"inproc://breaks-{number}")
            sockets.connect(half, address, ticket.secret)
        threading.Thread(target=_wait_for_disconnect, args=(monitor, on_break), daemon=True).start()
        return link

    @property
    def connected(self) -> bool:
        """Say whether the other end is connected. Only the sending thread may ask."""
        return bool(self._outbox.poll(0, zmq.POLLOUT))

    def send(self, message: Sent) -> None:
        with contextlib.suppress(zmq.Again):
            self._outbox.send(self._encoder.encode(message), self._send_flags)

    def receive(self, timeout: float) -> Received | None:
        """Return the next message, or None after `timeout` seconds."""
        if not wait_for_any([self], [], timeout):
            return None
        message: Received = self._decoder.decode(self._inbox.recv())
        return message

    def close(self, linger: float = 0) -> None:
        """Close both halves, giving unsent messages `linger` seconds to leave."""
        self._outbox.close(int(linger * 1000))
        self._inbox.close(0)
        if not self._at_front:
            self._context.term()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _wait_for_disconnect(monitor: zmq.Socket[bytes], on_break: Callable[[], None]) -> None:
    with monitor, contextlib.suppress(zmq.ContextTerminated):
        monitor.recv_multipart()
        on_break()


def wait_for_any(links: list[Link[Any, Any]], pipes: list[Any], timeout: float) -> bool:
    """Wait until a link has a message, or a pipe or socket can be read. Return False after `timeout` seconds."""
    sources: list[Any] = [*(link._inbox for link in links), *pipes]
    if not sources:
        time.sleep(timeout)
    return bool(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000)))


def remove_folder(folder: Path) -> None:
    """Remove a local link's folder, if it is still there. Unlike `shutil.rmtree`, this needs no free descriptor."""
    for _ in range(1 + len(SOCKET_NAMES)):  # another thread may still be binding a socket in it
        with contextlib.suppress(OSError):
            for name in SOCKET_NAMES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
            return
