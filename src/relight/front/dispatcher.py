"""Submits the unfinished samples' records to whichever engine is serving, and applies its reports to them."""

import copy
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

from relight.core.errors import EngineUnavailableError
from relight.core.messages import Abort, Command, Load, Ready, Report, Submit
from relight.core.outputs import RequestOutput
from relight.front.backlog import Backlog
from relight.front.child import Loss
from relight.front.quarantine import Quarantine
from relight.front.request import Request, Sample
from relight.front.stats import Stats
from relight.front.stats_log import StatsLog

logger = logging.getLogger(__name__)

RECORDS_PER_MESSAGE = 256
BATCHES_PER_WINDOW = 4  # keeps the engine fed even when every sequence ends with its first token
WINDOW_TOKENS = 2**22
SETTLE_TIMEOUT = 2  # seconds that `status` gives the engine to take in the last aborts
COUNTERS = "preemptions", "retried_steps", "restored_tokens"
DRAFT_COUNTERS = "drafts", "draft_tokens", "accepted_tokens"


class Engine(Protocol):
    def send(self, command: Command, /) -> None: ...


class Dispatcher:
    """The supervisor's thread brings the reports, so requests advance whatever the caller is doing."""

    _ready: Ready

    def __init__(self, log: StatsLog | None = None) -> None:
        self._changed = threading.Condition()  # its lock guards everything here, the requests, and sending
        self._engine: Engine | None = None
        self._backlog = Backlog()
        self._quarantine = Quarantine()
        self._record_ids = itertools.count()
        self._samples: dict[int, Sample] = {}  # what the engine has, by record id
        self._load = Load()
        self._earlier: Counter[str] = Counter()  # the counts of the engines that are gone
        self._num_quarantined = 0
        self._stats = Stats()
        self._log = log
        self._closed = False
        self.failure: str | None = None  # why no request can be served, if that is so

    # For callers.

    def submit(self, requests: Iterable[Request]) -> None:
        with self._changed:
            if self.failure:
                raise EngineUnavailableError(self.failure)
            opened = self._backlog.add([sample for request in requests for sample in request.samples])
            if not self._quarantine.suspect:
                self._send(opened)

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
            self._changed.wait_for(lambda: len(self._backlog) or not self._load.held_tokens, patience)
            load, running = self._load, min(self._load.running, len(self._backlog))
            return {
                "running": running,
                "waiting": len(self._backlog) - running,
                **{name: self._earlier[name] + getattr(load, name) for name in COUNTERS},
                "quarantined": self._num_quarantined,
                "speculation": {name: self._stats.counts[name] for name in DRAFT_COUNTERS},
                "kv": {
                    "total_tokens": self._ready.cache_tokens,
                    "held_tokens": load.held_tokens,
                    "host_tokens": load.host_tokens,
                },
                "peak_memory_bytes": load.peak_memory,
            }

    # For the supervisor.

    def attach(self, engine: Engine, ready: Ready, replica: int = 0) -> None:
        with self._changed:
            self._engine, self._ready = engine, ready
            self._stats.fit_to(ready.max_model_len)
            self.failure = self.failure if self._closed else None
            self._backlog.most_samples = BATCHES_PER_WINDOW * ready.max_num_seqs
            self._backlog.most_tokens = max(WINDOW_TOKENS, 2 * ready.cache_tokens)
            self._resubmit()

    def detach(self, crash: Loss | None, replica: int = 0) -> None:
        """The engine is gone, and its samples wait for the next. With `crash`, one of them may be to blame."""
        with self._changed:
            submitted, self._samples, self._engine = list(self._samples.values()), {}, None
            self._earlier.update({name: getattr(self._load, name) for name in COUNTERS})
            self._load = Load(peak_memory=self._load.peak_memory)
            self._changed.notify_all()
            if crash and (
                convict := self._quarantine.note_crash(submitted, crash.from_outside, self._ready.max_num_seqs)
            ):
                self._num_quarantined += 1
                logger.error("request %r crashes engines when it runs alone, so it fails", convict.request.id)
                reason = f"this request keeps crashing the engine, even when it runs alone: {crash.cause}"
                self._end(convict.request.samples, "error", reason)

    def give_up(self, reason: str, replica: int = 0) -> None:
        """This replica cannot start an engine."""
        self.fail(reason)

    def fail(self, reason: str, *, for_good: bool = False) -> None:
        """End every request, and refuse new ones: until an engine is attached, or for good."""
        with self._changed:
            self.failure, self._closed = reason, self._closed or for_good
            self._end(list(self._backlog.unfinished), "error", reason)

    def apply(self, reports: list[Report], replica: int = 0) -> None:
        with self._changed:
            touched: dict[Request, None] = {}
            finished = [sample for report in reports for sample in self._apply(report, touched)]
            self._settle(finished, touched)
            if self._log:
                self._log.note(self._stats.counts, self._load, len(self._backlog), self._ready.cache_tokens)

    def _apply(self, report: Report, touched: dict[Request, None]) -> list[Sample]:
        """Returns the samples that it finishes."""
        if report.load.retried_steps > self._load.retried_steps:
            logger.warning("a step ran out of memory; going on with %d tokens a step", report.load.token_budget)
        for name in DRAFT_COUNTERS:
            self._stats.counts[name] += getattr(report.load, name) - getattr(self._load, name)
        computed, self._load = report.load.computed_tokens - self._load.computed_tokens, report.load
        finished: list[Sample] = []
        sampled, now = [], time.time()
        for progress in report.progress:
            if (sample := self._samples.get(progress.id)) and not sample.finish_reason:
                if progress.token is not None:
                    sampled.append(sample)
                sample.advance(progress, now)
                touched[sample.request] = None
                if sample.finish_reason:
                    finished.append(sample)
                if progress.finish:  # otherwise a stop string ended it, and the engine has to be told
                    del self._samples[progress.id]
        self._stats.note_step(computed, sampled, now)
        return finished

    def _end(self, samples: list[Sample], reason: str, detail: str | None = None) -> None:
        samples = [sample for sample in samples if not sample.finish_reason]
        for sample in samples:
            sample.finish(reason, detail)
        self._settle(samples, {sample.request for sample in samples})

    def _settle(self, finished: list[Sample], touched: Iterable[Request]) -> None:
        self._withdraw(finished)
        for sample in finished:
            if successors := sample.request.take_successors():
                self._backlog.follow(sample, successors)
        opened, suspect = self._backlog.remove(finished), self._quarantine.suspect
        self._quarantine.clear_suspects()
        for sample in finished:
            self._quarantine.forget(sample)
        if not suspect:
            self._send(opened)
        elif self._quarantine.suspect is not suspect:
            self._withdraw([suspect])
            self._resubmit()
        for request in touched:
            if not request.num_unfinished:
                self._stats.note_finished(request)
            if request.has_news:
                request.on_news()
        self._changed.notify_all()

    def _resubmit(self) -> None:
        suspect = self._quarantine.suspect
        self._send([suspect] if suspect else list(self._backlog.open))

    def _send(self, samples: list[Sample]) -> None:
        if not self._engine:
            return
        for first in range(0, len(samples), RECORDS_PER_MESSAGE):
            batch = samples[first : first + RECORDS_PER_MESSAGE]
            records = [sample.resume(next(self._record_ids), self._backlog.open[sample].id) for sample in batch]
            self._samples.update((sample.record.id, sample) for sample in batch)
            self._engine.send(Submit(records))

    def _withdraw(self, samples: list[Sample]) -> None:
        ids = [sample.record.id for sample in samples if self._samples.get(sample.record.id) is sample]
        for record_id in ids:
            del self._samples[record_id]
        if ids and self._engine:
            self._engine.send(Abort(ids))
