"""`relight bench chaos`: streams run while the server's children are killed, frozen and made to fail."""

import asyncio
import itertools
import logging
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import psutil

from relight.bench.client import Reply, connect, fetch_status, stream
from relight.bench.local_server import LocalServer, child_name
from relight.bench.scenarios import ChaosOptions
from relight.bench.workloads import random_ids
from relight.core.errors import RelightError
from relight.core.link import ASSERT_SIGNAL

logger = logging.getLogger(__name__)

PATIENCE = 900  # seconds that a stream may be silent, or the server unready
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "assert": ASSERT_SIGNAL}


@dataclass
class Fault:
    role: str
    name: str  # with its replica and rank, where there are several
    signal: str
    time: float  # in seconds since the epoch
    recovered: float | None = None  # if it cost an engine: the time at which its records were submitted again
    first_resumed: float | None = None  # seconds from the fault until a stream moved again
    last_resumed: float | None = None
    recomputed_tokens: int = 0  # by all streams, from this fault until the next


@dataclass
class ChaosReport:
    requests: int
    lost: int
    changed: int
    changed_undisturbed: int  # of one more run of each request, with no fault: what rounding alone does
    longest_pause: float  # seconds
    recomputed_tokens: int
    restarts: int
    faults: list[Fault]
    errors: list[str]


@dataclass
class _Observed:
    """What a run has seen so far. Each list of replies has an entry for each request's body."""

    expected: list[Reply]
    control: list[Reply]
    runs: list[list[Reply]]  # under faults
    faults: list[Fault] = field(default_factory=list)
    restarts: int = 0
    recomputed_tokens: int = 0  # as the server counts them, from its start

    def note_status(self, status: dict[str, Any]) -> None:
        if self.faults:
            self.faults[-1].recomputed_tokens += status["recomputed_tokens"] - self.recomputed_tokens
        self.restarts, self.recomputed_tokens = status["restarts"], status["recomputed_tokens"]


def make_bodies(options: ChaosOptions, vocab_size: int) -> list[dict[str, Any]]:
    """Distinct prompts; greedy and seeded in turn, and every other pair with penalties."""
    rng = random.Random(0)
    return [
        {"prompt": random_ids(rng, options.prompt_tokens, vocab_size), "max_tokens": options.output_tokens}
        | {"ignore_eos": True, "logprobs": 0, "temperature": index % 2 * 0.8, "seed": index}
        | ({"repetition_penalty": 1.2, "frequency_penalty": 0.5} if index & 2 else {})
        for index in range(options.streams)
    ]


async def run_chaos(
    server: LocalServer,
    bodies: list[dict[str, Any]],
    options: ChaosOptions,
    on_end: Callable[[ChaosReport], None] | None = None,
    seed: int = 0,  # chooses the faults and their times
) -> ChaosReport:
    """Run the requests undisturbed twice, and then over and over until the last fault is past.

    If at least one fault was sent, `on_end` gets the report, also after Ctrl-C or an error.
    """
    async with connect(server.url, PATIENCE) as session:
        expected, control = [await asyncio.gather(*(stream(session, b, Reply()) for b in bodies)) for _ in range(2)]
        if failure := next((reply.error for reply in expected + control if reply.error), None):
            raise RelightError(f"a request failed before any fault: {failure}")
        observed = _Observed(expected, control, [[] for _ in bodies])
        disturbing = asyncio.ensure_future(_disturb(server, session, options, observed, random.Random(seed)))

        async def repeat(body: dict[str, Any], replies: list[Reply]) -> None:
            replies.append(await stream(session, body, Reply()))
            while not disturbing.done() and not replies[-1].error:
                replies.append(await stream(session, body, Reply()))

        try:
            await asyncio.gather(*map(repeat, bodies, observed.runs))
            await disturbing
            observed.note_status(await fetch_status(session))
        finally:
            report = _report(observed)
            if on_end and report.faults:
                on_end(report)
    return report


