"""Log output that never makes its caller wait: a thread writes it, and what finds no room is dropped and counted."""

import atexit
import contextlib
import io
import logging
import os
import queue
import select
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

STDERR_FD = 2
MAX_QUEUED_BYTES = 4 * 2**20
WRITE_BYTES = 2**16  # a write is cut to this, so that a slow reader can be told from a stopped one
MAX_QUEUED_RECORDS = 1024
FLUSH_TIMEOUT = 20  # seconds
STOPPED_READER_TIMEOUT = 2  # seconds for which `flush` waits for a reader that takes nothing
SUPERVISOR_THREAD = "relight-supervisor"


class OutputQueue(ABC, Generic[Item]):
    """A bounded queue, and the thread that writes its items in order."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.num_dropped = 0
        self._num_announced = 0
        self._size = 0
        self._is_writing = False
        self._last_progress = 0.0
        self._items: queue.SimpleQueue[tuple[Item, int]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finalizer or a signal handler may log while this thread holds it
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the thread, unless it runs. Call this early, since a full process table would prevent it."""
        with self._lock:
            if not self._thread:
                thread = threading.Thread(target=self._run, name="relight-log", daemon=True)
                thread.start()
                self._thread = thread

    def put(self, item: Item, size: int = 1, num_lines: int = 1) -> None:
        """Queue an item that takes `size` of the capacity. If the queue is full, count its lines as dropped."""
        with self._lock:
            if self._size >= self._capacity:
                self.num_dropped += num_lines
            else:
                self._size += size
                self._items.put((item, size))

    def flush(self) -> None:
        """Wait until all is written, unless the reader has stopped or is very slow."""
        deadline = time.monotonic() + FLUSH_TIMEOUT
        while self._size and self._thread and time.monotonic() < deadline:
            if self._is_writing and time.monotonic() - self._last_progress > STOPPED_READER_TIMEOUT:
                return
            time.sleep(0.005)

    def _run(self) -> None:
        while True:
            batch = [self._items.get()]
            batch += [self._items.get() for _ in range(self._items.qsize())]
            self._last_progress, self._is_writing = time.monotonic(), True
            with contextlib.suppress(Exception):  # there is nowhere to report that the log cannot be written
                self._write([item for item, _ in batch])
                num_new = self.num_dropped - self._num_announced
                if num_new and self._items.empty():
                    self._announce(num_new)
                    self._num_announced += num_new
            self._is_writing = False
            with self._lock:
                self._size -= sum(size for _, size in batch)

    @abstractmethod
    def _write(self, items: list[Item]) -> None: ...

    @abstractmethod
    def _announce(self, num_dropped: int) -> None:
        """Write a line that says how many were dropped."""


class StderrQueue(OutputQueue[bytes]):
    """Writes bytes to the process's standard error."""

    wrap_line: Callable[[str], str] | None = None  # puts a printed line into the log's format, if that is not text

    def write(self, data: bytes) -> None:
        """Queue what a process has printed."""
        self.write_formatted(self._formatted(data))

    def write_formatted(self, data: bytes) -> None:
        # A process that started with no standard error may have given that descriptor to something else.
        if data and sys.__stderr__:
            self.put(data, len(data), data.count(b"\n"))

    def _formatted(self, data: bytes) -> bytes:
        if not self.wrap_line:
            return data
        lines = filter(str.strip, data.decode(errors="backslashreplace").splitlines())
        return "".join(f"{self.wrap_line(line)}\n" for line in lines).encode()

    def _write(self, items: list[bytes]) -> None:
        unwritten = memoryview(b"".join(items))
        try:
            while unwritten:
                select.select([], [STDERR_FD], [])  # whoever shares the pipe may have made it non-blocking
                with contextlib.suppress(BlockingIOError):
                    unwritten = unwritten[os.write(STDERR_FD, unwritten[:WRITE_BYTES]) :]
                    self._last_progress = time.monotonic()
        except OSError:
            with self._lock:
                self.num_dropped += bytes(unwritten).count(b"\n")
            raise

    def _announce(self, num_dropped: int) -> None:
        line = f"relight: {num_dropped} log lines were dropped, because standard error did not take them\n"
        os.write(STDERR_FD, self._formatted(line.encode()))


class RecordQueue(OutputQueue[logging.LogRecord]):
    """Passes log records to their handlers, which belong to the user's program and may block."""

    def _write(self, items: list[logging.LogRecord]) -> None:
        for record in items:
            logging.getLogger(record.name).callHandlers(record)
            self._last_progress = time.monotonic()

    def _announce(self, num_dropped: int) -> None:
        logging.getLogger(__name__).warning("%d log records were dropped, because a handler was blocked", num_dropped)


stderr = StderrQueue(MAX_QUEUED_BYTES)
_records = RecordQueue(MAX_QUEUED_RECORDS)


class _QueuedStderr(io.RawIOBase):
    name = "<stderr>"

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        stderr.write(bytes(data))
        return len(data)

    def fileno(self) -> int:
        return STDERR_FD

    def isatty(self) -> bool:
        return os.isatty(STDERR_FD) and not stderr.wrap_line


def start() -> None:
    """Start the threads that write, unless they run."""
    stderr.start()
    _records.start()


@atexit.register
def flush() -> None:
    """Wait until all that is queued has been written, unless its reader has stopped."""
    _records.flush()
    stderr.flush()


def num_dropped_lines() -> int:
    return stderr.num_dropped + _records.num_dropped


def queue_stderr() -> None:
    """Send `sys.stderr` through the queue, for the rest of the process's life. A redirected one stays as it is."""
    original = sys.__stderr__
    if original and sys.stderr is original:
        stderr.start()
        sys.stderr = io.TextIOWrapper(_QueuedStderr(), original.encoding, "backslashreplace", line_buffering=True)


def supervisor_logger(name: str) -> logging.Logger:
    """Return the logger of that name, set up so that its handlers never run in a supervisor's thread."""
    logger = logging.getLogger(name)
    logger.addFilter(_handle_here)
    return logger


def _handle_here(record: logging.LogRecord) -> bool:
    """Say whether this thread may run the record's handlers. A supervisor's may not, and queues the record."""
    if threading.current_thread().name != SUPERVISOR_THREAD:
        return True
    _records.put(record)
    return False
