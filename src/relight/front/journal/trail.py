"""Trails: what a journal keeps of a request that has begun, which is its records and then their tokens, in groups.

A request that is restored from its trail has its tokens before it is submitted. From there it is like one whose engine
has crashed: the output thread reads the tokens, and an engine goes on from the record.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import msgspec
from msgspec.structs import astuple, replace

from relight.core.errors import InvalidRequestError
from relight.core.images import ImageSpan
from relight.core.messages import Progress, TokenLogprobs
from relight.front.journal.values import pack, unpack
from relight.front.request import Request, Sample

MAX_UNSAVED_SECONDS = 1.0  # for the tokens of a sample that goes on; those of one that has ended are due at once

# The index of a prompt in its entry, the index of a sample, and the tokens that the sample had when it was made. Only
# the steps of a beam search are made with any.
SampleKey = tuple[int, int, int]
Ranking = tuple[float, int, list[int], list[float]]  # the fields of `TokenLogprobs`, which is no stored format


class Start(msgspec.Struct, array_like=True, tag=0):
    """What a later run could choose differently in a prompt's records. A chat template may write the date, for one."""

    prompt_index: int
    text: str | None
    prompt: list[int]
    seed: int
    max_tokens: int
    images: list[tuple[int, bytes]] = []  # where each starts, and its hash; its pixels are made again
    adapter: bytes = b""  # its hash


class Group(msgspec.Struct, array_like=True, tag=1):
    """The next tokens of one sample."""

    key: SampleKey
    num_cached: int = 0
    tokens: list[int] = []
    logprobs: list[float] = []
    rankings: list[Ranking] = []
    prompt_rankings: list[Ranking] = []
    finish: str | None = None


Row = list[Start | Group]


class Trail:
    """The trail of one entry. The supervisors' threads add to it, and the journal's thread saves it."""

    def __init__(self, entry: int, rows: list[Row], note_change: Callable[["Trail"], None]) -> None:
        self.entry = entry
        self.has_advanced = False  # whether an engine has done anything for it in this run
        self._note_change = note_change
        self._starts = {each.prompt_index: each for row in rows for each in row if isinstance(each, Start)}
        self._groups: dict[SampleKey, list[Group]] = {}  # those that are still to be restored
        for group in (each for row in rows for each in row if isinstance(each, Group)):
            self._groups.setdefault(group.key, []).append(group)
        self._num_rows = len(rows)
        self._new_starts: Row = []
        self._received: deque[tuple[SampleKey, Progress]] = deque()
        self._uncommitted: list[tuple[int, bytes, int]] = []
        self._due_at: float | None = None

    # For whoever submits the entry.

    def attach(self, requests: list[Request], max_len: int) -> None:
        """Give an entry's requests their saved records and tokens, and follow them from there on."""
        for index, request in enumerate(requests):
            record = request.samples[0].record
            if start := self._starts.pop(index, None):
                _restore_records(request, start, max_len)
            else:
                images = [(span.start, span.image.hash) for span in record.images]
                chosen = record.prompt, record.seed, record.sampling.max_tokens
                self._new_starts.append(Start(index, request.prompt, *chosen, images, request.adapter_hash))
            request.follow = partial(self._follow, index)
            if not request.params.use_beam_search:  # whose samples are made step by step
                for sample in request.samples:
                    request.follow(sample)

    def _follow(self, prompt_index: int, sample: Sample) -> None:
        key = prompt_index, sample.index, len(sample.tokens)
        if groups := self._groups.pop(key, None):
            _restore_tokens(sample, groups)
        sample.on_progress = partial(self._note, key)

    # For the supervisors' threads.

    def _note(self, key: SampleKey, progress: Progress) -> None:
        if progress.finish == "error":  # a later run tries again
            return
        self._received.append((key, progress))
        self.has_advanced = True
        if progress.finish:
            self._due_at = 0.0
        elif self._due_at is None:
            self._due_at = time.monotonic() + MAX_UNSAVED_SECONDS
        self._note_change(self)

    # For the journal's thread.

    @property
    def is_saved(self) -> bool:
        return not self._received and not self._uncommitted

    def is_due(self, now: float) -> bool:
        return self._due_at is None or self._due_at <= now or bool(self._uncommitted)

    def write(self, db: sqlite3.Connection) -> None:
        """Write what is new. Until `note_commit`, it is written again each time, so a rollback loses nothing."""
        self._due_at = None
        groups = _grouped(self._received.popleft() for _ in range(len(self._received)))
        row, self._new_starts = [*self._new_starts, *groups], []
        if row:
            self._uncommitted.append((self._num_rows, pack(row), self.entry))
            self._num_rows += 1
        # An entry that has been finished or cancelled meanwhile is gone, and gets no rows.
        db.executemany("INSERT OR REPLACE INTO trails SELECT id, ?, ? FROM entries WHERE id = ?", self._uncommitted)
        if groups:
            clear = "UPDATE entries SET is_active = 0, deaths = 0 WHERE id = ? AND (is_active OR deaths)"
            db.execute(clear, [self.entry])

    def note_commit(self) -> None:
        self._uncommitted.clear()