def _report(observed: _Observed) -> ChaosReport:
    runs, expected, faults = observed.runs, observed.expected, observed.faults
    arrivals = [[moment for reply in replies for moment in reply.times] for replies in runs]
    for fault in faults:
        if fault.recovered and (delays := resumptions(arrivals, fault.time, fault.recovered)):
            fault.first_resumed, fault.last_resumed = min(delays), max(delays)
    pairs = [(reply, wanted) for replies, wanted in zip(runs, expected, strict=True) for reply in replies]
    return ChaosReport(
        requests=len(pairs),
        lost=sum(bool(reply.error) for reply, _ in pairs),
        changed=sum(itertools.starmap(_differs, pairs)),
        changed_undisturbed=sum(map(_differs, observed.control, expected)),
        longest_pause=max((b - a for times in arrivals for a, b in itertools.pairwise(times)), default=0.0),
        recomputed_tokens=sum(fault.recomputed_tokens for fault in faults),
        restarts=observed.restarts,
        faults=faults,
        errors=sorted({reply.error for reply, _ in pairs if reply.error}),
    )


def _differs(reply: Reply, expected: Reply) -> bool:
    return not reply.error and (reply.text, reply.tokens) != (expected.text, expected.tokens)


def resumptions(arrivals: list[list[float]], fault: float, recovered: float) -> list[float]:
    """For each stream, the seconds from a fault to its first chunk from another engine.

    The first chunk after the fault would not do: it may have been on its way already.
    """
    firsts = (next((moment for moment in times if moment > recovered), None) for times in arrivals)
    return [moment - fault for moment in firsts if moment]


async def _disturb(
    server: LocalServer, session: aiohttp.ClientSession, options: ChaosOptions, observed: _Observed, rng: random.Random
) -> None:
    faults = observed.faults
    status = await fetch_status(session)
    if not _targets(server, status, options):
        raise RelightError(f"the server has no {options.target.replace('any', 'process')} among its own children")
    with_standby = {each["replica"] for each in status["processes"] if each["role"] == "standby"}
    while len(faults) < options.faults:
        await asyncio.sleep(rng.uniform(0, 2 * options.interval))
        observed.note_status(status := await fetch_status(session))
        if not (targets := _targets(server, status, options)):
            continue  # it is being replaced
        child, process = rng.choice(targets)
        role, replica = child["role"], child["replica"]
        sent = SIGNALS[rng.choice(_kinds_of_fault(child, options))]
        fault = Fault(role, child_name(child, status), sent.name, time.time())
        try:
            process.send_signal(sent)
        except psutil.NoSuchProcess:
            continue
        faults.append(fault)
        logger.info("fault %d of %d: %s to the %s", len(faults), options.faults, sent.name, fault.name)
        status = await _recovery(session, fault, child, options.wait_for_standby and replica in with_standby)
        observed.note_status(status)
        if role != "standby":
            recovery = status["replicas"][replica]["last_recovery"]
            # Unless the cache is kept, other replicas take the records as soon as the loss is noticed.
            have_moved = len(status["replicas"]) > 1 and not recovery["kept_tokens"]
            fault.recovered = recovery["ended"] - have_moved * recovery["seconds"]


def _targets(
    server: LocalServer, status: dict[str, Any], options: ChaosOptions
) -> list[tuple[dict[str, Any], psutil.Process]]:
    chosen = (each for each in server.children(status) if options.target in ("any", each[0]["role"]))
    return [(child, process) for child, process in chosen if _kinds_of_fault(child, options)]


def _kinds_of_fault(child: dict[str, Any], options: ChaosOptions) -> list[str]:
    """List the faults asked for that a child can have. A keeper runs nothing, and a starting engine no step."""
    possible = ["kill"]
    if child["role"] != "keeper":
        possible += ["freeze", "assert"] if child["ready"] else ["freeze"]
    return [kind for kind in possible if options.fault in ("any", kind)]


async def _recovery(
    session: aiohttp.ClientSession, fault: Fault, child: dict[str, Any], wait_for_standby: bool
) -> dict[str, Any]:
    """The server's status, once the child's replica is over the fault."""
    while time.time() < fault.time + PATIENCE:
        status = await fetch_status(session)
        replica = status["replicas"][child["replica"]]
        resumed = fault.role == "standby" or (replica["last_recovery"] or {}).get("ended", 0) > fault.time
        standby = [p for p in status["processes"] if (p["role"], p["replica"]) == ("standby", child["replica"])]
        warm = standby and all(rank["ready"] and rank["pid"] != child["pid"] for rank in standby)
        if replica["ready"] and resumed and (warm or not wait_for_standby):
            return status
        await asyncio.sleep(0.1)
    raise RelightError(f"the server did not recover within {PATIENCE} s")
