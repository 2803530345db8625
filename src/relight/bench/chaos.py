"""`relight bench chaos`: streams run while the server's children are killed and frozen."""

import asyncio
import contextlib
import itertools
import logging
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

from relight.bench.client import Reply, connect, fetch_status, stream
from relight.bench.local_server import LocalServer
from relight.bench.scenarios import ChaosOptions
from relight.bench.workloads import random_ids
from relight.core.errors import RelightError

logger = logging.getLogger(__name__)

PATIENCE = 900  # seconds that a stream may be silent, or the server unready


@dataclass
class Fault:
    role: str
    signal: str
    time: float
    first_resumed: float = 0.0  # seconds after it, of the streams that it paused
    last_resumed: float = 0.0


@dataclass
class ChaosReport:
    requests: int
    lost: int
    changed: int
    longest_pause: float  # seconds
    restarts: int
    faults: list[Fault]
    errors: list[str]


def make_bodies(options: ChaosOptions, vocab_size: int) -> list[dict[str, Any]]:
    """Distinct prompts; greedy and seeded in turn, and every other pair with penalties."""
    rng = random.Random(0)
    return [
        {"prompt": random_ids(rng, options.prompt_tokens, vocab_size), "max_tokens": options.output_tokens}
        | {"ignore_eos": True, "logprobs": 0, "temperature": index % 2 * 0.8, "seed": index}
        | ({"repetition_penalty": 1.2, "frequency_penalty": 0.5} if index & 2 else {})
        for index in range(options.streams)
    ]


async def run_chaos(server: LocalServer, bodies: list[dict[str, Any]], options: ChaosOptions) -> ChaosReport:
    """Run the requests undisturbed, and then over and over until the last fault is past."""
    async with connect(server.url, PATIENCE) as session:
        expected = await asyncio.gather(*(stream(session, body, Reply()) for body in bodies))
        if failure := next((reply.error for reply in expected if reply.error), None):
            raise RelightError(f"a request failed before any fault: {failure}")
        disturbing = asyncio.ensure_future(_disturb(server, session, options))

        async def repeat(body: dict[str, Any]) -> list[Reply]:
            replies = [await stream(session, body, Reply())]
            while not disturbing.done() and not replies[-1].error:
                replies.append(await stream(session, body, Reply()))
            return replies

        runs = await asyncio.gather(*map(repeat, bodies))
        faults, status = await disturbing, await fetch_status(session)

    arrivals = [[moment for reply in replies for moment in reply.times] for replies in runs]
    for fault, until in zip(faults, [*(fault.time for fault in faults[1:]), time.monotonic()], strict=True):
        if delays := resumptions(arrivals, fault.time, until):
            fault.first_resumed, fault.last_resumed = min(delays), max(delays)
    pairs = [(reply, wanted) for replies, wanted in zip(runs, expected, strict=True) for reply in replies]
    return ChaosReport(
        requests=len(pairs),
        lost=sum(bool(reply.error) for reply, _ in pairs),
        changed=sum(not a.error and (a.text, a.tokens) != (b.text, b.tokens) for a, b in pairs),
        longest_pause=max((b - a for times in arrivals for a, b in itertools.pairwise(times)), default=0.0),
        restarts=status["restarts"],
        faults=faults,
        errors=sorted({reply.error for reply, _ in pairs if reply.error}),
    )


def resumptions(arrivals: list[list[float]], since: float, until: float) -> list[float]:
    """For each stream, the seconds from `since` to the end of its longest pause that began before `until`.

    The first chunk after a fault would not do: it may have been on its way already.
    """
    pauses = ([(b - a, b) for a, b in itertools.pairwise(times) if b > since and a < until] for times in arrivals)
    return [max(found)[1] - since for found in pauses if found]


async def _disturb(server: LocalServer, session: aiohttp.ClientSession, options: ChaosOptions) -> list[Fault]:
    rng, faults = random.Random(0), list[Fault]()
    restarts = 0

    def settled(status: dict[str, Any]) -> bool:
        warm = any(each["role"] == "standby" and each["ready"] for each in status["processes"])
        return bool(status["ready"] and status["restarts"] >= restarts and (warm or not wait_for_standby))

    status = await fetch_status(session)
    if not _children(status, options.target):
        raise RelightError(f"the server has no {options.target}")
    wait_for_standby = options.wait_for_standby and _children(status, "standby")
    while len(faults) < options.faults:
        await asyncio.sleep(rng.uniform(0, 2 * options.interval))
        status = await fetch_status(session)
        if not (children := _children(status, options.target)):  # it is about to be replaced
            await asyncio.sleep(0.1)
            continue
        role, pid = rng.choice(children)
        # A frozen keeper goes on keeping, so there would be nothing to see.
        freeze = role != "keeper" and (options.fault == "freeze" or (options.fault == "any" and rng.random() < 0.5))
        sent = signal.SIGSTOP if freeze else signal.SIGKILL
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):  # it has just been replaced
            next(child for child in server.process.children() if child.pid == pid).send_signal(sent)
            faults.append(Fault(role, sent.name, time.monotonic()))
            restarts = status["restarts"] + (role != "standby")
            logger.info("fault %d of %d: %s to the %s", len(faults), options.faults, sent.name, role)
        await _wait_for(session, settled)
    return faults


def _children(status: dict[str, Any], target: str) -> list[tuple[str, int]]:
    return [(each["role"], each["pid"]) for each in status["processes"] if target in ("any", each["role"])]


async def _wait_for(session: aiohttp.ClientSession, done: Callable[[dict[str, Any]], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    await asyncio.sleep(0.2)  # for the front to notice a kill
    while not done(await fetch_status(session)):
        if time.monotonic() > deadline:
            raise RelightError(f"the server did not recover within {PATIENCE} s")
        await asyncio.sleep(0.1)
