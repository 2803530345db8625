"""Keeps a private copy of each adapter's weights, since training often writes a new version over the old one."""

import contextlib
import hashlib
import shutil
import tempfile
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from relight.core.errors import StartupError
from relight.core.lora import Adapter, Scaling
from relight.core.pinned import pin_open

GRACE = 60  # seconds; an engine may still load an adapter for a record that the front has just aborted


@dataclass
class Copy:
    file: IO[bytes]  # it has no name, so no death of the front leaves it behind
    adapter: "weakref.ref[Adapter]"
    unused_since: float | None = None


class Copies:
    """A copy lasts as long as anything refers to its `Adapter`, as a name or a record does. It has no lock."""

    def __init__(self) -> None:
        self._copies: dict[bytes, Copy] = {}  # by the adapter's hash

    def make(self, path: Path, scaling: Scaling) -> Adapter:
        self.sweep()
        with contextlib.ExitStack() as unless_kept:
            try:
                file = unless_kept.enter_context(tempfile.TemporaryFile())
                with path.open("rb") as source:
                    shutil.copyfileobj(source, file)
                file.seek(0)
            except OSError as error:
                raise StartupError(f"cannot copy {path} to {tempfile.gettempdir()}: {error.strerror}") from None
            digest = hashlib.file_digest(file, "sha256")
            digest.update(msgspec.msgpack.encode(scaling))
            if (known := self._copies.get(digest.digest())) and (adapter := known.adapter()):
                return adapter
            kept = known.file if known else file
            adapter = Adapter(digest.digest(), pin_open(kept.fileno(), path), scaling)
            self._copies[adapter.hash] = Copy(kept, weakref.ref(adapter))
            if not known:
                unless_kept.pop_all()
        return adapter

    def sweep(self) -> None:
        """Delete the copies that have been unused for a while."""
        now = time.monotonic()
        for key, copy in list(self._copies.items()):
            if copy.adapter() is None:
                copy.unused_since = copy.unused_since or now
                if now - copy.unused_since >= GRACE:
                    self._copies.pop(key).file.close()

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].file.close()
