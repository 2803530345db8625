"""The children's program, as a subprocess of this one."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

from relight.core import logs
from relight.core.clock import RunningClock
from relight.core.link import STACK_SIGNAL
from relight.core.shortages import find_shortage
from relight.front.launch.failure import Exit

PIPE_BYTES = 2**16
LAST_OUTPUT_BYTES = 1024
LAST_OUTPUT_SECONDS = 5  # What a process printed longer than this before its end does not explain that end.


class Program:
    """Runs one child process. Its owner relays its output from a pipe, so a full standard error cannot block it."""

    def __init__(self, way_to_front: str, environment: dict[str, str], stdin: int, lifeline: int | None = None) -> None:
        """Start the process. It holds the descriptor `lifeline` open for as long as it lives."""
        self._partial_line = self._last_output = self._stack = b""
        self._last_output_time = 0.0
        self._stack_requested = False
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as own_ends:
            self.output_fd, output_end = _open_pipe(own_ends, child_ends)
            self._stack_fd, stack_end = _open_pipe(own_ends, child_ends)
            os.set_blocking(stack_end, False)  # A stack that overflows the pipe must not keep the process from dying.
            # It runs as a module of its own, since the caller's script may have no main guard.
            arguments = ["-P", "-u", "-m", "relight.engine", way_to_front, str(os.getpid()), str(stack_end)]
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                env=environment,
                stdin=stdin,
                stdout=output_end,
                stderr=output_end,
                pass_fds=[stack_end] if lifeline is None else [stack_end, lifeline],
                start_new_session=True,  # Ctrl-C is for the front to handle.
            )
            self._own_ends = own_ends.pop_all()

    def relay_output(self) -> None:
        """Pass the whole lines that the process has printed on to standard error, without waiting."""
        if not (output := _read(self.output_fd)):
            return
        self._last_output = (self._last_output + output)[-LAST_OUTPUT_BYTES:]
        self._last_output_time = time.monotonic()
        lines, newline, self._partial_line = (self._partial_line + output).rpartition(b"\n")
        logs.stderr.write(lines + newline)
        if len(self._partial_line) > PIPE_BYTES:
            self._end_line()

    def frozen(self) -> bool:
        """Say whether the process is stopped. Reading its state takes a descriptor; with none, it counts as running."""
        try:
            return psutil.Process(self.process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except (psutil.Error, OSError):
            return False

    def request_stack(self) -> None:
        """Tell the process to write its stack and die. A stopped one finds that signal pending as soon as it wakes."""
        if not self._stack_requested:  # A second signal would interrupt the writing.
            self._stack_requested = True
            self.process.send_signal(STACK_SIGNAL)
            self.process.send_signal(signal.SIGCONT)

    def read_stack(self) -> str:
        """Return what the process has written of its stack so far."""
        self._stack += _read(self._stack_fd)
        return self._stack.decode(errors="replace").partition("\nExtension modules:")[0].strip()

    def wait(self, timeout: float) -> Exit | None:
        """Return how the process ended, or None if it is still there after `timeout` seconds."""
        clock = RunningClock()
        while (status := self.process.poll()) is None:
            if clock.now() >= timeout:
                return None
            time.sleep(0.002)  # `Popen.wait` would sleep for up to 50 ms at a time.
        self.relay_output()
        is_recent = time.monotonic() - self._last_output_time < LAST_OUTPUT_SECONDS
        shortage = find_shortage(self._last_output.decode(errors="replace")) if is_recent else ""
        return Exit(status, self.read_stack(), shortage)

    def close(self) -> None:
        """Relay the last output, and close the pipes."""
        with self._own_ends:
            self.relay_output()
            self._end_line()

    def _end_line(self) -> None:
        if self._partial_line:
            logs.stderr.write(self._partial_line + b"\n")
            self._partial_line = b""


def _open_pipe(own_ends: contextlib.ExitStack, child_ends: contextlib.ExitStack) -> tuple[int, int]:
    """Open a pipe from the child, and leave the closing of each end to its stack."""
    read_end, write_end = os.pipe()
    own_ends.callback(os.close, read_end)
    child_ends.callback(os.close, write_end)
    os.set_blocking(read_end, False)
    return read_end, write_end


def _read(pipe: int) -> bytes:
    try:
        return os.read(pipe, PIPE_BYTES)
    except BlockingIOError:
        return b""
