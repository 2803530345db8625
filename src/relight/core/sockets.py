"""Opens ZeroMQ sockets over TCP that are encrypted, and that admit only the processes of one launch.

Both ends derive the same CURVE key pair from the secret, and each lets in only a peer that proves that it has the
private key.
"""

import contextlib
import hashlib
import secrets
import threading

import zmq
from zmq.utils import z85

LOOPBACK = "127.0.0.1"
ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to let a peer in (RFC 27)


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def listen(socket: zmq.Socket[bytes], host: str, secret: bytes) -> str:
    """Bind to a free port, and return the address."""
    public, private = _keys(secret)
    _start_authenticator(socket.context)
    socket.curve_publickey, socket.curve_secretkey = public, private
    socket.curve_server = True
    socket.zap_domain = public  # tells the authenticator which key this socket admits; it never leaves the process
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(socket: zmq.Socket[bytes], address: str, secret: bytes) -> None:
    """Connect to an address that `listen` returned for the same secret."""
    public, private = _keys(secret)
    socket.curve_publickey, socket.curve_secretkey = public, private
    socket.curve_serverkey = public
    socket.ipv6 = "[" in address
    socket.connect(address)


def thread_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    """Open a socket that `context.destroy` does not close. Its thread has to close it on `ContextTerminated`."""
    socket: zmq.Socket[bytes] = zmq.Context.shadow(context.underlying).socket(kind)
    socket.linger = 0
    return socket


def _keys(secret: bytes) -> tuple[bytes, bytes]:
    """Derive the CURVE key pair (public, private) from a secret."""
    if len(secret) < 32:
        raise ValueError("a launch's secret has 32 bytes")
    private: bytes = z85.encode(hashlib.sha256(secret).digest())
    return zmq.curve_public(private), private


def _start_authenticator(context: zmq.Context[zmq.Socket[bytes]]) -> None:
    """Start the thread that checks each peer's key, unless the context has one.

    Without it, CURVE admits any client that knows the listener's public key, which CURVE does not promise to hide.
    """
    handler = thread_socket(context, zmq.REP)
    try:
        handler.bind(ZAP_ENDPOINT)
    except zmq.ZMQError as error:
        handler.close()
        if error.errno != zmq.EADDRINUSE:  # one serves all sockets of a context
            raise
    else:
        threading.Thread(target=_authenticate, args=(handler,), name="relight-zap", daemon=True).start()


def _authenticate(handler: zmq.Socket[bytes]) -> None:
    """Answer ZeroMQ's authentication requests: admit a peer whose public key is the one in the socket's domain."""
    with handler, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, request, admitted, _, _, mechanism, *keys = handler.recv_multipart()
            known = mechanism == b"CURVE" and secrets.compare_digest(z85.encode(keys[0]), admitted)
            handler.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])
