"""Puts load on a server. This process keeps the schedule and the limit on concurrency; senders do the HTTP."""

import asyncio
import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from relight.bench.serve.messages import Order, Outcome, Target, read, write
from relight.bench.serve.request import next_turn
from relight.core.collector import collector_paused
from relight.core.errors import RelightError

logger = logging.getLogger(__name__)

T = TypeVar("T")

STREAMS_PER_SENDER = 32
MAX_SENDERS = 8
LOG_EVERY = 10  # seconds


@dataclass(frozen=True)
class Schedule:
    """Every `turns` requests in a row make a chat."""

    arrivals: list[float]  # of each chat's first turn, in seconds from the start
    turns: int = 1
    think_time: float = 0.0  # from a reply's end to the next turn


@dataclass(frozen=True)
class Trace:
    began: float
    ended: float
    outcomes: list[Outcome]  # in the order of the requests


@dataclass
class Sender:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    streams: int = 0

    async def receive(self, kind: type[T]) -> T:
        if (message := await read(self.reader, kind)) is None:
            raise RelightError(f"sender process {self.process.pid} ended early, with status {self.process.wait()}")
        return message


def enough_senders(streams: int) -> int:
    """Half of the cores are left to the server, which may be on this machine."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(min(math.ceil(streams / STREAMS_PER_SENDER), cores // 2, MAX_SENDERS), 1)


async def apply_load(
    target: Target, bodies: list[dict[str, Any]], schedule: Schedule, concurrency: int, processes: int
) -> Trace:
    """Send each body when it is due, or as soon after that as fewer than `concurrency` are in flight."""
    outcomes: dict[int, Outcome] = {}
    waiting: asyncio.Queue[Order] = asyncio.Queue()  # those that are due
    in_flight: dict[int, Order] = {}
    slots: asyncio.Queue[float] = asyncio.Queue()  # each free slot, as the time since which it is free
    for _ in range(concurrency):
        slots.put_nowait(0.0)

    async def begin_chats() -> None:
        for index, arrival in zip(range(0, len(bodies), schedule.turns), schedule.arrivals, strict=True):
            await asyncio.sleep(began + arrival - time.monotonic())
            waiting.put_nowait(Order(index, began + arrival, bodies[index]))

    async def dispatch() -> None:
        for _ in bodies:
            order = await waiting.get()
            order.due = max(order.due, await slots.get())
            sender = min(senders, key=lambda each: each.streams)
            sender.streams += 1
            in_flight[order.index] = order
            write(sender.writer, order)
        for _ in range(concurrency):  # all are free again once the last reply is in
            await slots.get()

    async def collect(sender: Sender) -> None:
        while True:
            outcome = await sender.receive(Outcome)
            outcomes[outcome.index] = outcome
            sender.streams -= 1
            slots.put_nowait(time.monotonic())
            earlier, index = in_flight.pop(outcome.index).body, outcome.index + 1
            if index % schedule.turns and index < len(bodies):
                body = next_turn(earlier, outcome.reply, bodies[index])
                order = Order(index, time.monotonic() + schedule.think_time, body)
                asyncio.get_running_loop().call_later(schedule.think_time, waiting.put_nowait, order)

    async def log_progress() -> None:
        while True:
            await asyncio.sleep(LOG_EVERY)
            logger.info("%d of %d done, %d in flight", len(outcomes), len(bodies), sum(s.streams for s in senders))

    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(_sender(target)) for _ in range(processes)]
        for sender in senders:
            await sender.receive(int)
        # With transformers imported, one full collection would hold up the schedule for a tenth of a second.
        stack.enter_context(collector_paused())
        began = time.monotonic()
        tasks = [asyncio.create_task(job) for job in (dispatch(), log_progress(), *map(collect, senders))]
        for task in [*tasks, asyncio.create_task(begin_chats())]:
            stack.callback(task.cancel)
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)  # raises if a sender was lost
        return Trace(began, time.monotonic(), [outcomes[index] for index in range(len(bodies))])


@asynccontextmanager
async def _sender(target: Target) -> AsyncIterator[Sender]:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with theirs:
        # As a module of its own, since the caller's script may have no main guard. Ctrl-C is for this process.
        command = [sys.executable, "-P", "-m", "relight.bench.serve.sender"]
        process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
    try:
        write(writer, target)
        yield Sender(process, reader, writer)
    finally:
        process.kill()
        process.wait()
        writer.close()
