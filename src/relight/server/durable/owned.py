"""Finds the objects of one API key, and keeps what each key stores within its share of the disk."""

import re
import secrets
import time
from collections.abc import Iterator
from typing import TypeVar

from starlette.exceptions import HTTPException

from relight.core.errors import InvalidRequestError, JournalFullError
from relight.front.journal.journal import Db
from relight.front.journal.objects import Stored, delete_object, select_objects
from relight.server.durable import links
from relight.server.once_log import quoted

T = TypeVar("T")

ID_DIGITS = 10
DELETED_AT_ONCE = 64
STORED_RESPONSE = "response"  # the one kind of object that gives way when its owner needs room
# An unfinished file is still being written, and an object that has expired waits to be deleted.
VISIBLE = "kind = ? AND owner = ? AND (is_finished OR kind != 'file') AND (expires_at IS NULL OR expires_at > ?)"


def find_owned(db: Db, data: type[T], kind: str, owner: str, name: str) -> Stored[T] | None:
    if not name.isascii():  # it may hold a lone surrogate
        return None
    return next(select_objects(db, data, f"name = ? AND {VISIBLE}", name, kind, owner, time.time()), None)


def list_owned(
    db: Db, data: type[T], kind: str, owner: str, after: str | None, *, newest_first: bool = True
) -> Iterator[Stored[T]]:
    """Yield an owner's objects of one kind, from the one after `after`. That one may have been deleted since."""
    start = 2**62 if newest_first else 0
    if after is not None and (start := _id_in(after)) < 0:
        raise InvalidRequestError(f"after must be the id of a {kind}, got {quoted(after)}", "after")
    rest = "id < ? ORDER BY id DESC" if newest_first else "id > ? ORDER BY id"
    return select_objects(db, data, f"{VISIBLE} AND {rest}", kind, owner, time.time(), start)


def new_name(db: Db, prefix: str) -> str:
    """Name the next object. The name ends in its id, so a list can go on from one that has been deleted."""
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'objects'").fetchone()
    return f"{prefix}{secrets.token_hex(16)}{row[0] + 1 if row else 1:0{ID_DIGITS}x}"


def _id_in(name: str) -> int:
    return int(name[-ID_DIGITS:], 16) if re.fullmatch(r"[a-z]+[-_][0-9a-f]{33,}", name) else -1


def not_found(kind: str, name: str) -> HTTPException:
    causes = "it has expired, was deleted, or belongs to another API key or another --state-dir"
    return HTTPException(404, f"{kind} {quoted(name)} was not found: {causes}")


def unfinished(db: Db, kind: str) -> list[int]:
    rows = db.execute("SELECT id FROM objects WHERE is_finished = 0 AND kind = ? ORDER BY id", [kind])
    return [object_id for [object_id] in rows]


def delete(db: Db, object_id: int) -> None:
    """Delete an object, with the links that no other holds."""
    held = links.held_by(db, object_id)
    delete_object(db, object_id)
    links.release(db, held)


def make_room(db: Db, owner: str, share: int, size: int = 0) -> None:
    """See that an owner can store `size` more bytes, at the cost of its oldest ordinary responses. Otherwise raise."""
    while (used := _usage(db, owner)) + size > share:
        query = "SELECT min(id) FROM objects WHERE owner = ? AND kind = ? AND is_finished = 1"
        [oldest] = db.execute(query, [owner, STORED_RESPONSE]).fetchone()
        if oldest is None:
            raise JournalFullError(
                f"with what is stored already, this needs {used + size} bytes of the state folder, and the limit for "
                f"an API key is {share}; delete files or responses, or raise --max-state-bytes"
            )
        delete(db, oldest)


def _usage(db: Db, owner: str) -> int:
    row = db.execute("SELECT size FROM usage WHERE owner = ?", [owner]).fetchone()
    return int(row[0]) if row else 0


def delete_expired(db: Db) -> bool:
    """Delete some of what has expired, and say whether more may be left. A file stays while a batch still reads it."""
    query = """
        SELECT id FROM objects WHERE is_finished = 1 AND expires_at <= ?
        AND id NOT IN (SELECT file FROM readers) LIMIT ?
    """
    rows = db.execute(query, [time.time(), DELETED_AT_ONCE]).fetchall()
    for [object_id] in rows:
        delete(db, object_id)
    return len(rows) == DELETED_AT_ONCE
