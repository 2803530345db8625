"""The progress of `relight run-batch`: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

LINE_INTERVAL = 5.0  # seconds
STEPS_WITH_A_LINE = 20  # each twentieth of the batch gets a line, however soon


class BatchProgress:
    def __init__(self, num_done: int, total: int) -> None:
        self._first = self._num_done = num_done
        self._total = total
        self._began = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
            self._bar = Progress("Requests", *columns, console=Console(stderr=True), redirect_stdout=False)
            self._task = self._bar.add_task("", total=total, completed=num_done)

    def advance(self) -> None:
        """Count a result that is on disk."""
        self._num_done += 1
        if self._bar:
            self._bar.advance(self._task)
            return
        now, done, total = time.monotonic(), self._num_done, self._total
        is_step = done * STEPS_WITH_A_LINE // total > (done - 1) * STEPS_WITH_A_LINE // total
        if is_step or now - self._last_line >= LINE_INTERVAL:
            self._last_line, rate = now, (done - self._first) / (now - self._began)
            left = f"{rate:.1f} a second, {(total - done) / rate:.0f} s left"
            print(f"{done}/{total} requests done ({done * 100 // total}%), {left}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
