"""Plain TCP for KV. Each end proves that it has the secret, and nothing is encrypted: that would be far slower."""

import hmac
import secrets
import select
import socket
import struct

SILENCE = 5  # seconds after which a peer that owes an answer counts as lost
NONCE = 32  # bytes, as a proof has


def greet(connection: socket.socket, secret: bytes, *, as_lender: bool) -> None:
    """The reader proves it first, so a stranger gets nothing from a lender but a random number."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # The kernel's timeouts let a piece move in one call. With Python's, each packet would wait for the GIL.
    connection.settimeout(None)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE, 0))
    connection.sendall(ours := secrets.token_bytes(NONCE))
    theirs = receive(connection, NONCE)
    proof = hmac.digest(secret, bytes([as_lender]) + ours + theirs, "sha256")
    if not as_lender:
        connection.sendall(proof)
    expected = hmac.digest(secret, bytes([not as_lender]) + theirs + ours, "sha256")
    if not hmac.compare_digest(receive(connection, NONCE), expected):
        raise ConnectionError("it has another secret")
    if as_lender:
        connection.sendall(proof)


def receive(connection: socket.socket, size: int) -> bytes:
    fill(connection, memoryview(buffer := bytearray(size)))
    return bytes(buffer)


def fill(connection: socket.socket, buffer: memoryview) -> None:
    rest = buffer.cast("B")
    while rest:
        try:
            count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        except BlockingIOError:
            raise ConnectionError(f"it was silent for {SILENCE} s") from None
        if not count:
            raise ConnectionError("it closed the connection")
        rest = rest[count:]


def has_news(connection: socket.socket, timeout: float | None) -> bool:
    """Data, or the connection's end."""
    (poll := select.poll()).register(connection, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))
