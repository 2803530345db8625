"""Starts and stops a server's work that no client waits for: batches, background responses, and expiry."""

import asyncio
import contextlib
import logging

from relight.core.errors import JournalError
from relight.server.durable import adapters, owned
from relight.server.durable.runner import Runner
from relight.server.durable.state import StateFolder, server_identity
from relight.server.openai.batches.service import Batches
from relight.server.openai.batches.table import BATCH
from relight.server.openai.files.table import delete_broken_uploads
from relight.server.openai.responses.background import BackgroundResponses
from relight.server.openai.responses.journal_store import BACKGROUND
from relight.server.openai.responses.tiered_store import ResponseStores
from relight.server.served import ServedModel

logger = logging.getLogger(__name__)

SWEEP_INTERVAL = 60  # seconds


class DurableWork:
    def __init__(self, state: StateFolder, served: ServedModel) -> None:
        state.bind(lambda: server_identity(served))
        runner = Runner()
        self.stores = ResponseStores(served.options, state)
        self.batches = Batches(state, served, self.stores, runner)
        self.background = BackgroundResponses(state, served, runner)
        self._state, self._served = state, served
        self._sweeping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Go on with what the journal has unfinished. Call it before the first request is taken."""
        with contextlib.suppress(JournalError):  # It has been logged, and the routes that need the journal tell it too.
            await adapters.restore(self._state, self._served.llm.adapters)
            for tasks, kind in (self.background.tasks, BACKGROUND), (self.batches.tasks, BATCH):
                for object_id in await self._state.read(owned.unfinished, kind) or ():
                    tasks.start(object_id)
            if journal := self._state.existing:
                journal.write(delete_broken_uploads)
        if self.batches.tasks or self.background.tasks:
            counts = len(self.batches.tasks), len(self.background.tasks)
            logger.info("going on with %d batches and %d background responses", *counts)
        self._sweeping = asyncio.create_task(self._sweep())

    async def stop(self) -> None:
        """Stop at once, and end the streams of background responses. The next start goes on from the journal."""
        if self._sweeping:
            self._sweeping.cancel()
        await asyncio.gather(self.batches.tasks.stop(), self.background.stop())

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(JournalError):
                journal, has_more = self._state.existing, True
                while journal and has_more:
                    has_more = await asyncio.wrap_future(journal.write(owned.delete_expired))
            await asyncio.sleep(SWEEP_INTERVAL)
