"""`Journal`: the one thread that uses a journal's file. Callers hand it functions, and it commits them in groups."""

import contextlib
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from relight.core.errors import JournalError
from relight.front.journal.file import JournalDamagedError, connect, explain
from relight.front.journal.trail import Trails

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Db = sqlite3.Connection

SAVE_INTERVAL = 0.05  # seconds between two looks for tokens that are due
RETRY_INTERVAL = 1.0  # seconds between two such looks after a write has failed
MAX_GROUP = 256  # operations in one transaction


class Operation(NamedTuple):
    run: Callable[[Db], Any]
    future: Future[Any]
    writes: bool = False
    acknowledges: bool = False


class Journal:
    """Any thread may call it. No step waits for it: the supervisors only append to the queues of `trails`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trails = Trails()
        self.failure: JournalError | None = None  # why the latest write failed, if it did
        self._db = connect(path)
        self._operations: queue.SimpleQueue[Operation | None] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="relight-journal", daemon=True)
        self._thread.start()

    def read(self, run: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Call `run` with the connection. It sees what has been committed, and works on a full disk too."""
        return self._submit(Operation(lambda db: run(db, *args, **kwargs), Future()))

    def write(self, run: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Call `run` with the connection. The result comes once its changes are on disk; if it raises, it has none."""
        return self._submit(Operation(lambda db: run(db, *args, **kwargs), Future(), writes=True))

    def accept(self, run: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Write what cannot be computed again. It goes into the file itself, since SQLite passes over a damaged log."""
        return self._submit(Operation(lambda db: run(db, *args, **kwargs), Future(), writes=True, acknowledges=True))

    def save_trails(self) -> Future[None]:
        """Write every token that has been received."""
        return self.write(self.trails.save_all)

    def close(self) -> None:
        """Write what is left, as far as that can be done, and release the file."""
        self.save_trails()
        with self._closing:
            self._is_closed = True
            self._operations.put(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, operation: Operation) -> Future[Any]:
        with self._closing:
            if self._is_closed:
                operation.future.set_exception(JournalError(f"the journal {self.path} has been closed"))
            else:
                self._operations.put(operation)
        return operation.future

    def _run(self) -> None:
        next_save, is_closed = 0.0, False
        while not is_closed:
            taken = self._take(max(next_save - time.monotonic(), 0))
            is_closed = None in taken
            operations = [each for each in taken if each and each.future.set_running_or_notify_cancel()]
            writes = [each for each in operations if each.writes]
            if time.monotonic() >= next_save:
                next_save = time.monotonic() + (RETRY_INTERVAL if self.failure else SAVE_INTERVAL)
                if self.trails.has_unsaved:
                    writes.append(Operation(self.trails.save_due, Future(), writes=True))
            if writes:
                self._commit(writes)
            for operation in operations:
                if not operation.writes:
                    self._read(operation)
        self._db.close()

    def _take(self, timeout: float) -> list[Operation | None]:
        taken: list[Operation | None] = []
        with contextlib.suppress(queue.Empty):
            taken.append(self._operations.get(timeout=timeout))
            while len(taken) < MAX_GROUP:
                taken.append(self._operations.get_nowait())
        return taken

    def _call(self, operation: Operation) -> Any:
        try:
            return operation.run(self._db)
        finally:
            self._db.close_cursors()

    def _read(self, operation: Operation) -> None:
        try:
            operation.future.set_result(self._call(operation))
        except sqlite3.DatabaseError as error:
            explained = explain(error, self.path)
            if isinstance(explained, JournalDamagedError):
                self._note_failure(explained)
            operation.future.set_exception(explained)
        except Exception as error:
            operation.future.set_exception(error)

    def _commit(self, operations: list[Operation]) -> None:
        """Run operations in one transaction. An error of the file's fails them all, and any other only its own."""
        if not isinstance(self.failure, JournalDamagedError):
            try:
                self._transact(operations)
                return
            except sqlite3.DatabaseError as error:
                with contextlib.suppress(sqlite3.DatabaseError):
                    self._db.rollback()
                self.trails.note_rollback()
                self._note_failure(explain(error, self.path))
        for operation in operations:
            if not operation.future.done():
                operation.future.set_exception(_copy_of(self.failure))

    def _transact(self, operations: list[Operation]) -> None:
        db, results, num_changes = self._db, [], self._db.total_changes
        db.execute("BEGIN")
        for operation in operations:
            db.execute("SAVEPOINT operation")
            try:
                results.append((operation.future, self._call(operation)))
            except sqlite3.DatabaseError:
                raise
            except Exception as error:
                db.execute("ROLLBACK TO operation")
                self.trails.note_rollback()
                operation.future.set_exception(error)
            db.execute("RELEASE operation")
        db.execute("COMMIT")
        self.trails.note_commit()
        if db.total_changes > num_changes:
            self.failure = None
        if any(each.acknowledges for each in operations):
            with contextlib.suppress(sqlite3.DatabaseError):  # with no room for this, the log still has it all
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        for future, result in results:
            future.set_result(result)

    def _note_failure(self, error: JournalError) -> None:
        if str(error) != str(self.failure):
            logger.error("%s", error)
        self.failure = error


def _copy_of(error: JournalError | None) -> JournalError:
    """Copy an error, so that no exception gathers the tracebacks of many callers."""
    assert error
    return type(error)(*error.args)
