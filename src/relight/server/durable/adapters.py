"""Remembers the adapters that were loaded at run time, since unfinished work may name them after a restart."""

import asyncio
import logging

from relight.core.errors import InvalidRequestError
from relight.core.lora import LoRARequest
from relight.front.adapters.registry import Adapters
from relight.front.journal.journal import Db
from relight.front.journal.values import read_meta, write_meta
from relight.server.durable.state import StateFolder, is_idle

logger = logging.getLogger(__name__)


def note(db: Db, name: str, path: str | None) -> None:
    """Note the path from which a name was loaded, or with None that it was unloaded."""
    paths = (read_meta(db, "adapters") or {}) | {name: path}
    write_meta(db, "adapters", {key: each for key, each in paths.items() if each})


async def restore(state: StateFolder, adapters: Adapters) -> None:
    """Load the remembered adapters if any work is unfinished, and otherwise forget them."""
    if not (journal := state.existing) or not (paths := await state.read(read_meta, "adapters")):
        return
    if await state.read(is_idle):
        await asyncio.wrap_future(journal.write(write_meta, "adapters", {}))
        return
    for name, path in paths.items():
        try:
            await asyncio.to_thread(adapters.load, LoRARequest(name, 1, path, load_inplace=True))
            state.restored_adapters.add(name)
            logger.info("loaded the adapter %r from %r again, for unfinished work", name, path)
        except InvalidRequestError as error:
            logger.error("%s. Unfinished work that names it fails", error)
