"""Decides which engine has each open sample, and sends it the sample's record."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

from relight.front.dispatch.backlog import Backlog
from relight.front.dispatch.disagg import DisaggRouter, by_stage
from relight.front.dispatch.quarantine import Quarantine
from relight.front.dispatch.replica import ReplicaState
from relight.front.dispatch.router import Router
from relight.front.request import Request, Sample, internal_error

RECORDS_PER_MESSAGE = 256


class Placement:
    """The dispatcher's lock guards all of this, except `prepare`."""

    def __init__(
        self,
        replicas: list[ReplicaState],
        backlog: Backlog,
        quarantine: Quarantine,
        disagg: DisaggRouter,
        by_prefix: bool,
    ) -> None:
        self.faulty: dict[Request, str] = {}  # requests whose handling raised, which the dispatcher has yet to end
        self._replicas = replicas
        self._backlog = backlog
        self._quarantine = quarantine
        self._disagg = disagg
        has_a_choice = len({replica.role for replica in replicas}) < len(replicas)
        self._router = Router(replicas, by_prefix) if has_a_choice else None
        self._isolated: ReplicaState | None = None  # runs suspects alone, while the other replicas serve the rest
        self._record_ids = itertools.count()

    def prepare(self, requests: list[Request]) -> None:
        """Hash new requests' prompts, if there are replicas to choose among. Call it before taking the lock."""
        if self._router:
            self._router.prepare(requests)

    def note_finished(self, samples: list[Sample]) -> None:
        if self._router:
            for sample in samples:
                self._router.note_finished(sample)

    def note_attached(self, replica: ReplicaState) -> None:
        """Prefer a new engine for suspects, since it has no work that one would put at risk. Call `resubmit` next."""
        self._isolated = self._isolated or replica

    def note_detached(self, replica: ReplicaState) -> None:
        if self._isolated is replica:
            self._isolated = None

    def resubmit(self) -> None:
        """Give the isolated replica its suspect, and the other replicas every open sample that no engine has."""
        suspect, replicas = self._quarantine.suspect, self._replicas
        no_engine_is_coming = all(each.engine or each.failure for each in replicas)
        if suspect and not self._isolated and no_engine_is_coming:
            self._isolated = min(self.serving(), key=lambda each: len(each.samples), default=None)
        if isolated := self._isolated:
            isolated.withdraw([sample for sample in isolated.samples.values() if sample is not suspect])
            if not suspect:
                self._isolated = None
            elif not isolated.has(suspect):
                self._place([suspect], partial(self._route, [isolated]))
        for replica in replicas:
            if replica.engine and replica.parked:
                self._unpark(replica)
        self._disagg.recall(self.serving())
        if self.serving():
            self.send([sample for sample in self._unplaced(self._backlog.open) if not self._quarantine.holds(sample)])
        self._disagg.release_unplaced(replicas)

    def send(self, samples: list[Sample]) -> None:
        """Give samples to the replicas that serve. If none does, they wait for `resubmit`."""
        if samples and (serving := self.serving()):
            for share, stage in self._disagg.divide(samples, serving):
                for first in range(0, len(share), RECORDS_PER_MESSAGE):
                    self._place(share[first : first + RECORDS_PER_MESSAGE], partial(self._route, stage))

    def rebalance(self) -> None:
        """Move waiting samples from a replica with a queue to one without, within each stage."""
        if not self._router:
            return
        for stage in by_stage(self.serving()):
            if move := self._router.rebalance(stage, self._quarantine.is_pinned):
                giver, taker, samples = move
                self._quarantine.pardon(samples)
                giver.withdraw(samples)
                self._place(samples, partial(self._submit, taker))

    def serving(self) -> list[ReplicaState]:
        """List the replicas that take ordinary work."""
        return [replica for replica in self._replicas if replica.engine and replica is not self._isolated]

    def _unpark(self, replica: ReplicaState) -> None:
        """Give a new engine its predecessor's samples. Those with output go first, lest others evict their blocks."""
        parked, replica.parked = replica.parked, {}
        samples = [sample for sample in parked if not (sample.finish_reason or self._quarantine.holds(sample))]
        samples.sort(key=lambda sample: not sample.tokens)
        if replica is not self._isolated:
            for first in range(0, len(samples), RECORDS_PER_MESSAGE):
                self._place(samples[first : first + RECORDS_PER_MESSAGE], partial(self._submit, replica))

    def _place(self, samples: list[Sample], place: Callable[[list[Sample]], None]) -> None:
        """Give samples to engines with `place`. If that raises, try each request alone, to find the faulty one."""
        try:
            place(samples)
        except Exception:
            by_request: dict[Request, list[Sample]] = {}
            for sample in self._unplaced(samples):
                by_request.setdefault(sample.request, []).append(sample)
            for request, own in by_request.items():
                try:
                    place(own)
                except Exception as error:
                    self.faulty[request] = internal_error(request, "sending it to an engine", error)

    def _route(self, serving: list[ReplicaState], samples: list[Sample]) -> None:
        shares = self._router.route(samples, serving) if self._router else {serving[0]: samples}
        for replica, share in shares.items():
            self._submit(replica, share)

    def _submit(self, replica: ReplicaState, samples: list[Sample]) -> None:
        if samples:
            records = [sample.resume(next(self._record_ids)) for sample in samples]
            replica.submit(samples, self._disagg.add_hand_over(samples, records, replica, self.serving()))

    def _unplaced(self, samples: Iterable[Sample]) -> list[Sample]:
        replicas = self._replicas
        return [sample for sample in samples if not any(each.has(sample) or sample in each.parked for each in replicas)]
