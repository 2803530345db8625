"""ZeroMQ over TCP, for the processes of one launch alone: what they say is encrypted, and strangers are turned away."""

import hashlib
import secrets

import zmq
from zmq.utils import z85


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def listen(socket: zmq.Socket[bytes], host: str, secret: bytes) -> str:
    """Bind to a free port, and return the address."""
    socket.curve_publickey, socket.curve_secretkey = _keys(secret)
    socket.curve_server = True
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(socket: zmq.Socket[bytes], address: str, secret: bytes) -> None:
    socket.curve_publickey, socket.curve_secretkey = _keys(secret)
    socket.curve_serverkey = _keys(secret)[0]
    socket.ipv6 = "[" in address
    socket.connect(address)


def _keys(secret: bytes) -> tuple[bytes, bytes]:
    """CURVE's handshake opens with a box for the listener's public key, which is never sent, and so stays secret."""
    if len(secret) < 32:
        raise ValueError("a launch's secret has 32 bytes")
    private: bytes = z85.encode(hashlib.sha256(secret).digest())
    return zmq.curve_public(private), private