class Trails:
    """Knows which of a journal's trails have something to be saved. Its methods run in the journal's transactions."""

    def __init__(self) -> None:
        self._unsaved: dict[int, Trail] = {}  # by entry; the supervisors' threads add to it
        self._written: list[Trail] = []  # in the transaction under way

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def load(self, db: sqlite3.Connection, entry: int) -> Trail:
        """Read an entry's trail. If the entry has run in this process before, that run must have been aborted."""
        if earlier := self._unsaved.get(entry):
            self.save(db, earlier)
        rows = db.execute("SELECT data FROM trails WHERE entry = ? ORDER BY number", [entry])
        return Trail(entry, [unpack(data, Row) for [data] in rows], self._note_change)

    def save(self, db: sqlite3.Connection, trail: Trail) -> None:
        self._written.append(trail)
        trail.write(db)

    def save_all(self, db: sqlite3.Connection) -> None:
        for trail in list(self._unsaved.values()):
            self.save(db, trail)

    def save_due(self, db: sqlite3.Connection) -> None:
        now = time.monotonic()
        for trail in list(self._unsaved.values()):
            if trail.is_due(now):
                self.save(db, trail)

    def note_commit(self) -> None:
        for trail in self._written:
            trail.note_commit()
            self._unsaved.pop(trail.entry, None)
            if not trail.is_saved:  # This is asked last, so that a token which comes meanwhile is not missed.
                self._note_change(trail)
        self._written.clear()

    def note_rollback(self) -> None:
        self._written.clear()

    def _note_change(self, trail: Trail) -> None:
        self._unsaved[trail.entry] = trail


def _grouped(received: Iterable[tuple[SampleKey, Progress]]) -> list[Group]:
    groups: dict[SampleKey, Group] = {}
    for key, progress in received:
        group = groups.get(key) or groups.setdefault(key, Group(key, progress.num_cached))
        group.finish = progress.finish
        if progress.prompt_logprobs:
            group.prompt_rankings += map(astuple, progress.prompt_logprobs)
        if progress.token is not None:
            group.tokens.append(progress.token)
            group.logprobs.append(progress.logprob)
            if progress.token_logprobs:
                group.rankings.append(astuple(progress.token_logprobs))
    return list(groups.values())


def _restore_records(request: Request, start: Start, max_len: int) -> None:
    """Put back what was saved of a request's records. A smaller cache may have lowered the length limit since."""
    if len(start.prompt) >= max_len:
        raise InvalidRequestError(f"the saved prompt has {len(start.prompt)} tokens, and the limit is now {max_len}")
    if request.adapter_hash != start.adapter:
        raise InvalidRequestError(
            "the request cannot be resumed, because its adapter has changed since it began; send it again"
        )
    images = _restored_images(request.samples[0].record.images, start)
    if start.prompt != request.prompt_ids:
        request.prompt, request.prompt_ids = start.text, start.prompt
    max_tokens = min(start.max_tokens, max_len - len(start.prompt))
    for sample in request.samples:
        sampling = replace(sample.record.sampling, max_tokens=max_tokens)
        sample.record = replace(sample.record, prompt=request.prompt_ids, images=images, sampling=sampling)
    request.set_seed(start.seed)


def _restored_images(spans: tuple[ImageSpan, ...], start: Start) -> tuple[ImageSpan, ...]:
    """Put the images where the saved prompt has them. Refuse others than those from which the saved tokens came."""
    if [span.image.hash for span in spans] != [image_hash for _, image_hash in start.images]:
        raise InvalidRequestError(
            "the request cannot be resumed, because one of its images has changed since it began; send it again"
        )
    return tuple(ImageSpan(position, span.image) for (position, _), span in zip(start.images, spans, strict=True))


def _restore_tokens(sample: Sample, groups: list[Group]) -> None:
    """Give a sample its saved tokens, as if an engine had just reported them."""
    request, now, num_before = sample.request, time.time(), len(sample.tokens)
    request.note_start(Progress(0, 0, token=0, num_cached=groups[0].num_cached), now)
    for group in groups:
        sample.tokens += group.tokens
        sample.logprobs.extend(group.logprobs)
        sample.token_logprobs.extend(TokenLogprobs(*each) for each in group.rankings)
        if sample.index == 0:
            request.prompt_logprobs.extend(TokenLogprobs(*each) for each in group.prompt_rankings)
            request.num_scored += len(group.prompt_rankings)
    sample.num_restored = len(sample.tokens) - num_before
    sample.times.extend([now] * sample.num_restored)
    is_full = 0 < sample.record.sampling.max_tokens <= len(sample.tokens)
    sample.finish_reason = groups[-1].finish or ("length" if is_full else None)
    sample.received = len(sample.tokens), sample.finish_reason
