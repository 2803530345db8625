"""Pins weight files as they were when the front started, so that every engine loads the same bytes or refuses to start.

Checksums say whether a file has those bytes. A file whose `Stamp` is unchanged does not have to be read again.
"""

import contextlib
import functools
import os
import zlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from relight.core.errors import StartupError

CHECKSUM_BYTES = 64 * 2**20  # of the file, for each checksum
READ_BYTES = 2**20
MAX_READERS = 16


class Stamp(msgspec.Struct, frozen=True):
    """What the file system says of a file. No write leaves `ctime_ns` as it was, but a `chmod` changes it too."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, file: str | int) -> Self:
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class PinnedFile(msgspec.Struct, frozen=True):
    """A weight file as the front found it at the start."""

    path: str
    held_path: str  # the front's open descriptor, which on its machine outlasts a move, a deletion or a replacement
    stamp: Stamp
    checksums: list[int]


class VerifiedFile(NamedTuple):
    """A path that had the bytes of a pinned file while it had this stamp."""

    pinned: PinnedFile
    path: str
    stamp: Stamp

    def check_unchanged(self) -> None:
        """Raise if the file has changed since it was verified. Call it after the last read."""
        with contextlib.suppress(OSError):
            stamp = Stamp.of(self.path)
            if stamp == self.stamp or (stamp.inode == self.stamp.inode and _has_content(self.path, self.pinned)):
                return
        raise StartupError(_changed_while_read(self.pinned.path))


def pin(path: Path, open_files: contextlib.ExitStack) -> PinnedFile:
    """Read a file for its checksums, and hold it open until `open_files` is closed."""
    try:
        return pin_open(open_files.enter_context(path.open("rb", buffering=0)).fileno(), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def pin_open(descriptor: int, path: Path) -> PinnedFile:
    """Read an open file for its checksums. It is the one at `path`, or a copy of that."""
    stamp = Stamp.of(descriptor)
    checksums = list(_checksums(descriptor, stamp.size))
    after = Stamp.of(descriptor)
    if (after.size, after.mtime_ns) != (stamp.size, stamp.mtime_ns):
        raise StartupError(_changed_while_read(str(path)))
    return PinnedFile(str(path), f"/proc/{os.getpid()}/fd/{descriptor}", stamp, checksums)


def verify(pinned: PinnedFile) -> VerifiedFile:
    """Find the pinned bytes: in the file that the front holds open, or else in the one that is now at its path."""
    with contextlib.suppress(OSError):
        stamp = Stamp.of(pinned.held_path)
        is_ours = stamp.inode == pinned.stamp.inode  # on another machine, that path belongs to some other process
        if is_ours and (stamp == pinned.stamp or _has_content(pinned.held_path, pinned)):
            return VerifiedFile(pinned, pinned.held_path, stamp)
    try:
        stamp = Stamp.of(pinned.path)
        if stamp == pinned.stamp or _has_content(pinned.path, pinned):
            return VerifiedFile(pinned, pinned.path, stamp)
    except OSError as error:
        raise StartupError(
            f"cannot read {pinned.path} ({error.strerror}); put back the file that Relight started with"
        ) from None
    raise StartupError(
        f"{pinned.path} differs from the file that Relight started with; put that one back, or start Relight again to "
        "serve the new weights"
    )


def _changed_while_read(path: str) -> str:
    return f"{path} changed while it was being read; start Relight once the file is complete"


def _has_content(path: str, pinned: PinnedFile) -> bool:
    with open(path, "rb", buffering=0) as file:
        if Stamp.of(file.fileno()).size != pinned.stamp.size:
            return False
        with contextlib.closing(_checksums(file.fileno(), pinned.stamp.size)) as checksums:
            return all(found == wanted for found, wanted in zip(checksums, pinned.checksums, strict=True))


def _checksums(descriptor: int, size: int) -> Generator[int, None, None]:
    """Yield the checksum of each part of the file, in order. Closing the generator stops the reading."""
    pool = ThreadPoolExecutor(MAX_READERS)
    try:
        yield from pool.map(functools.partial(_checksum, descriptor, size), range(0, size, CHECKSUM_BYTES))
    finally:
        pool.shutdown(cancel_futures=True)


def _checksum(descriptor: int, size: int, start: int) -> int:
    checksum, offset = 0, start
    end = min(start + CHECKSUM_BYTES, size)
    while data := os.pread(descriptor, min(READ_BYTES, end - offset), offset):
        checksum = zlib.crc32(data, checksum)
        offset += len(data)
    return checksum
