"""Background responses: each is in the journal before it is acknowledged, and runs whether or not anybody reads it."""

import asyncio
import contextlib
import itertools
import json
import time
import weakref
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from starlette.exceptions import HTTPException

from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.outputs import RequestOutput
from relight.front.async_front import wait_for_grammars
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import Stored, add_entry, find_object
from relight.front.outputs.stream import Stream
from relight.server.durable import owned
from relight.server.durable.entries import Entry, take_entries
from relight.server.durable.runner import Place, Runner, Window
from relight.server.durable.state import StateFolder
from relight.server.durable.tasks import TROUBLES, Tasks
from relight.server.encoding import Json
from relight.server.errors import describe, respelled
from relight.server.limiter import SHUTTING_DOWN
from relight.server.openai.responses import events, journal_store
from relight.server.openai.responses.body import ResponsesBody
from relight.server.openai.responses.events import Cut, Events, Recutter
from relight.server.openai.responses.history import decode_item, whole_history
from relight.server.openai.responses.memory_store import StoredResponse
from relight.server.openai.responses.reply_encoding import as_stored
from relight.server.openai.responses.tiered_store import TieredStore
from relight.server.openai.responses.translation import Ids, translate_items
from relight.server.openai.responses.writer import Keeping, ResponsesWriter
from relight.server.replies import COMMENT, KEEP_ALIVE_INTERVAL
from relight.server.served import Job, ServedModel, Translation

WRITE_INTERVAL = 0.02  # seconds between two groups of a response's events


class Resumed(NamedTuple):
    """What the journal has of an unfinished response."""

    stored: Stored[journal_store.Row]
    entry: Entry
    inputs: list[bytes]
    cuts: list[Cut]
    num_events: int


class BackgroundResponses:
    def __init__(self, state: StateFolder, served: ServedModel, runner: Runner) -> None:
        self.tasks = Tasks(self._run)
        self._state = state
        self._served = served
        self._runner = runner
        self._window = Window.filling(served)
        self._changed: weakref.WeakValueDictionary[int, asyncio.Event] = weakref.WeakValueDictionary()

    # For the routes.

    async def create(
        self, body: ResponsesBody, given: Json, served: ServedModel, store: TieredStore
    ) -> tuple[int, Json]:
        """Check a request as if it were to run now, write it, and return its id in the journal and its first state."""
        if not body.store or not store.is_on:
            cause = "this server has a --response-store-bytes of 0" if body.store else "store is false"
            raise InvalidRequestError(f"background needs the response to be stored, and {cause}", "background")
        if len(self.tasks) >= served.options.max_num_queued_reqs:
            raise HTTPException(
                503, f"the queue is full, with {len(self.tasks)} background responses; try again shortly"
            )
        ids, inputs = Ids(store.new_id("resp"), served.reply_id("resp_")), []

        def translate_with_history() -> Translation:
            history = whole_history(body, store, served.options.max_body_bytes)
            inputs.extend(history.encoded)
            keeping = Keeping(store.new_id, save=lambda _: True)
            return translate_items(body, history.items, served, ids, int(time.time()), keeping)

        with respelled(body.names()):
            started = await asyncio.to_thread(served.prepare, Job(body, translate_with_history))
            translation, pending = await served.wait_for(started)
            await wait_for_grammars(pending)
        assert isinstance(translation.writer, ResponsesWriter)
        reply = translation.writer.reply() | {"status": "queued"}
        request = json.dumps(given | {"input": [], "stream": True, "request_id": served.new_id()}).encode()
        journal = await self._state.create()
        owner = self._state.owner(served.key_digest)
        object_id = await asyncio.wrap_future(journal.accept(self._add, owner, request, inputs, reply))
        self.tasks.start(object_id)
        return object_id, reply

    async def reply(self, object_id: int) -> Json:
        reply = await self._state.read(events.read_reply, object_id)
        if reply is None:
            raise HTTPException(404, "the response has just been deleted")
        if trouble := self.tasks.troubles.get(object_id):
            reply["error"] = {"code": "server_error", "message": f"it waits, and will go on: {trouble}"}
        return reply

    async def cancel(self, object_id: int) -> Json:
        """Cancel a response, unless it has ended, and return it."""
        journal = await self._state.create()
        await asyncio.wrap_future(journal.accept(events.end, object_id, None))
        await self.forget(object_id)
        return await self.reply(object_id)

    async def forget(self, object_id: int) -> None:
        """Stop the work on a response that has been cancelled or deleted, and end its streams."""
        await self.tasks.cancel(object_id)
        self._wake_readers(object_id)

    async def follow(self, object_id: int, after: int) -> AsyncIterator[bytes]:
        """Yield the events after this sequence number. If they cannot go on now, an error says so, and is no event."""
        try:
            while True:
                changed = self._changed.setdefault(object_id, asyncio.Event())
                frames, has_more = await self._state.read(events.read_after, object_id, after) or ([], False)
                if frames:
                    after += len(frames)
                    yield b"".join(frames)
                elif not has_more:
                    return
                elif self.tasks.is_stopped or object_id in self.tasks.troubles:
                    raise EngineUnavailableError(self.tasks.troubles.get(object_id, SHUTTING_DOWN))
                elif not await _wait(changed, KEEP_ALIVE_INTERVAL):
                    yield COMMENT
        except TROUBLES as error:
            notice = EngineUnavailableError(
                f"{error}; the response will go on, so ask again with starting_after={after}"
            )
            yield events.frame(events.error_event(notice, after))

    async def stop(self) -> None:
        await self.tasks.stop()
        for object_id in list(self._changed):
            self._wake_readers(object_id)

    # For the tasks.

    def _add(self, db: Db, owner: str, request: bytes, inputs: list[bytes], reply: Json) -> int:
        response, _ = as_stored(inputs, reply)
        seed = self._state.next_seed(db, "response")
        object_id = journal_store.add_response(db, reply["id"], journal_store.BACKGROUND, owner, response, seed)
        add_entry(db, object_id, 0, request)
        events.announce(db, object_id, reply, "created", "queued")
        owned.make_room(db, owner, self._state.share)
        return object_id

    async def _run(self, object_id: int) -> None:
        journal, place = await self._state.create(), await self._window.enter()
        try:
            if resumed := await asyncio.wrap_future(journal.write(_resume, journal, object_id)):
                await self._generate(journal, resumed, place)
        finally:
            place.leave()
            asyncio.get_running_loop().call_soon(self._wake_readers, object_id)  # once any trouble has been noted

    async def _generate(self, journal: Journal, resumed: Resumed, place: Place) -> None:
        stored, finished = resumed.stored, []
        served = self._served.for_key(self._state.key_digest(stored.owner))
        numbers = itertools.count()

        def save(reply: Json) -> bool:
            finished.append(as_stored(resumed.inputs, reply))
            return True

        keeping = Keeping(lambda prefix: f"{prefix}_{self._state.derive_id(f'{stored.name} {next(numbers)}')}", save)
        read = partial(_read_job, resumed, served, keeping)
        running = self._runner.run(journal, served, resumed.entry, place, read, stored.data.seed)
        try:
            async with running as (stream, writer):
                assert isinstance(writer, ResponsesWriter)
                async for group in _event_groups(stream, writer, resumed):
                    writing = journal.write(_append, journal, resumed, group, next(iter(finished), None))
                    await asyncio.wrap_future(writing)
                    self.tasks.troubles.pop(stored.id, None)
                    self._wake_readers(stored.id)
                    await asyncio.sleep(0 if finished else WRITE_INTERVAL)
        except TROUBLES:
            raise
        except Exception as error:
            await asyncio.wrap_future(journal.write(events.end, stored.id, describe(error, events.ROUTE)[1]))

    def _wake_readers(self, object_id: int) -> None:
        if changed := self._changed.pop(object_id, None):
            changed.set()


