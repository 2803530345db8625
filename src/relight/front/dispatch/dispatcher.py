"""Submits the unfinished samples' records to the engines that serve, and applies their reports to them."""

import copy
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from relight.core.errors import EngineUnavailableError
from relight.core.handover import Role
from relight.core.messages import Load, Ready, Report
from relight.core.outputs import RequestOutput
from relight.front.dispatch.backlog import Backlog
from relight.front.dispatch.ledger import COUNTERS, Engine, Ledger
from relight.front.dispatch.quarantine import Quarantine
from relight.front.dispatch.router import Router
from relight.front.dispatch.stages import Stages, by_stage
from relight.front.dispatch.stats import Stats
from relight.front.dispatch.stats_log import StatsLog
from relight.front.launch.child import Loss
from relight.front.requests.request import Request, Sample

logger = logging.getLogger(__name__)

RECORDS_PER_MESSAGE = 256
BATCHES_PER_WINDOW = 4  # keeps the engine fed even when every sequence ends with its first token
WINDOW_TOKENS = 2**22
SETTLE_TIMEOUT = 2  # seconds that `status` gives the engine to take in the last aborts
DRAFT_COUNTERS = "drafts", "draft_tokens", "accepted_tokens"
HAND_OVER_COUNTERS = "pulls", "pulled_tokens", "failed_pulls"


