"""Split serving as the front sees it: which stage a sample goes to, and the leases on what prefill engines offer."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from relight.core.handover import Arrival, Offer
from relight.core.logs import supervisor_logger
from relight.core.messages import Abort, Renew
from relight.core.record import Record
from relight.front.dispatch.replica import Engine, ReplicaState
from relight.front.request import Sample

logger = supervisor_logger(__name__)

RENEWALS = 4  # how often a lease is renewed within its own duration
WARNING_PAUSE = 10  # seconds between two warnings of failed hand-overs


class Lease(NamedTuple):
    engine: Engine
    record_id: int
    offer: Offer


class DisaggRouter:
    """A sample goes to the prefill stage until it has an offer, and then to the decode stage; or to whichever serves.

    Without a split, all engines are one stage, and nothing is ever offered. The dispatcher's lock guards all of this.
    """

    def __init__(self) -> None:
        self._leases: dict[Sample, Lease] = {}
        self._renewals: dict[ReplicaState, float] = {}  # when each replica's leases are next renewed
        self._warned = 0.0

    def divide(
        self, samples: list[Sample], serving: list[ReplicaState]
    ) -> list[tuple[list[Sample], list[ReplicaState]]]:
        """Divide samples among the stages, and return each stage's samples with its replicas."""
        prefill, decode = by_stage(serving)
        if not (prefill and decode):
            return [(samples, serving)]
        offered = [sample for sample in samples if sample in self._leases]
        return [([sample for sample in samples if sample not in self._leases], prefill), (offered, decode)]

    def add_hand_over(
        self, samples: list[Sample], records: list[Record], to: ReplicaState, serving: list[ReplicaState]
    ) -> list[Record]:
        """Say in each record whether its KV is to be offered or pulled."""
        if to.role == "decode" and to in serving:
            leased = zip(records, map(self._leases.get, samples), strict=True)
            return [replace(record, offer=lease.offer) if lease else record for record, lease in leased]
        self.release(samples)
        if to.role != "prefill":
            return records
        to.decodes = to not in serving or not by_stage(serving)[1]
        return records if to.decodes else [replace(record, hands_over=True) for record in records]

    def recall(self, serving: list[ReplicaState]) -> None:
        """Withdraw what prefill engines decoded while no decode engine served, so that it is handed over now."""
        prefill, decode = by_stage(serving)
        for replica in prefill if decode else ():
            if replica.decodes:
                replica.withdraw(list(replica.samples.values()))
                replica.decodes = False

    def has_lease(self, sample: Sample) -> bool:
        return sample in self._leases

    def note_offer(self, sample: Sample, replica: ReplicaState, offer: Offer) -> None:
        assert replica.engine
        self._leases[sample] = Lease(replica.engine, sample.record.id, offer)

    def note_arrival(self, sample: Sample, started: float, arrival: Arrival, now: float) -> None:
        """Record the times of a request's first pull, and log a pull that failed."""
        times = sample.request.metrics
        if times.hand_over_start_time is None:
            # The times are clamped, because the engine's clock may be another machine's.
            times.hand_over_start_time = start = min(max(started, times.first_token_time or 0), now)
            times.hand_over_end_time = min(start + max(arrival.ended - started, 0), now)
        if arrival.error and now > self._warned + WARNING_PAUSE:
            self._warned = now
            logger.warning("a hand-over failed, so its prompt was computed again: %s", arrival.error)

    def release(self, samples: Iterable[Sample]) -> None:
        """End the samples' leases, if they have any."""
        ended: dict[Engine, list[int]] = {}
        for sample in samples if self._leases else ():
            if lease := self._leases.pop(sample, None):
                ended.setdefault(lease.engine, []).append(lease.record_id)
        for engine, ids in ended.items():
            engine.send(Abort(ids))

    def release_unplaced(self, replicas: list[ReplicaState]) -> None:
        """End the leases that no engine is about to pull, since their blocks may be needed by other samples."""
        self.release([sample for sample in self._leases if not any(each.has(sample) for each in replicas)])

    def renew(self, replica: ReplicaState) -> None:
        """Renew the leases that this replica holds, if that is due."""
        now = time.monotonic()
        if self._leases and replica.engine and now > self._renewals.get(replica, 0):
            self._renewals[replica] = now + replica.step_timeout / RENEWALS
            if ids := [lease.record_id for lease in self._leases.values() if lease.engine is replica.engine]:
                replica.engine.send(Renew(ids))

    def forget(self, engine: Engine | None) -> None:
        """Forget a lost prefill engine and the KV that it offered."""
        self._leases = {sample: lease for sample, lease in self._leases.items() if lease.engine is not engine}


def by_stage(replicas: list[ReplicaState]) -> tuple[list[ReplicaState], list[ReplicaState]]:
    """Split replicas into those that take prompts and those that only decode."""
    return [each for each in replicas if each.role != "decode"], [each for each in replicas if each.role == "decode"]
