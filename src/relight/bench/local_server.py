"""A server that a benchmark starts for itself, on loopback."""

import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from relight.core.errors import RelightError

EXIT_TIMEOUT = 30


@dataclass(frozen=True)
class LocalServer:
    url: str
    process: psutil.Process

    def children(self, status: dict[str, Any]) -> list[tuple[dict[str, Any], psutil.Process]]:
        """The entries of `status` that descend from this server, with their processes: not those on a Ray cluster."""
        own = {child.pid: child for child in self.process.children(recursive=True)}
        here = (each for each in status["processes"] if each["host"] == socket.gethostname())
        return [(each, own[each["pid"]]) for each in here if each["pid"] in own]


def child_name(child: dict[str, Any], status: dict[str, Any]) -> str:
    """Such as "engine", or "engine (replica 1, rank 0)"."""
    several = {"replica": len(status["replicas"]) > 1, "rank": any(each["rank"] for each in status["processes"])}
    place = ", ".join(f"{key} {child[key]}" for key in several if several[key])
    return f"{child['role']} ({place})" if place else str(child["role"])


@contextmanager
def local_server(model: str, flags: list[str], environment: dict[str, str] | None = None) -> Iterator[LocalServer]:
    """Its log is passed on to standard error."""
    own_flags = "--port=0", "--shutdown-timeout=0", "--disable-uvicorn-access-log"
    command = [sys.executable, "-m", "relight", "serve", *own_flags, *flags, f"--model={model}"]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment, text=True, errors="replace"
    )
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
