"""Runs a journal's entries, a window of them at a time. Batches and background responses both take this path."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from functools import partial

from relight.core.errors import EngineError, EngineUnavailableError, JournalError
from relight.core.record import BATCH_PRIORITY
from relight.front.async_front import AsyncFront
from relight.front.journal.journal import Journal
from relight.front.journal.objects import derive_seed
from relight.front.outputs.stream import Stream
from relight.front.request import Request
from relight.server.durable.entries import MAX_DEATHS, Entry, mark_active
from relight.server.errors import respelled
from relight.server.replies import Writer
from relight.server.reply_size import score_bytes
from relight.server.served import Job, Prepared, ServedModel

BATCHES_PER_WINDOW = 2
BYTES_PER_PLACE = 2**17  # a sample takes one place, and a request one more for each time that it holds this much
BYTES_PER_PROMPT_TOKEN = 16
IMAGE_BYTES_PER_PLACE = 2**22  # an image takes megabytes, and an engine still needs a step's worth of prompts
MAX_LOADING = 8  # entries of a window whose images are being fetched and preprocessed
PROBATION_POLL = 0.02  # seconds


class Window:
    """Bounds the memory of the entries that run. They start one by one, since each one's size is known only then."""

    def __init__(self, num_places: int) -> None:
        self.num_free = num_places
        self.places_while_loading = math.ceil(num_places / MAX_LOADING)
        self.starting = asyncio.Lock()
        self.freed = asyncio.Event()
        self.wording = asyncio.Lock()  # Hundreds may end together, and must not take the threads that requests need.

    @classmethod
    def filling(cls, served: ServedModel) -> "Window":
        """Make a window that keeps all engines busy."""
        return cls(BATCHES_PER_WINDOW * len(served.llm.options.replicas) * served.llm.engine_info.max_num_seqs)

    async def enter(self) -> "Place":
        """Wait until the entry before has started, and there is room."""
        await self.starting.acquire()
        try:
            while self.num_free <= 0:
                self.freed.clear()
                await self.freed.wait()
        except BaseException:
            self.starting.release()
            raise
        return Place(self)


class Place:
    """One entry's stay in a window. It must be left, whatever becomes of the entry."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._size = 0
        self._is_starting = True
        self._is_loading = False

    def note_loading(self) -> None:
        """Let the next entry start while this one waits for its images. Until its size is known, it has a share."""
        self.note_started(self._window.places_while_loading)
        self._is_loading = True

    def note_started(self, size: int) -> None:
        if self._is_starting:
            self._window.starting.release()
        if self._is_starting or self._is_loading:
            self._is_starting = self._is_loading = False
            self._resize(size)

    def leave(self) -> None:
        self.note_started(0)
        self._resize(0)

    def _resize(self, size: int) -> None:
        self._window.num_free += self._size - size
        self._size = size
        self._window.freed.set()


class Runner:
    """Entries that have stood still through several deaths of the server start alone, so that the cause is found."""

    def __init__(self) -> None:
        self._probation = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def run(
        self, journal: Journal, served: ServedModel, entry: Entry, place: Place, read: Callable[[], Job], seed: int
    ) -> AsyncIterator[tuple[Stream, Writer]]:
        """Submit an entry from where its trail ends. `read` makes the job from its request, in a worker thread."""
        if entry.deaths >= MAX_DEATHS:
            raise EngineError(
                f"the server has died {entry.deaths} times while this request ran and made no progress, most of them "
                "while it was the only one under suspicion, so it is not tried again"
            )
        if served.llm.failure:
            raise EngineUnavailableError(served.llm.failure)
        async with contextlib.AsyncExitStack() as stack:
            on_trial = stack.enter_context(contextlib.ExitStack())
            if entry.is_suspect:
                await self._probation.acquire()
                on_trial.callback(self._probation.release)
                await asyncio.wrap_future(journal.write(mark_active, entry.id))
            job, started = await asyncio.to_thread(_prepare, served, entry, read, seed)
            stack.enter_context(respelled(job.body.names()))
            if not started.done() and not entry.is_suspect:
                place.note_loading()
            translation, pending = await served.wait_for(started)
            requests = [each.request for each in pending]
            on_trial.callback(place.note_started, _num_places(entry, requests))
            if not entry.is_suspect:
                on_trial.close()
            stream = stack.enter_context(await served.llm.accept(pending))
            if entry.is_suspect:
                stack.enter_context(_running(_end_trial(journal, entry, on_trial)))
            yield stream, translation.writer


def _prepare(served: ServedModel, entry: Entry, read: Callable[[], Job], seed: int) -> tuple[Job, Future[Prepared]]:
    job = read()
    with respelled(job.body.names()):
        return job, served.prepare(job, partial(_resume, entry, seed, served.llm))


def _resume(entry: Entry, seed: int, llm: AsyncFront, requests: list[Request]) -> None:
    for index, request in enumerate(requests):
        if request.params.seed is None:
            request.set_seed(derive_seed(seed, entry.custom_id, index))
        if entry.custom_id is not None:  # it is a batch's line
            request.set_priority(BATCH_PRIORITY)
    if not llm.spec.pooler:  # A pooled prompt has no tokens to go on from, so an unfinished line runs again.
        entry.trail.attach(requests, llm.engine_info.max_model_len)


def _num_places(entry: Entry, requests: list[Request]) -> int:
    num_prompt_tokens = sum(len(request.prompt_ids) for request in requests)
    num_bytes = len(entry.request) + BYTES_PER_PROMPT_TOKEN * num_prompt_tokens + score_bytes(requests)
    for_images = sum(request.image_bytes for request in requests) // IMAGE_BYTES_PER_PLACE
    return len(requests) * requests[0].params.width + num_bytes // BYTES_PER_PLACE + for_images


async def _end_trial(journal: Journal, entry: Entry, on_trial: contextlib.ExitStack) -> None:
    """Let the next entry start once this suspect's first progress is on disk, which acquits it."""
    while not entry.trail.has_advanced:
        await asyncio.sleep(PROBATION_POLL)
    with on_trial, contextlib.suppress(JournalError):
        await asyncio.wrap_future(journal.write(journal.trails.save, entry.trail))


@contextlib.contextmanager
def _running(work: Coroutine[None, None, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
