"""A server that a benchmark starts for itself, on loopback."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from relight.core.errors import RelightError

EXIT_TIMEOUT = 30


@dataclass(frozen=True)
class LocalServer:
    url: str
    process: psutil.Process


@contextmanager
def local_server(model: str, flags: list[str]) -> Iterator[LocalServer]:
    """Its log is passed on to standard error."""
    command = [sys.executable, "-m", "relight", "serve", "--port=0", "--shutdown-timeout=0", *flags, f"--model={model}"]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
    log = process.stderr or iter(())
    try:
        for line in log:
            sys.stderr.write(line)
            if found := re.search(r" INFO serving on (\S+)$", line):
                break
        else:
            raise RelightError("the server did not start")
        threading.Thread(target=sys.stderr.writelines, args=[log], daemon=True).start()
        yield LocalServer(found[1], psutil.Process(process.pid))
    finally:
        process.terminate()
        try:
            process.wait(EXIT_TIMEOUT)
        finally:
            process.kill()
