"""A two-way link between the front and one child: typed messages, over Unix sockets in a private folder or over TCP.

Each child has a folder or a secret of its own, so a late message from one that is gone reaches nobody.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from relight.core import sockets
from relight.core.messages import Command, Event

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# An engine that is this many steps ahead of the front waits for it.
MAX_UNREAD_REPORTS = 256
KEEPALIVE = 10  # seconds between probes of a quiet TCP connection


class Ticket(msgspec.Struct, frozen=True):
    """How a child on any machine reaches the front."""

    commands: str
    events: str
    secret: bytes


class Link(Generic[Sent, Received]):
    """One thread may send while another receives; neither half is safe to share."""

    def __init__(self, received: Any, send_limit: int, receive_limit: int) -> None:
        self._context = zmq.Context()
        self._outbox = self._context.socket(zmq.PUSH)
        self._inbox = self._context.socket(zmq.PULL)
        self._outbox.sndhwm = send_limit
        self._inbox.rcvhwm = receive_limit
        self._outbox.reconnect_ivl = self._inbox.reconnect_ivl = 10
        self._send_flags = 0
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(received)

    # The receiver binds and the sender connects: a connecting socket queues while its peer is absent, so the front
    # never blocks on an engine that is still starting, or dead.

    @staticmethod
    def to_engine(folder: Path) -> "Link[Command, Event]":
        link: Link[Command, Event] = Link(Event, send_limit=0, receive_limit=MAX_UNREAD_REPORTS)
        link._inbox.bind(f"ipc://{folder}/events")
        link._outbox.connect(f"ipc://{folder}/commands")
        return link

    @staticmethod
    def to_front(folder: Path) -> "Link[Event, Command]":
        link: Link[Event, Command] = Link(Command, send_limit=MAX_UNREAD_REPORTS, receive_limit=0)
        link._inbox.bind(f"ipc://{folder}/commands")
        link._outbox.connect(f"ipc://{folder}/events")
        return link

    # Over TCP the front binds both, since it has to name the ports before the child exists.

    @staticmethod
    def to_remote_engine(host: str) -> "tuple[Link[Command, Event], Ticket]":
        """What is sent while the link is not `connected` is dropped."""
        link: Link[Command, Event] = Link(Event, send_limit=0, receive_limit=MAX_UNREAD_REPORTS)
        link._send_flags = zmq.DONTWAIT
        secret = sockets.new_secret()
        commands, events = (sockets.listen(half, host, secret) for half in (link._outbox, link._inbox))
        return link, Ticket(commands, events, secret)

    @staticmethod
    def to_remote_front(ticket: Ticket, on_break: Callable[[], None]) -> "Link[Event, Command]":
        """A broken connection may have lost messages, so it is never made again. `on_break` runs in another thread."""
        link: Link[Event, Command] = Link(Command, send_limit=MAX_UNREAD_REPORTS, receive_limit=0)
        alarm = sockets.thread_socket(link._context, zmq.PULL)
        for number, (half, address) in enumerate([(link._inbox, ticket.commands), (link._outbox, ticket.events)]):
            half.reconnect_ivl = -1
            half.tcp_keepalive, half.tcp_keepalive_idle, half.tcp_keepalive_intvl = 1, KEEPALIVE, KEEPALIVE
            half.monitor(f"inproc://breaks-{number}", zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            alarm.connect(f"inproc://breaks-{number}")
            sockets.connect(half, address, ticket.secret)
        threading.Thread(target=_await_break, args=(alarm, on_break), daemon=True).start()
        return link

    @property
    def connected(self) -> bool:
        """For the sending thread to ask."""
        return bool(self._outbox.poll(0, zmq.POLLOUT))

    def send(self, message: Sent) -> None:
        with contextlib.suppress(zmq.Again):
            self._outbox.send(self._encoder.encode(message), self._send_flags)

    def receive(self, timeout: float) -> Received | None:
        """The next message, or None after `timeout` seconds."""
        if not wait_for_any([self], [], timeout):
            return None
        message: Received = self._decoder.decode(self._inbox.recv())
        return message

    def close(self, linger: float = 0) -> None:
        """Close both halves, giving unsent messages `linger` seconds to leave."""
        self._context.destroy(linger=int(linger * 1000))


def _await_break(alarm: zmq.Socket[bytes], on_break: Callable[[], None]) -> None:
    with alarm, contextlib.suppress(zmq.ContextTerminated):
        alarm.recv_multipart()
        on_break()


def wait_for_any(links: list[Link[Any, Any]], pipes: list[Any], timeout: float) -> bool:
    """Wait until a link has a message, or a pipe or socket can be read. False after `timeout` seconds."""
    sources: list[Any] = [*(link._inbox for link in links), *pipes]
    if not sources:
        time.sleep(timeout)
    return bool(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000)))
