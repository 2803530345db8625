"""Takes entries from the journal to run them, and counts the deaths of the server that each may have caused.

An entry is marked as active before it is touched. A token on disk clears the mark and the count, and a clean end of the
server clears the mark. So a mark that is there at the next start is a death through which the entry stood still.
"""

from typing import NamedTuple

from relight.front.journal.journal import Db
from relight.front.journal.objects import PAGE_BYTES
from relight.front.journal.trail import Trail, Trails
from relight.front.journal.values import unpack

# Most deaths come from outside, so it takes as many to condemn a request as it takes kills of an engine.
DEATHS_OF_A_SUSPECT, MAX_DEATHS = 3, 12
PAGE_ENTRIES = 64


class Entry(NamedTuple):
    id: int
    number: int
    custom_id: str | None
    rank: bytes
    deaths: int
    request: bytes
    trail: Trail

    @property
    def is_suspect(self) -> bool:
        return self.deaths >= DEATHS_OF_A_SUSPECT


def take_entries(db: Db, trails: Trails, object_id: int, after: bytes = b"") -> list[Entry]:
    """Return the next of an object's entries, after that of this rank. Suspects are marked in their turns."""
    query = """
        SELECT id, number, custom_id, rank, deaths, request FROM entries
        WHERE object = ? AND rank > ? ORDER BY rank LIMIT ?
    """
    rows, size = [], 0
    for row in db.execute(query, [object_id, after, PAGE_ENTRIES]):
        rows.append(row)
        size += len(row[-1])
        if size >= PAGE_BYTES:
            break
    page = [
        Entry(entry_id, number, custom_id, rank, deaths, unpack(request, bytes), trails.load(db, entry_id))
        for entry_id, number, custom_id, rank, deaths, request in rows
    ]
    for entry in page:
        if not entry.is_suspect:
            mark_active(db, entry.id)
    return page


def mark_active(db: Db, entry_id: int) -> None:
    db.execute("UPDATE entries SET is_active = 1 WHERE id = ?", [entry_id])


def count_deaths(db: Db) -> None:
    db.execute("UPDATE entries SET deaths = deaths + 1, is_active = 0 WHERE is_active")


def note_clean_end(db: Db) -> None:
    db.execute("UPDATE entries SET is_active = 0 WHERE is_active")
