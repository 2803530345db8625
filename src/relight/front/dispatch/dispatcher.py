"""Accepts requests, stores the ids that engines report for them, and ends them. It has the one lock for all that."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from relight.core.errors import EngineUnavailableError
from relight.core.handover import Role
from relight.core.logs import supervisor_logger
from relight.core.messages import Forget, Load, Progress, Ready, Report
from relight.front.dispatch.backlog import Backlog
from relight.front.dispatch.disagg import DisaggRouter
from relight.front.dispatch.placement import Placement
from relight.front.dispatch.quarantine import Quarantine
from relight.front.dispatch.replica import COUNTERS, Engine, ReplicaState, sum_groups
from relight.front.dispatch.stats import Outcome, Snapshot, Stats
from relight.front.dispatch.stats_log import StatsLog
from relight.front.launch.failure import Failure
from relight.front.request import Interruption, Request, Sample, internal_error

logger = supervisor_logger(__name__)

BATCHES_PER_WINDOW = 4  # keeps the engine fed even when every sequence ends with its first token
WINDOW_TOKENS = 2**22
SETTLE_TIMEOUT = 2  # seconds that `status` gives the engine to take in the last aborts
DRAFT_COUNTERS = "drafts", "draft_tokens", "accepted_tokens"
HAND_OVER_COUNTERS = "pulls", "pulled_tokens", "failed_pulls"


class Dispatcher:
    """The supervisors' threads bring the reports, so requests advance whatever the caller is doing.

    Only ids are handled under its lock. Samples that have changed are put on `updates`, for the output thread.
    """

    def __init__(
        self, log: StatsLog | None = None, roles: Sequence[Role] = ("engine",), by_prefix: bool = True
    ) -> None:
        self.updates: queue.SimpleQueue[list[Sample]] = queue.SimpleQueue()
        self.closed = False
        self.failure: str | None = None  # why no request can be served, if that is so
        self.fatal_error: str | None = None  # why the front itself is beyond repair, if it is
        self._changed = threading.Condition()  # its lock guards everything here, the requests, and sending
        self._replicas = [ReplicaState(role) for role in roles]
        self._disagg = DisaggRouter()
        self._backlog = Backlog()
        self._quarantine = Quarantine()
        self._placement = Placement(self._replicas, self._backlog, self._quarantine, self._disagg, by_prefix)
        self._num_quarantined = 0
        self._stats = Stats()
        self._log = log

    # For callers.

    def submit(self, requests: list[Request]) -> None:
        self._placement.prepare(requests)
        with self._changing():
            if self.failure:
                raise EngineUnavailableError(self.failure)
            self._announce_restored(sample for request in requests for sample in request.samples)
            self._placement.send(self._backlog.add(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        with self._changing():
            samples = []
            for request in requests:
                request.aborted = True
                samples += request.samples
            self._end(samples, "abort")

    def forget_prefixes(self) -> None:
        """Have the engines empty their caches of all that no sequence holds."""
        with self._changed:
            for replica in self._replicas:
                if replica.engine:
                    replica.engine.send(Forget())

    def stats(self) -> Snapshot:
        with self._changed:
            return self._stats.snapshot()

    def status(self, patience: float = SETTLE_TIMEOUT) -> dict[str, Any]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._backlog) or not self._total_load().held_tokens, patience)
            load, replicas = self._total_load(), self._replicas
            return {
                "running": load.running,
                "waiting": len(self._backlog) - load.running,
                "deferred": self._count_deferred(len(self._backlog) - load.running),
                **{name: self._stats.counts[name] for name in ("prompt_tokens", "generation_tokens")},
                **{name: sum(replica.count(name) for replica in replicas) for name in COUNTERS},
                "quarantined": self._num_quarantined,
                "speculation": {name: self._stats.counts[name] for name in DRAFT_COUNTERS},
                "hand_over": {name: self._stats.counts[name] for name in HAND_OVER_COUNTERS},
                "kv": {
                    "total_tokens": self._cache_tokens,
                    "held_tokens": load.held_tokens,
                    "host_tokens": sum(replica.load.host_tokens for replica in replicas),
                    "groups": sum_groups(replicas),
                },
                "peak_memory_bytes": sum(replica.load.peak_memory for replica in replicas),
                "replicas": [replica.status() for replica in replicas],
            }

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Name the adapters of the open samples that have a token, and of those that still wait for one."""
        running, waiting = set[str](), set[str]()
        with self._changed:
            for sample in self._backlog.open:
                if lora := sample.request.lora_request:
                    (running if sample.tokens else waiting).add(lora.lora_name)
        return running, waiting

    def fail(self, reason: str, *, for_good: bool = False) -> None:
        """End every request, and refuse new ones: until an engine is attached, or for good."""
        with self._changing():
            self.failure, self.closed = reason, self.closed or for_good
            self._end_for_want_of_an_engine(list(self._backlog.unfinished))
        self.updates.put([])  # wakes the output thread, which ends once this is closed

    def fail_fatally(self, reason: str) -> None:
        """End every request for good, because the front itself is beyond repair. A server then exits."""
        self.fatal_error = self.fatal_error or reason
        self.fail(reason, for_good=True)

    # For the output thread.

    def continue_with(self, successors: list[list[Sample]]) -> None:
        """Run each list of samples in place of its request's finished ones. They go before the rest of their call."""
        if not successors:
            return
        with self._changing():
            for samples in successors:
                request = samples[0].request
                request.samples = samples
                self._announce_restored(samples)
                if request.aborted:
                    self._end(samples, "abort")
                elif self.failure:
                    self._end_for_want_of_an_engine(samples)
                else:
                    self._placement.send(self._backlog.add_first(request))

    def note_outputs(self, stopped: list[Sample], num_tokens: int, outcomes: list[Outcome]) -> None:
        """End the samples that have met a stop string, and count what has become output."""
        with self._changing():
            self._end(stopped, "stop")
            self._stats.counts["generation_tokens"] += num_tokens
            for outcome in outcomes:
                with _statistics_may_fail():
                    self._stats.note_finished(outcome)

    # For the supervisors.

    def has_work(self, index: int = 0) -> bool:
        """Say whether this replica's engine has been given a record that it has not finished."""
        return bool(self._replicas[index].samples)

    def note_interruption(self, failure: Failure, index: int = 0) -> list[str]:
        """Note a lost engine in each request that has a sample on it. Return their ids, oldest first."""
        began = time.time() - (time.monotonic() - failure.noticed)
        with self._changed:
            requests = dict.fromkeys(sample.request for sample in self._replicas[index].samples.values())
            for request in requests:
                request.interruptions.append(Interruption(failure.cause, index, began))
            return list(dict.fromkeys(request.id for request in requests))

    def attach(self, engine: Engine, ready: Ready, index: int = 0, *, has_cache: bool = False) -> None:
        """Let an engine serve this replica, and give it whatever has been waiting. It may have the last one's cache."""
        with self._changing():
            replica = self._replicas[index]
            replica.attach(engine, ready, has_cache)
            self._stats.fit_to(min(each.max_model_len for each in self._replicas if each.max_model_len))
            self.failure = self.failure if self.closed else None
            self._backlog.max_samples = BATCHES_PER_WINDOW * sum(each.max_num_seqs for each in self._replicas)
            self._backlog.max_tokens = max(WINDOW_TOKENS, 2 * self._cache_tokens)
            self._placement.note_attached(replica)
            self._placement.resubmit()
            self._placement.rebalance()

    def detach(self, crash: Failure | None, index: int = 0, *, records_wait: bool = False) -> None:
        """Take a lost engine's samples back, to go to the others or to wait. With `crash`, one may be to blame.

        With `records_wait`, they wait for this replica's next engine, which will find their KV in its cache.
        """
        with self._changing():
            replica = self._replicas[index]
            self._disagg.forget(replica.engine)
            submitted = replica.detach()
            if records_wait:
                replica.parked = {sample: None for sample in submitted if not self._disagg.has_lease(sample)}
            self._placement.note_detached(replica)
            self._changed.notify_all()
            if crash and (convict := self._quarantine.note_crash(submitted, crash.from_outside, replica.max_num_seqs)):
                self._num_quarantined += 1
                logger.error("request %r crashes engines when it runs alone, so it fails", convict.request.id)
                reason = f"this request keeps crashing the engine, even when it runs alone: {crash.cause}"
                self._end(convict.request.samples, "error", reason)
            self._placement.resubmit()

    def expect(self, engine: Engine, index: int) -> None:
        """Let the engine that will take over read the waiting samples' prompts, while the lost one is still exiting."""
        with self._changing():
            self._replicas[index].expect(engine)

    def stop_waiting(self, index: int) -> None:
        """Let other replicas have the samples that wait for this one's next engine."""
        with self._changing():
            self._replicas[index].parked = {}
            self._placement.resubmit()

    def give_up(self, reason: str, index: int = 0) -> None:
        """Note that this replica cannot start an engine. Requests fail once no replica can."""
        with self._changing():
            self._replicas[index].failure = reason
            if not self.failure and all(replica.failure for replica in self._replicas):
                self.fail(reason)
            self._placement.resubmit()

    def apply(self, reports: list[Report], index: int = 0) -> None:
        """Store what this replica's engine has reported, and fill the places that it has freed."""
        with self._changing():
            replica = self._replicas[index]
            advanced: list[Sample] = []
            try:
                for report in reports:
                    self._apply(report, replica, advanced)
            finally:
                if advanced:
                    self.updates.put(advanced)
                self._settle(list(dict.fromkeys(sample for sample in advanced if sample.finish_reason)))
            self._disagg.renew(replica)
            self._placement.rebalance()
            if self._log:
                with _statistics_may_fail():
                    self._log.note(self._stats.counts, self._total_load(), len(self._backlog), self._cache_tokens)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock. Requests whose handling raised are ended last, when the books are consistent again."""
        with self._changed:
            try:
                yield
            finally:
                while self._placement.faulty:
                    request, error = self._placement.faulty.popitem()
                    self._end(request.samples, "error", error)

    def _announce_restored(self, samples: Iterable[Sample]) -> None:
        """Have the output thread read what a journal has given to new samples."""
        if restored := [sample for sample in samples if any(sample.received)]:
            self.updates.put(restored)

    def _apply(self, report: Report, replica: ReplicaState, advanced: list[Sample]) -> None:
        before, replica.load = replica.load, report.load
        if report.load.retried_steps > before.retried_steps:
            logger.warning("a step ran out of memory; going on with %d tokens a step", report.load.token_budget)
        for name in DRAFT_COUNTERS:
            self._stats.counts[name] += getattr(report.load, name) - getattr(before, name)
        sampled, offered, now, faulty = [], [], time.time(), self._placement.faulty
        for progress in report.progress:
            sample = replica.samples.get(progress.id)
            if sample is None or (faulty and sample.request in faulty):
                continue
            try:
                self._advance(sample, progress, replica, now)
            except Exception as error:
                faulty[sample.request] = internal_error(sample.request, "storing its tokens", error)
                continue
            finally:
                advanced.append(sample)
            if progress.token is not None or progress.pooled:
                sampled.append(sample)
            if progress.offer and not progress.finish:
                offered.append(sample)
        with _statistics_may_fail():
            self._stats.note_step(report.load.computed_tokens - before.computed_tokens, sampled, now)
        if replica.role == "decode":
            self._disagg.release(sampled)
        self._placement.send(offered)

    def _advance(self, sample: Sample, progress: Progress, replica: ReplicaState, now: float) -> None:
        if progress.arrival:
            self._stats.note_arrival(progress.arrival)
            self._disagg.note_arrival(sample, progress.started, progress.arrival, now)
        sample.advance(progress, now)
        if progress.finish:
            replica.remove(progress.id)
        elif progress.offer:
            replica.remove(progress.id)
            self._disagg.note_offer(sample, replica, progress.offer)

    def _end(self, samples: list[Sample], reason: str, error: str | None = None) -> None:
        if ended := [sample for sample in samples if not sample.finish_reason]:
            for sample in ended:
                sample.finish(reason, error)
            self.updates.put(ended)
            self._settle(ended)

    def _end_for_want_of_an_engine(self, samples: list[Sample]) -> None:
        for sample in samples:
            sample.request.found_no_engine = self.failure
        self._end(samples, "error", self.failure)

    def _settle(self, finished: list[Sample]) -> None:
        """Take finished samples off the engines and out of the books, and send those that get their places."""
        for replica in self._replicas if finished else ():
            replica.withdraw(finished)
        self._disagg.release(finished)
        opened, suspect = self._backlog.remove(finished), self._quarantine.suspect
        self._quarantine.clear_suspects()
        for sample in finished:
            self._quarantine.forget(sample)
        self._placement.note_finished(finished)
        if self._quarantine.suspect is suspect:
            self._placement.send(opened)
        else:
            self._placement.resubmit()
        self._changed.notify_all()

    def _count_deferred(self, num_waiting: int) -> int:
        """Count the waiting samples that wait for something other than room: an engine, a grammar or a prefix."""
        if not self._placement.serving():
            return num_waiting
        return min(sum(replica.load.deferred + len(replica.parked) for replica in self._replicas), num_waiting)

    def _total_load(self) -> Load:
        return Load(
            running=sum(replica.num_running for replica in self._replicas),
            held_tokens=sum(replica.load.held_tokens for replica in self._replicas),
        )

    @property
    def _cache_tokens(self) -> int:
        return sum(replica.cache_tokens for replica in self._replicas)


@contextlib.contextmanager
def _statistics_may_fail() -> Iterator[None]:
    """Log an exception and go on: a count that is lost is no reason to fail a request."""
    try:
        yield
    except Exception:
        logger.exception("the statistics could not be updated")
