"""Keeps Python's garbage collector from stopping a process at the wrong time."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Collections of the middle generation between two full ones. At Python's 10, the lines that a batch starts would cause
# three full collections, each of which holds up every stream and finds nothing.
FULL_COLLECTION_INTERVAL = 100
NEVER = 2**31 - 1


def settle_collector() -> None:
    """Make a serving process's full collections rare, and keep them from walking all that it has imported."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # At the exit, Triton would report frozen objects as leaks.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_INTERVAL)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def full_collections_deferred() -> Iterator[None]:
    """Collect only young objects for now. With torch imported, a full collection takes about half a second."""
    young, middle, full = gc.get_threshold()
    if full == NEVER:  # Another thread has begun to defer them, and will end that.
        yield
        return
    gc.set_threshold(young, middle, NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, full)
