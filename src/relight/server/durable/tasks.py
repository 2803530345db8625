"""Keeps a task going for each unfinished batch or response."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from relight.core.errors import EngineUnavailableError, JournalError

logger = logging.getLogger(__name__)

FIRST_RETRY, LAST_RETRY = 0.5, 8.0  # seconds; the wait doubles from the one to the other
TROUBLES = JournalError, EngineUnavailableError  # They are no fault of a request's, and may pass.


class Tasks:
    """A task that meets a full disk, or finds no engine, starts again from the journal, as it would after a restart."""

    def __init__(self, work: Callable[[int], Awaitable[None]]) -> None:
        self.troubles: dict[int, str] = {}  # why each task that waits to start again does so
        self.is_stopped = False
        self._work = work
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by the id of the object

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, object_id: int) -> None:
        if not self.is_stopped and object_id not in self._tasks:
            task = self._tasks[object_id] = asyncio.create_task(self._keep_going(object_id))
            task.add_done_callback(lambda _: self._forget(object_id))

    async def cancel(self, object_id: int) -> None:
        if task := self._tasks.get(object_id):
            task.cancel()
            await asyncio.wait([task])

    async def stop(self) -> None:
        """End all tasks for good. Their work stays in the journal."""
        self.is_stopped = True
        await asyncio.gather(*map(self.cancel, list(self._tasks)))

    def _forget(self, object_id: int) -> None:
        del self._tasks[object_id]
        self.troubles.pop(object_id, None)

    async def _keep_going(self, object_id: int) -> None:
        wait = FIRST_RETRY
        while True:
            try:
                await self._work(object_id)
                return
            except TROUBLES as error:
                self.troubles[object_id] = str(error)
            except Exception:
                logger.exception("work in the journal met an internal error, and will be tried again")
                self.troubles[object_id] = "internal error; the server's log has the cause"
            await asyncio.sleep(wait)
            wait = min(2 * wait, LAST_RETRY)
