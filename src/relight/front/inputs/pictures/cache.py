"""Keeps preprocessed pictures, since a conversation sends all of its pictures again with every turn."""

import threading
from collections import OrderedDict

from relight.core.images import Picture

BYTES_PER_ENTRY = 2**13  # besides the pixels


class PictureCache:
    """The least recently used picture goes first. It is safe to use from several threads."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._pictures: OrderedDict[bytes, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Picture | None:
        with self._lock:
            if key in self._pictures:
                self._pictures.move_to_end(key)
            return self._pictures.get(key)

    def put(self, key: bytes, picture: Picture) -> None:
        with self._lock:
            if key in self._pictures or _size(picture) > self._max_bytes:
                return
            self._pictures[key] = picture
            self.num_bytes += _size(picture)
            while self.num_bytes > self._max_bytes:
                self.num_bytes -= _size(self._pictures.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._pictures.clear()
            self.num_bytes = 0


def _size(picture: Picture) -> int:
    return BYTES_PER_ENTRY + sum(len(image.pixels) for image in picture.images)
