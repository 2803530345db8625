"""A process that sends requests as it is told to, and reads their streams.

Its standard input is a socket to the benchmark. It ends when that closes, so it cannot outlive the benchmark.
"""

import asyncio
import contextlib
import gc
import os
import resource
import socket
import sys
import time

from relight.bench.client import Reply, connect, stream
from relight.bench.serve.messages import Order, Outcome, Target, read, write

PROBE_EVERY = 0.01  # seconds


async def take_orders(link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    if not (target := await read(reader, Target)):
        return
    lags: list[float] = []

    async def send(order: Order) -> None:
        sent = time.monotonic()
        reply = await stream(session, order.body, Reply(), route=target.url, clock=time.monotonic)
        write(writer, Outcome(order.index, order.due, sent, reply, lags))
        lags.clear()

    async with connect(None, target.timeout, target.api_key) as session, asyncio.TaskGroup() as tasks:
        tasks.create_task(_probe(lags))
        write(writer, os.getpid())
        while order := await read(reader, Order):
            tasks.create_task(send(order))
        os._exit(0)  # nobody is left to want the open streams


async def _probe(lags: list[float]) -> None:
    """A timer waits for a busy event loop just as a chunk does."""
    while True:
        due = time.monotonic() + PROBE_EVERY
        await asyncio.sleep(PROBE_EVERY)
        lags.append(max(time.monotonic() - due, 0.0))


def main() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses an unlimited number
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        from uvloop import run
    except ImportError:
        from asyncio import run  # type: ignore[assignment]
    gc.freeze()  # keeps collections short
    run(take_orders(socket.socket(fileno=sys.stdin.fileno())))


if __name__ == "__main__":
    main()
