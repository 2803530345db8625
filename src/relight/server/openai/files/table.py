"""Files in the journal. A file is its parts in order: pieces of an upload, or the result of each line of a batch."""

import time
from collections.abc import Iterator

import msgspec

from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import Stored, add_object, finish_object, read_parts, select_objects
from relight.server.durable import owned
from relight.server.encoding import Json

FILE = "file"


class File(msgspec.Struct):
    filename: str
    purpose: str
    size: int = 0
    created_at: int = 0


def begin_file(db: Db, owner: str, file: File) -> int:
    """Add a file that nobody sees until it is finished."""
    return add_object(db, owned.new_name(db, "file-"), FILE, owner, file)


def finish_file(db: Db, object_id: int, file: File, lifetime: int) -> None:
    now = int(time.time())
    finish_object(db, object_id, msgspec.structs.replace(file, created_at=now), now + lifetime)


def find_file(db: Db, owner: str, name: str) -> Stored[File] | None:
    return owned.find_owned(db, File, FILE, owner, name)


def delete_file(db: Db, owner: str, name: str) -> bool:
    """Delete a file, and say whether there was one. If a batch still reads it, it only expires."""
    if stored := find_file(db, owner, name):
        db.execute("UPDATE objects SET expires_at = 0 WHERE id = ?", [stored.id])
        if not db.execute("SELECT 1 FROM readers WHERE file = ?", [stored.id]).fetchone():
            owned.delete(db, stored.id)
    return stored is not None


def delete_broken_uploads(db: Db) -> None:
    """Delete the uploads that the last server did not finish, none of which it acknowledged."""
    for stored in list(select_objects(db, File, "is_finished = 0 AND kind = ?", FILE)):
        if stored.data.purpose == "batch":
            owned.delete(db, stored.id)


def read_content(journal: Journal, object_id: int) -> Iterator[bytes]:
    """Yield a file's content a page at a time. It waits for the disk, so take the pages in a thread."""
    after = -1
    while page := journal.read(read_parts, bytes, object_id, after).result():
        yield b"".join(page.values())
        after = max(page)


def as_json(stored: Stored[File]) -> Json:
    file = stored.data
    return {
        "id": stored.name,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": stored.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
