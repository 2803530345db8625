"""Encodes the values that a journal stores. Each has a checksum, since SQLite checks only its own structure."""

import sqlite3
import zlib
from typing import Any, TypeVar

import msgspec

from relight.core.errors import EngineError

T = TypeVar("T")

CHECKSUM_BYTES = 4
MAX_VALUE_BYTES = 900 * 10**6  # SQLite takes a row of up to 10**9


def pack(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    if len(data) > MAX_VALUE_BYTES:
        raise EngineError(f"the reply takes {len(data)} bytes, and a journal holds at most {MAX_VALUE_BYTES} at once")
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES) + data


def unpack(stored: object, kind: type[T]) -> T:
    """Decode what `pack` returned. Anything else raises as SQLite does for a damaged file."""
    if isinstance(stored, bytes):
        data = memoryview(stored)[CHECKSUM_BYTES:]
        if zlib.crc32(data).to_bytes(CHECKSUM_BYTES) == stored[:CHECKSUM_BYTES]:
            return msgspec.msgpack.decode(data, type=kind)
    raise sqlite3.DatabaseError("a stored value does not match its checksum")


def read_meta(db: sqlite3.Connection, name: str) -> Any:
    """Return a value that concerns the whole journal, or None if it has none of this name."""
    row = db.execute("SELECT data FROM meta WHERE name = ?", [name]).fetchone()
    return row and unpack(row[0], object)


def write_meta(db: sqlite3.Connection, name: str, value: object) -> None:
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", [name, pack(value)])
