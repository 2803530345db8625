"""A two-way link between the front and one engine: typed messages over Unix sockets in a private folder.

Each engine has a folder of its own, so a late message from one that is gone reaches nobody.
"""

import time
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from relight.core.messages import Command, Event

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# An engine that is this many steps ahead of the front waits for it.
MAX_UNREAD_REPORTS = 256


class Link(Generic[Sent, Received]):
    """One thread may send while another receives; neither half is safe to share."""

    def __init__(self, received: Any, send_limit: int, receive_limit: int) -> None:
        self._context = zmq.Context()
        self._outbox = self._context.socket(zmq.PUSH)
        self._inbox = self._context.socket(zmq.PULL)
        self._outbox.sndhwm = send_limit
        self._inbox.rcvhwm = receive_limit
        self._outbox.reconnect_ivl = self._inbox.reconnect_ivl = 10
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

    def send(self, message: Sent) -> None:
        self._outbox.send(self._encoder.encode(message))

    def receive(self, timeout: float) -> Received | None:
        """The next message, or None after `timeout` seconds."""
        if not wait_for_any([self], [], timeout):
            return None
        message: Received = self._decoder.decode(self._inbox.recv())
        return message

    def close(self, linger: float = 0) -> None:
        """Close both halves, giving unsent messages `linger` seconds to leave."""
        self._context.destroy(linger=int(linger * 1000))


def wait_for_any(links: list[Link[Any, Any]], pipes: list[int], timeout: float) -> bool:
    """Wait until a link has a message or a pipe is closed. False if `timeout` seconds passed first."""
    sources: list[Any] = [*(link._inbox for link in links), *pipes]
    if not sources:
        time.sleep(timeout)
    return bool(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000)))
