"""Ends a command on Ctrl-C or SIGTERM, with the same status wherever the signal lands.

A signal becomes an exception, so that unwinding closes the engine. It often lands inside a library's import, which
may swallow that exception or turn it into another. So the signal is remembered, and raised again until it gets out.
It waits for the end of torch's import, whose C++ code aborts the process if an exception passes through it.
"""

import asyncio
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

INSIST_EVERY = 0.5  # seconds


@contextmanager
def exit_on_signals(statuses: Mapping[int, int]) -> Iterator[None]:
    """`statuses` gives each signal's exit status."""
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(statuses[number])
        signal.setitimer(signal.ITIMER_REAL, INSIST_EVERY, INSIST_EVERY)
        if not _is_importing_torch(frame):
            _exit(received[0])

    def insist(_: int, frame: FrameType | None) -> None:
        # With an exception in hand, it is probably cleaning up already.
        if received and not sys.exception() and not _is_importing_torch(frame):
            sys.exit(received[0])

    def report_swallowed(error: "sys.UnraisableHookArgs") -> None:
        if not received:
            previous_hook(error)

    # A shell script's background jobs ignore Ctrl-C, and go on doing so.
    handlers = {number: stop for number in statuses if signal.getsignal(number) != signal.SIG_IGN}
    previous = {number: signal.signal(number, new) for number, new in (handlers | {signal.SIGALRM: insist}).items()}
    previous_hook, sys.unraisablehook = sys.unraisablehook, report_swallowed
    try:
        yield
    finally:
        if received:
            signal.setitimer(signal.ITIMER_REAL, 0)
        sys.unraisablehook = previous_hook
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            sys.exit(received[0])


def _is_importing_torch(frame: FrameType | None) -> bool:
    running = ((each.f_globals.get("__name__"), each.f_code.co_name) for each, _ in traceback.walk_stack(frame))
    return ("torch", "<module>") in running


def _exit(status: int) -> None:
    # Never KeyboardInterrupt: once that has left an `exec`, as in a dataclass's definition, `python -m` dies of SIGINT
    # whatever status it was given.
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        sys.exit(status)
    loop.call_soon_threadsafe(sys.exit, status)  # between tasks, so that each is cancelled and none fails