class Dispatcher:
    """The supervisors' threads bring the reports, so requests advance whatever the caller is doing."""

    def __init__(
        self, log: StatsLog | None = None, roles: Sequence[Role] = ("engine",), by_prefix: bool = True
    ) -> None:
        self._changed = threading.Condition()  # its lock guards everything here, the requests, and sending
        self._ledgers = [Ledger(role) for role in roles]
        self._router = Router(self._ledgers, by_prefix) if len(set(roles)) < len(roles) else None
        self._stages = Stages()
        self._backlog = Backlog()
        self._quarantine = Quarantine()
        self._ward: Ledger | None = None  # the replica on which suspects run alone, while the others serve the rest
        self._record_ids = itertools.count()
        self._num_quarantined = 0
        self._stats = Stats()
        self._log = log
        self._closed = False
        self.failure: str | None = None  # why no request can be served, if that is so

    # For callers.

    def submit(self, requests: list[Request]) -> None:
        if self._router:
            self._router.prepare(requests)
        with self._changed:
            if self.failure:
                raise EngineUnavailableError(self.failure)
            self._send(self._backlog.add([sample for request in requests for sample in request.samples]))

    def abort(self, requests: Iterable[Request]) -> None:
        with self._changed:
            self._end([sample for request in requests for sample in request.samples], "abort")

    def take_output(self, request: Request) -> RequestOutput | None:
        with self._changed:
            return request.take_output() if request.has_news else None

    def stats(self) -> Stats:
        with self._changed:
            return copy.deepcopy(self._stats)

    def status(self, patience: float = SETTLE_TIMEOUT) -> dict[str, Any]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._backlog) or not self._total_load().held_tokens, patience)
            load, ledgers = self._total_load(), self._ledgers
            return {
                "running": load.running,
                "waiting": len(self._backlog) - load.running,
                **{name: sum(ledger.count(name) for ledger in ledgers) for name in COUNTERS},
                "quarantined": self._num_quarantined,
                "speculation": {name: self._stats.counts[name] for name in DRAFT_COUNTERS},
                "hand_over": {name: self._stats.counts[name] for name in HAND_OVER_COUNTERS},
                "kv": {
                    "total_tokens": self._cache_tokens,
                    "held_tokens": load.held_tokens,
                    "host_tokens": sum(ledger.load.host_tokens for ledger in ledgers),
                },
                "peak_memory_bytes": sum(ledger.load.peak_memory for ledger in ledgers),
                "replicas": [ledger.status() for ledger in ledgers],
            }

    def fail(self, reason: str, *, for_good: bool = False) -> None:
        """End every request, and refuse new ones: until an engine is attached, or for good."""
        with self._changed:
            self.failure, self._closed = reason, self._closed or for_good
            self._end(list(self._backlog.unfinished), "error", reason)

    # For the supervisors.

    def attach(self, engine: Engine, ready: Ready, replica: int = 0) -> None:
        with self._changed:
            ledger = self._ledgers[replica]
            ledger.attach(engine, ready)
            self._stats.fit_to(min(each.max_model_len for each in self._ledgers if each.max_model_len))
            self.failure = self.failure if self._closed else None
            self._backlog.most_samples = BATCHES_PER_WINDOW * sum(each.max_num_seqs for each in self._ledgers)
            self._backlog.most_tokens = max(WINDOW_TOKENS, 2 * self._cache_tokens)
            self._ward = self._ward or ledger  # a new engine has no work that a suspect would put at risk
            self._resubmit()
            self._rebalance()

    def detach(self, crash: Loss | None, replica: int = 0) -> None:
        """The engine is gone, and its samples go to the others, or wait. With `crash`, one of them may be to blame."""
        with self._changed:
            ledger = self._ledgers[replica]
            self._stages.forget(ledger.engine)
            submitted = ledger.detach()
            self._ward = None if self._ward is ledger else self._ward
            self._changed.notify_all()
            if crash and (convict := self._quarantine.note_crash(submitted, crash.from_outside, ledger.max_num_seqs)):
                self._num_quarantined += 1
                logger.error("request %r crashes engines when it runs alone, so it fails", convict.request.id)
                reason = f"this request keeps crashing the engine, even when it runs alone: {crash.cause}"
                self._end(convict.request.samples, "error", reason)
            self._resubmit()

    def give_up(self, reason: str, replica: int = 0) -> None:
        """This replica cannot start an engine. Requests fail once none can."""
        with self._changed:
            self._ledgers[replica].failure = reason
            if not self.failure and all(ledger.failure for ledger in self._ledgers):
                self.fail(reason)
            self._resubmit()

    def apply(self, reports: list[Report], replica: int = 0) -> None:
        with self._changed:
            ledger = self._ledgers[replica]
            touched: dict[Request, None] = {}
            finished = [sample for report in reports for sample in self._apply(report, ledger, touched)]
            self._settle(finished, touched)
            self._stages.renew(ledger)
            self._rebalance()
            if self._log:
                self._log.note(self._stats.counts, self._total_load(), len(self._backlog), self._cache_tokens)

    def _apply(self, report: Report, ledger: Ledger, touched: dict[Request, None]) -> list[Sample]:
        """Returns the samples that it finishes."""
        before, ledger.load, samples = ledger.load, report.load, ledger.samples
        if report.load.retried_steps > before.retried_steps:
            logger.warning("a step ran out of memory; going on with %d tokens a step", report.load.token_budget)
        for name in DRAFT_COUNTERS:
            self._stats.counts[name] += getattr(report.load, name) - getattr(before, name)
        finished: list[Sample] = []
        sampled, offered, now = [], [], time.time()
        for progress in report.progress:
            if (sample := samples.get(progress.id)) and not sample.finish_reason:
                if progress.token is not None:
                    sampled.append(sample)
                if progress.arrival:
                    self._stats.note_arrival(progress.arrival)
                    self._stages.note_arrival(sample, progress.started, progress.arrival, now)
                sample.advance(progress, now)
                touched[sample.request] = None
                if sample.finish_reason:
                    finished.append(sample)
                if progress.finish:  # otherwise a stop string ended it, and the engine has to be told
                    del samples[progress.id]
                elif progress.offer and not sample.finish_reason:
                    self._stages.note_offer(samples.pop(progress.id), ledger, progress.offer)
                    offered.append(sample)
        self._stats.note_step(report.load.computed_tokens - before.computed_tokens, sampled, now)
        if ledger.role == "decode":
            self._stages.release(sampled)
        self._send(offered)
        return finished

    def _end(self, samples: list[Sample], reason: str, detail: str | None = None) -> None:
        samples = [sample for sample in samples if not sample.finish_reason]
        for sample in samples:
            sample.finish(reason, detail)
        self._settle(samples, {sample.request for sample in samples})

    def _settle(self, finished: list[Sample], touched: Iterable[Request]) -> None:
        for ledger in self._ledgers if finished else ():
            ledger.withdraw(finished)
        self._stages.release(finished)
        for sample in finished:
            if successors := sample.request.take_successors():
                self._backlog.follow(sample, successors)
            if self._router:
                self._router.note_finished(sample)
        opened, suspect = self._backlog.remove(finished), self._quarantine.suspect
        self._quarantine.clear_suspects()
        for sample in finished:
            self._quarantine.forget(sample)
        if self._quarantine.suspect is suspect:
            self._send(opened)
        else:
            self._resubmit()
        for request in touched:
            if not request.num_unfinished:
                self._stats.note_finished(request)
            if request.has_news:
                request.on_news()
        self._changed.notify_all()

    def _resubmit(self) -> None:
        """Give the ward its suspect, and the other replicas every open sample that no engine has."""
        suspect, ledgers = self._quarantine.suspect, self._ledgers
        if suspect and not self._ward and all(each.engine or each.failure for each in ledgers):  # no new one will come
            self._ward = min(self._serving(), key=lambda each: len(each.samples), default=None)
        if ward := self._ward:
            ward.withdraw([sample for sample in ward.samples.values() if sample is not suspect])
            if not suspect:
                self._ward = None
            elif not ward.has(suspect):
                self._route([suspect], [ward])
        self._stages.recall(self._serving())
        unplaced = (sample for sample in self._backlog.open if not any(each.has(sample) for each in ledgers))
        self._send([sample for sample in unplaced if not self._quarantine.holds(sample)] if self._serving() else [])
        self._stages.release_unplaced(ledgers)

    def _send(self, samples: list[Sample]) -> None:
        if samples and (serving := self._serving()):
            for share, stage in self._stages.divide(samples, serving):
                self._route(share, stage)

    def _route(self, samples: list[Sample], serving: list[Ledger]) -> None:
        for first in range(0, len(samples), RECORDS_PER_MESSAGE):
            batch = samples[first : first + RECORDS_PER_MESSAGE]
            for ledger, share in (self._router.route(batch, serving) if self._router else {serving[0]: batch}).items():
                self._submit(share, ledger)

    def _rebalance(self) -> None:
        if not self._router:
            return
        for stage in by_stage(self._serving()):
            if move := self._router.rebalance(stage, self._quarantine.is_pinned):
                giver, taker, samples = move
                self._quarantine.pardon(samples)
                giver.withdraw(samples)
                self._submit(samples, taker)

    def _submit(self, samples: list[Sample], ledger: Ledger) -> None:
        if samples:
            groups = self._backlog.open
            records = [sample.resume(next(self._record_ids), groups[sample].id) for sample in samples]
            ledger.submit(samples, self._stages.with_terms(samples, records, ledger, self._serving()))

    def _serving(self) -> list[Ledger]:
        """The replicas that take ordinary work."""
        return [ledger for ledger in self._ledgers if ledger.engine and ledger is not self._ward]

    def _total_load(self) -> Load:
        return Load(
            running=sum(ledger.num_running for ledger in self._ledgers),
            held_tokens=sum(ledger.load.held_tokens for ledger in self._ledgers),
        )

    @property
    def _cache_tokens(self) -> int:
        return sum(ledger.cache_tokens for ledger in self._ledgers)
