"""The TCP connection for KV. Each end proves that it has the secret, and derives the connection's keys from it."""

import hmac
import secrets
import select
import socket
import struct
from typing import NamedTuple

SILENCE = 5  # seconds after which a peer that owes an answer counts as lost
NONCE = 32  # bytes in a nonce, and in a proof of the secret


class Keys(NamedTuple):
    sending: bytes
    receiving: bytes


class Channel:
    """Carries messages as they are. They have no header: the receiver must ask for the sizes that were sent."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, message: memoryview) -> None:
        self._connection.sendall(message)

    def fill(self, message: memoryview) -> None:
        """Receive the next message into this buffer."""
        rest = message.cast("B")
        while rest:
            try:
                count = self._connection.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                raise ConnectionError(f"it was silent for {SILENCE} s") from None
            if not count:
                raise ConnectionError("it closed the connection")
            rest = rest[count:]

    def receive(self, size: int) -> bytes:
        message = bytearray(size)
        self.fill(memoryview(message))
        return bytes(message)


def greet(connection: socket.socket, secret: bytes, *, as_sender: bool) -> Keys:
    """Prove the secret to each other, and return keys that no other connection has.

    The receiver proves it first, so a stranger gets nothing from a sender but a random number.
    """
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # The kernel's timeouts let a whole message move in one call. With Python's, each packet would wait for the GIL.
    connection.settimeout(None)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE, 0))
    channel, our_nonce = Channel(connection), secrets.token_bytes(NONCE)
    connection.sendall(our_nonce)
    their_nonce = channel.receive(NONCE)
    from_us = bytes([as_sender]) + our_nonce + their_nonce
    from_them = bytes([not as_sender]) + their_nonce + our_nonce

    def derive(purpose: bytes, direction: bytes) -> bytes:
        return hmac.digest(secret, purpose + direction, "sha256")

    if not as_sender:
        connection.sendall(derive(b"proof", from_us))
    if not hmac.compare_digest(channel.receive(NONCE), derive(b"proof", from_them)):
        raise ConnectionError("it has another secret")
    if as_sender:
        connection.sendall(derive(b"proof", from_us))
    return Keys(sending=derive(b"key", from_us), receiving=derive(b"key", from_them))


def has_news(connection: socket.socket, timeout: float | None) -> bool:
    """Say whether data arrives, or the connection ends, within `timeout` seconds. None waits without a limit."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))
