"""Runs simulations on all cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager

from relight.core.errors import RelightError

MAX_WORKERS = 8  # a round of the search has about as many simulations


@contextmanager
def workers() -> Iterator[Executor]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(min(cores, MAX_WORKERS), multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool
    except BrokenExecutor:
        raise RelightError("a process that ran simulations was killed; the machine may be out of memory") from None
    finally:
        for worker in set(multiprocessing.active_children()) - others:  # or Ctrl-C would wait for their simulations
            worker.terminate()
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
