"""Encrypts KV between machines, with AES-GCM.

KV gives its prompt away, and a checksum is a plain sum that anyone on the path could make match.
"""

import itertools
import socket
from collections.abc import Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from relight.engine.kv_transfer.wire import Channel, Keys

FRAME_BYTES = 4 * 2**20  # a longer message is cut up, so that one end decrypts while the other encrypts
TAG_BYTES, NONCE_BYTES = 16, 12


class EncryptedChannel(Channel):
    """Carries messages in encrypted frames.

    A frame's nonce is its number, so a frame that is dropped, repeated or moved does not decrypt.
    """

    def __init__(self, connection: socket.socket, keys: Keys) -> None:
        super().__init__(connection)
        self._encrypter, self._decrypter = AESGCM(keys.sending), AESGCM(keys.receiving)
        self._frames_sent, self._frames_received = itertools.count(), itertools.count()
        self._buffer = np.empty(FRAME_BYTES + TAG_BYTES, np.uint8).data  # takes pages only as they are used

    def send(self, message: memoryview) -> None:
        for plain in _frames(message):
            encrypted = self._buffer[: len(plain) + TAG_BYTES]
            nonce = next(self._frames_sent).to_bytes(NONCE_BYTES)
            self._encrypter.encrypt_into(nonce, plain, None, encrypted)
            super().send(encrypted)

    def fill(self, message: memoryview) -> None:
        for plain in _frames(message):
            encrypted = self._buffer[: len(plain) + TAG_BYTES]
            super().fill(encrypted)
            nonce = next(self._frames_received).to_bytes(NONCE_BYTES)
            try:
                self._decrypter.decrypt_into(nonce, encrypted, None, plain)
            except InvalidTag:
                raise ConnectionError("its data was changed on the way") from None


def _frames(message: memoryview) -> Iterator[memoryview]:
    whole = message.cast("B")
    return (whole[start : start + FRAME_BYTES] for start in range(0, len(whole), FRAME_BYTES))
