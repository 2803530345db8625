"""Opens the channel between a KV sender and a receiver."""

import socket

from relight.engine.kv_transfer import wire


def open_channel(connection: socket.socket, secret: bytes, *, as_sender: bool, encrypted: bool) -> wire.Channel:
    """Authenticate the peer by `secret`, and return the channel that carries messages over `connection`."""
    keys = wire.greet(connection, secret, as_sender=as_sender)
    if not encrypted:
        return wire.Channel(connection)
    # Only engines that listen beyond loopback, as on Ray, have to load `cryptography`.
    from relight.engine.kv_transfer.encryption import EncryptedChannel

    return EncryptedChannel(connection, keys)
