"""The rows that all uses of a journal share: objects, their parts, and their entries."""

import hashlib
import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from relight.front.journal.schema import OBJECT_BYTES
from relight.front.journal.values import pack, unpack

T = TypeVar("T")

PAGE_BYTES = 2**20  # of parts or of entries that are read at once; one alone may be more
ROWS_PER_INSERT = 128  # Before 3.32, SQLite takes at most 999 values in a statement.


class Stored(NamedTuple, Generic[T]):
    """An object as it was read."""

    id: int
    name: str
    owner: str
    is_finished: bool
    expires_at: int | None
    data: T


def add_object(db: sqlite3.Connection, name: str, kind: str, owner: str, data: object) -> int:
    """Add an object, which is unfinished at first, and return its id."""
    packed = pack(data)
    added = db.execute(
        "INSERT INTO objects (name, kind, owner, is_finished, size, data) VALUES (?, ?, ?, 0, ?, ?)",
        [name, kind, owner, OBJECT_BYTES + len(packed), packed],
    )
    assert added.lastrowid
    return added.lastrowid


def select_objects(db: sqlite3.Connection, kind: type[T], condition: str, *values: object) -> Iterator[Stored[T]]:
    """Yield the objects that meet an SQL condition, with their data decoded as `kind`."""
    query = f"SELECT id, name, owner, is_finished, expires_at, data FROM objects WHERE {condition}"
    for object_id, name, owner, is_finished, expires_at, data in db.execute(query, values):
        yield Stored(object_id, name, owner, bool(is_finished), expires_at, unpack(data, kind))


def find_object(db: sqlite3.Connection, kind: type[T], object_id: int) -> Stored[T] | None:
    return next(select_objects(db, kind, "id = ?", object_id), None)


def update_object(db: sqlite3.Connection, object_id: int, data: object) -> None:
    db.execute("UPDATE objects SET data = ? WHERE id = ?", [pack(data), object_id])


def finish_object(db: sqlite3.Connection, object_id: int, data: object, expires_at: int | None) -> None:
    """Mark an object as finished, and drop the entries that it still has."""
    db.execute("DELETE FROM entries WHERE object = ?", [object_id])
    query = "UPDATE objects SET is_finished = 1, data = ?, expires_at = ? WHERE id = ?"
    db.execute(query, [pack(data), expires_at, object_id])


def delete_object(db: sqlite3.Connection, object_id: int) -> None:
    db.execute("DELETE FROM objects WHERE id = ?", [object_id])


def add_part(db: sqlite3.Connection, object_id: int, number: int, data: object) -> None:
    add_parts(db, object_id, {number: data})


def add_parts(db: sqlite3.Connection, object_id: int, parts: Mapping[int, object]) -> None:
    """Add parts to an object, each under its number."""
    rows = [(object_id, number, pack(data)) for number, data in parts.items()]
    for first in range(0, len(rows), ROWS_PER_INSERT):
        # `executemany` takes ten times as long: within a savepoint, each statement costs more than the one before.
        some = rows[first : first + ROWS_PER_INSERT]
        db.execute("INSERT INTO parts VALUES " + ", ".join(["(?, ?, ?)"] * len(some)), [*itertools.chain(*some)])


def read_parts(db: sqlite3.Connection, kind: type[T], object_id: int, after: int) -> dict[int, T]:
    """Return a page of an object's parts by their numbers, from the first whose number is above `after`."""
    page, size = {}, 0
    query = "SELECT number, data FROM parts WHERE object = ? AND number > ? ORDER BY number"
    for number, data in db.execute(query, [object_id, after]):
        page[number] = unpack(data, kind)
        size += len(data)
        if size >= PAGE_BYTES:
            break
    return page


def add_entry(
    db: sqlite3.Connection,
    object_id: int,
    number: int,
    request: object,
    custom_id: str | None = None,
    rank: bytes = b"",
) -> int:
    """Add an entry, and return its id. Its number ends its rank, so that each rank names one place in the order."""
    added = db.execute(
        "INSERT INTO entries (object, number, custom_id, rank, request) VALUES (?, ?, ?, ?, ?)",
        [object_id, number, custom_id, rank + number.to_bytes(5), pack(request)],
    )
    assert added.lastrowid
    return added.lastrowid


def derive_seed(*parts: object) -> int:
    """Make a seed that depends on these plain values alone, in every release."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8])
