"""Shows how far the search is, on standard error: as bars on a terminal, and otherwise as lines of the log."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID

logger = logging.getLogger(__name__)

LOG_EVERY = 5  # seconds


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    console, tasks, logged = Console(stderr=True), dict[str, TaskID](), dict[str, float]()
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "simulations"
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def show(phase: str, done: int, total: int) -> None:
        if phase not in tasks:
            tasks[phase] = bars.add_task(phase)
        bars.update(tasks[phase], completed=done, total=total)
        if bars.disable and total and time.monotonic() > logged.get(phase, -math.inf) + LOG_EVERY:
            logged[phase] = time.monotonic()
            logger.info("%s: %d of %d simulations so far", phase.lower(), done, total)

    with bars:
        yield show
