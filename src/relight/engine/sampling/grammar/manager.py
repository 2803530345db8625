"""Keeps the slow work on grammars off the steps' path.

A new sequence joins the queue once a thread has compiled its grammar and fed it the output that its record has. If a
grammar's masks prove costly, a thread makes those too, and its sequences sit out the steps until theirs are ready.
"""

import concurrent.futures
import contextlib
import math
from collections import OrderedDict
from concurrent.futures import Future

import numpy as np

from relight.core.clock import RunningClock
from relight.core.errors import brief
from relight.core.grammar import Vocabulary
from relight.engine.sampling.grammar.job_threads import JobThreads
from relight.engine.sampling.grammar.matchers import Cursor, Grammar, Job
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk

GRAMMARS_KEPT = 32  # compiled ones that no sequence uses
JOB_TIMEOUT = 60.0  # seconds; the checker has compiled the same grammar in 2 s of CPU time
MAX_POLL_GAP = 1.0  # seconds that count between two polls, so that a paused process times nothing out
MAX_EXCESS = 0.05  # CPU seconds beyond its allowance, or in one mask of a job, that make a grammar costly


class GrammarManager:
    """Compiles grammars and keeps each sequence's cursor, as the scheduler's `GrammarPreparer`.

    Only the engine's own thread calls it. A grammar has one job at a time.
    """

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        tokenizer = None
        if vocabulary:
            with contextlib.suppress(ValueError):  # then the checker refuses every grammar
                tokenizer = vocabulary.load()
        self.tokenizer = tokenizer
        self.mask_words = math.ceil(vocabulary.size / 32) if vocabulary else 0
        self.cursors: dict[int, Cursor] = {}  # by the sequence's id
        self._by_text: dict[str, Grammar] = {}
        self._unused: OrderedDict[Grammar, None] = OrderedDict()  # least recently used first
        self._costly: set[Grammar] = set()
        self._backlogged: dict[Grammar, None] = {}  # those that need a job, oldest first
        self._jobs: dict[Grammar, tuple[Job, Future[None]]] = {}
        self._threads = JobThreads(tokenizer) if tokenizer else None
        self._clock = RunningClock(MAX_POLL_GAP)

    @property
    def busy(self) -> bool:
        """Whether a job is under way. Each ends or is given up within `JOB_TIMEOUT`."""
        return bool(self._jobs)

    def wait(self, timeout: float) -> None:
        """Wait until a job has ended, or for `timeout` seconds."""
        futures = [future for _, future in self._jobs.values()]
        concurrent.futures.wait(futures, timeout, concurrent.futures.FIRST_COMPLETED)

    def prepare(self, sequence: Sequence) -> bool:
        text = sequence.sampling.grammar
        grammar = self._by_text.get(text)
        if grammar is None:
            grammar = self._by_text[text] = Grammar(text)
        self._unused.pop(grammar, None)
        cursor = self.cursors[sequence.id] = Cursor(sequence, grammar, sequence.prompt_len, self._end_ids(sequence))
        grammar.cursors[cursor] = None
        if grammar.start and len(sequence.tokens) == sequence.prompt_len:
            cursor.matcher = grammar.start.deep_copy()
            cursor.is_queued = True
        else:
            self._send_away(cursor)
        return cursor.is_queued

    def poll(self) -> list[Sequence]:
        if not (self._jobs or self._costly or self._backlogged):
            return []
        assert self._threads, "the checker lets no grammar in without a tokenizer"
        prepared = self._collect_jobs(self._threads)
        for grammar in list(self._costly):
            self._pace(grammar)
        self._start_jobs(self._threads)
        return prepared

    def release(self, sequence: Sequence) -> None:
        cursor = self.cursors.pop(sequence.id)
        grammar = cursor.grammar
        del grammar.cursors[cursor]
        grammar.backlog.pop(cursor, None)
        grammar.costly_for.discard(cursor)
        if grammar.cursors:
            return
        if grammar in self._jobs:
            self._jobs[grammar][1].cancel()
        if self._by_text.get(grammar.text) is grammar:
            self._unused[grammar] = None
            if len(self._unused) > GRAMMARS_KEPT:
                self.discard(next(iter(self._unused)))

    def find_cursor(self, chunk: Chunk) -> Cursor | None:
        """Return a chunk's cursor, unless its sequence was preempted or has ended since the step was scheduled."""
        cursor = self.cursors.get(chunk.sequence_id)
        return cursor if cursor and cursor.sequence.placement == chunk.placement else None

    def discard(self, grammar: Grammar) -> None:
        """Have later sequences compile this grammar anew. Those that use it now keep it."""
        self._unused.pop(grammar, None)
        if self._by_text.get(grammar.text) is grammar:
            del self._by_text[grammar.text]

    def mark_costly(self, grammar: Grammar) -> None:
        """Have a grammar's masks made between steps, until all the sequences that use it now have ended.

        It then gets another chance, so that a schema in constant use does not pay for one slow moment forever.
        """
        grammar.costly_for, grammar.excess = set(grammar.cursors), 0.0
        self._costly.add(grammar)

    def _end_ids(self, sequence: Sequence) -> np.ndarray:
        """Return the special stop tokens that llguidance does not know as ends, such as an adapter's own end token."""
        assert self.tokenizer, "the checker lets no grammar in without a tokenizer"
        unknown = sequence.sampling.stop_ids.difference(self.tokenizer.eos_tokens)
        return np.fromiter(filter(self.tokenizer.is_special_token, unknown), np.int32)

    def _pace(self, grammar: Grammar) -> None:
        """Hold each sequence of a costly grammar back until its next mask is made."""
        for cursor in grammar.cursors:
            sequence = cursor.sequence
            has_mask = cursor.mask is not None and cursor.length == len(sequence.tokens) + sequence.num_pending
            needs_mask = grammar.costly and not (has_mask or cursor.failure)
            sequence.awaits_mask = needs_mask or cursor.is_away
            if needs_mask:
                sequence.may_draft = False  # each draft would take a mask within the step
                if sequence.placement and not (sequence.num_pending or cursor.is_away):
                    self._send_away(cursor)
        if not (grammar.costly or grammar.backlog):
            self._costly.remove(grammar)

    def _send_away(self, cursor: Cursor) -> None:
        cursor.is_away = True
        cursor.grammar.backlog[cursor] = None
        self._backlogged[cursor.grammar] = None

    def _start_jobs(self, threads: JobThreads) -> None:
        threads.replace_if_stuck()
        for grammar in self._backlogged:
            if grammar.backlog and grammar not in self._jobs:
                job = Job(grammar, self._clock.now())
                self._jobs[grammar] = job, threads.submit(job)
        self._backlogged.clear()

    def _collect_jobs(self, threads: JobThreads) -> list[Sequence]:
        """Take back the cursors of the jobs that have ended. Return the sequences that may now join the queue."""
        now = self._clock.now()
        returned: list[Cursor] = []
        for grammar, (job, future) in list(self._jobs.items()):
            if not future.running():
                job.started_at = now
            if future.done():
                returned += self._finish(job, future)
            elif now - job.started_at > JOB_TIMEOUT:
                returned += self._fail(grammar, f"following it takes more than {JOB_TIMEOUT:g} s")
                threads.has_stuck_thread = True  # the jobs that its replacement cancels are started again
            else:
                continue
            del self._jobs[grammar]
            self._backlogged[grammar] = None
        prepared = [cursor.sequence for cursor in returned if not cursor.is_queued]
        for cursor in returned:
            cursor.grammar.backlog.pop(cursor, None)
            cursor.is_away = cursor.sequence.awaits_mask = False
            cursor.is_queued = True
        return prepared

    def _finish(self, job: Job, future: Future[None]) -> list[Cursor]:
        if not future.cancelled() and (error := future.exception()):
            return self._fail(job.grammar, brief(error))
        if job.slowest_mask > MAX_EXCESS:
            self.mark_costly(job.grammar)
        return [cursor for cursor in job.cursors[: job.num_done] if cursor in job.grammar.cursors]

    def _fail(self, grammar: Grammar, why: str) -> list[Cursor]:
        """Have all sequences of a grammar end at their next token, since the lexer that they share may be locked."""
        self.discard(grammar)
        for cursor in grammar.cursors:
            cursor.failure = why
        return list(grammar.cursors)