async def _wait(changed: asyncio.Event, seconds: float) -> bool:
    """Wait for a change, and say whether one came in time."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(changed.wait(), seconds)
    return changed.is_set()


def _resume(db: Db, journal: Journal, object_id: int) -> Resumed | None:
    stored = find_object(db, journal_store.Row, object_id)
    if not stored or stored.is_finished:
        return None
    [entry] = take_entries(db, journal.trails, object_id)
    inputs = journal_store.load(db, stored.data).inputs
    return Resumed(stored, entry, inputs, events.read_cuts(db, object_id), events.count_events(db, object_id))


def _read_job(resumed: Resumed, served: ServedModel, keeping: Keeping) -> Job:
    given = json.loads(resumed.entry.request)
    ids = Ids(resumed.stored.name, served.reply_id("resp_", given.pop("request_id", None)))
    body = ResponsesBody.model_validate(given)
    items, created_at = list(map(decode_item, resumed.inputs)), json.loads(resumed.stored.data.head)["created_at"]
    return Job(body, partial(translate_items, body, items, served, ids, created_at, keeping))


def _append(
    db: Db, journal: Journal, resumed: Resumed, group: Events, finished: tuple[StoredResponse, list[str]] | None
) -> None:
    journal.trails.save(db, resumed.entry.trail)
    events.append(db, resumed.stored.id, group, finished)


async def _event_groups(stream: Stream, writer: ResponsesWriter, resumed: Resumed) -> AsyncIterator[Events]:
    """Yield the events that follow those in the journal, in a group for each output that has any."""
    recutter: Recutter | None = Recutter(resumed.cuts)
    cuts: list[Cut] = []
    async for _, output in stream:
        if recutter:
            if not (outputs := await asyncio.to_thread(recutter.push, output)):
                continue
            *earlier, output = outputs
            await asyncio.to_thread(_replay, writer, earlier)
            writer.continue_from(resumed.num_events)
            recutter = None
        [sample] = output.outputs
        cuts.append((len(sample.token_ids), len(sample.text)))
        frames = await asyncio.to_thread(_frames, writer, output) if output.finished else _frames(writer, output)
        if frames:
            yield Events(frames, cuts)
            cuts = []


def _replay(writer: ResponsesWriter, outputs: list[RequestOutput]) -> None:
    for output in outputs:
        for _ in writer.chunks(0, output):
            pass


def _frames(writer: ResponsesWriter, output: RequestOutput) -> list[bytes]:
    frames = list(map(events.frame, writer.chunks(0, output)))
    if output.finished:
        frames += map(events.frame, writer.last_chunks())
    return frames
