"""Opens a journal's file, for this process alone, and words what can go wrong with it."""

import contextlib
import errno
import os
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relight.core.errors import JournalError, JournalFullError, JournalRefusedError
from relight.front.journal.schema import APPLICATION_ID, SCHEMA, VERSION

MAX_VERSION = 256  # no release will come near it
PRIVATE = 0o600  # SQLite gives its log the mode of the file


class JournalDamagedError(JournalError):
    """Nothing more is written to such a journal."""


def _damaged(path: Path, cause: object) -> JournalDamagedError:
    return JournalDamagedError(
        f"the journal {path} is damaged ({cause}), so nothing more is written to it; put back a copy of it, or move "
        "it away to start anew"
    )


class Connection(sqlite3.Connection):
    """Knows its cursors. One that is half read and lives on, as in a traceback, would keep the file locked."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def execute(self, *arguments: Any) -> sqlite3.Cursor:
        cursor = self.cursor()
        self._cursors.add(cursor)
        return cursor.execute(*arguments)

    def close_cursors(self) -> None:
        for cursor in list(self._cursors):
            cursor.close()
        self._cursors.clear()


def connect(path: Path) -> Connection:
    """Open a journal, or make it. A file that is anything else, or of a later release, is left as it is."""
    with explaining(path), contextlib.ExitStack() as on_error:
        _make_private_file(path)
        db = sqlite3.connect(
            path.absolute(), timeout=0, isolation_level=None, check_same_thread=False, factory=Connection
        )
        on_error.callback(db.close)
        on_error.callback(db.close_cursors)
        # The lock lasts until the connection closes, or its process dies. The log then needs no shared memory either.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        is_new = not _pragma(db, "application_id") and not db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if is_new:
            db.execute("PRAGMA auto_vacuum = FULL")  # what is deleted leaves the disk
        else:
            _check(db, path)
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            "PRAGMA temp_store = MEMORY;"
            f"BEGIN EXCLUSIVE; {SCHEMA if is_new else ''} COMMIT;"
        )
        on_error.pop_all()
        return db


def _make_private_file(path: Path) -> None:
    # Only a new file is opened: closing a descriptor drops every lock that this process has on the file.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, PRIVATE))
        _log_of(path).unlink(missing_ok=True)  # that of a journal which has been deleted
    if not path.is_file():
        raise JournalRefusedError(f"the journal {path} must be a regular file")
    if not path.stat().st_size:
        log = _log_of(path)
        if log.exists() and log.stat().st_size:  # SQLite would delete it
            raise _damaged(path, f"it is empty, and its log {log.name} is not")
        path.chmod(PRIVATE)


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _check(db: sqlite3.Connection, path: Path) -> None:
    if _pragma(db, "application_id") != APPLICATION_ID:
        raise _damaged(path, "or it is another program's database")
    if (version := _pragma(db, "user_version")) not in range(1, MAX_VERSION):
        raise _damaged(path, f"its format version reads {version}")
    if version != VERSION:
        raise JournalRefusedError(
            f"the journal {path} has format version {version}, and this release reads only up to {VERSION}; "
            "upgrade Relight, or give another path"
        )
    if (problem := _pragma(db, "quick_check(1)")) != "ok":
        raise _damaged(path, str(problem).splitlines()[-1])


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and of the system into a `JournalError` that names the file."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise explain(error, path) from None
    except UnicodeDecodeError:  # SQLite's message quotes the bytes of a damaged schema.
        raise _damaged(path, "its schema cannot be read") from None


def explain(error: OSError | sqlite3.DatabaseError, path: Path) -> JournalError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without the extended part
    if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
        return JournalFullError(f"cannot write the journal {path}: its disk is full. What it holds is safe")
    if code == sqlite3.SQLITE_IOERR:  # SQLite reports a quota, or a limit on the size of files, as this
        return JournalError(
            f"cannot use the journal {path}: its disk is full, over a quota or failing ({error}). What it holds is safe"
        )
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return JournalRefusedError(f"the journal {path} is in use by another run; end that one, or give another path")
    if code == sqlite3.SQLITE_NOTADB:
        return _damaged(path, "or it is some other kind of file")
    if type(error) is sqlite3.DatabaseError:
        return _damaged(path, error)
    return JournalError(f"cannot use the journal {path}: {getattr(error, 'strerror', None) or error}")
