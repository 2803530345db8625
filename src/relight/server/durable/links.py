"""Stores lists of items as chains of links, so that conversations which start alike share their starts on disk."""

import hashlib
from collections.abc import Iterable

from relight.front.journal.journal import Db
from relight.front.journal.values import pack, unpack


def add_chain(db: Db, owner: str, items: list[bytes]) -> list[bytes]:
    """Store the links that are missing, and return the key of each item's link. Hold the last, or they are lost."""
    keys = [hashlib.sha256(owner.encode()).digest()]
    for item in items:
        keys.append(hashlib.sha256(keys[-1] + item).digest())
    for index in reversed(range(len(items))):
        if db.execute("SELECT 1 FROM links WHERE key = ?", [keys[index + 1]]).fetchone():
            break
        previous = keys[index] if index else None
        db.execute("INSERT INTO links VALUES (?, ?, ?, ?)", [keys[index + 1], previous, owner, pack(items[index])])
    return keys[1:]


def read_link(db: Db, key: bytes) -> tuple[bytes, bytes | None]:
    """Return a link's item, and the key of the link before it."""
    data, previous = db.execute("SELECT data, previous FROM links WHERE key = ?", [key]).fetchone() or (None, None)
    return unpack(data, bytes), previous


def read_chain(db: Db, last: bytes | None) -> list[bytes]:
    items = []
    while last:
        item, last = read_link(db, last)
        items.append(item)
    return items[::-1]


def hold(db: Db, object_id: int, key: bytes, item_id: str | None = None) -> None:
    db.execute("INSERT INTO holds VALUES (?, ?, ?)", [object_id, key, item_id])


def held_by(db: Db, object_id: int) -> list[bytes]:
    return [key for [key] in db.execute("SELECT link FROM holds WHERE object = ?", [object_id])]


def release(db: Db, keys: Iterable[bytes]) -> None:
    """Delete these links and those before them, as far as nothing holds them or follows them."""
    is_needed = "SELECT 1 FROM holds WHERE link = :key UNION ALL SELECT 1 FROM links WHERE previous = :key LIMIT 1"
    for key in keys:
        while key and not db.execute(is_needed, {"key": key}).fetchone():
            [previous] = db.execute("SELECT previous FROM links WHERE key = ?", [key]).fetchone() or [None]
            db.execute("DELETE FROM links WHERE key = ?", [key])
            key = previous
