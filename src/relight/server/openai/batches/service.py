"""Takes each of a server's batches from its input file to its end, from whichever status the journal has."""

import asyncio
import time
from functools import partial

from relight.core.errors import JournalFullError
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import Stored
from relight.server.durable import owned
from relight.server.durable.runner import Runner, Window
from relight.server.durable.state import StateFolder
from relight.server.durable.tasks import Tasks
from relight.server.openai.batches import table
from relight.server.openai.batches.lines import BadFileError, Line, read_pages
from relight.server.openai.batches.runs import BatchRun
from relight.server.openai.batches.table import Batch, Status
from relight.server.openai.files.table import read_content
from relight.server.openai.responses.tiered_store import ResponseStores
from relight.server.served import ServedModel

MAX_LINES = 1_000_000


class Batches:
    def __init__(self, state: StateFolder, served: ServedModel, stores: ResponseStores, runner: Runner) -> None:
        self.tasks = Tasks(self._work)
        self._state = state
        self._served = served
        self._stores = stores
        self._runner = runner
        self._window = Window.filling(served)
        self._validating = asyncio.Lock()  # Parsing holds up the other threads, so one file is read at a time.

    async def _work(self, object_id: int) -> None:
        journal = await self._state.create()
        stored = await asyncio.wrap_future(journal.read(table.load, object_id))
        if stored.is_finished:
            return
        ending: Status = "cancelled"
        try:
            if stored.data.status != "cancelling":
                ending = await self._run_in_time(journal, stored)
        except BadFileError as error:
            await asyncio.wrap_future(journal.accept(table.finish, object_id, "failed", error.details))
            return
        while await asyncio.wrap_future(journal.write(table.close_lines, object_id, ending)):
            pass
        await asyncio.wrap_future(journal.accept(table.finish, object_id, ending))

    async def _run_in_time(self, journal: Journal, stored: Stored[Batch]) -> Status:
        batch = stored.data
        assert batch.deadline
        key_digest = self._state.key_digest(stored.owner)
        served, store = self._served.for_key(key_digest), self._stores.of_key(key_digest)
        if batch.status == "validating":
            async with self._validating:
                await self._validate(journal, stored)
        run = BatchRun(journal, stored, served, store, self._state.share)
        try:
            async with asyncio.timeout(batch.deadline - time.time()):
                await run.run(self._runner, self._window, partial(self.tasks.troubles.pop, stored.id, None))
        except TimeoutError:
            return "expired"
        return "completed"

    async def _validate(self, journal: Journal, stored: Stored[Batch]) -> None:
        """Make an entry of each line of the input file."""
        await asyncio.wrap_future(journal.write(table.clear_lines, stored.id))
        file = await asyncio.wrap_future(journal.read(table.input_file, stored.id))
        pages, num_lines = read_pages(read_content(journal, file), self._served.options.max_body_bytes), 0
        while page := await asyncio.to_thread(lambda: next(pages, None)):
            num_lines += len(page)
            if num_lines > MAX_LINES:
                raise BadFileError("too_many_tasks", f"the input file has over the limit of {MAX_LINES} requests")
            await asyncio.wrap_future(journal.write(self._add_lines, stored, page))
        await asyncio.wrap_future(journal.write(table.begin, stored.id))

    def _add_lines(self, db: Db, stored: Stored[Batch], page: list[Line]) -> None:
        table.add_lines(db, stored.id, page)
        try:
            owned.make_room(db, stored.owner, self._state.share)
        except JournalFullError as error:
            raise BadFileError("storage_limit_exceeded", str(error)) from None
