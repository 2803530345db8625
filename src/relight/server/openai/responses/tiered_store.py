"""Stores each API key's responses in two tiers: in memory, and behind that in the journal."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from relight.core.errors import JournalError
from relight.front.journal.journal import Db
from relight.server.access import KEY_DIGEST
from relight.server.durable import owned
from relight.server.durable.state import StateFolder
from relight.server.field_rules import notices
from relight.server.openai.responses import journal_store
from relight.server.openai.responses.memory_store import MemoryStore, StoredResponse
from relight.server.options import ServerOptions

T = TypeVar("T")

DISK_PATIENCE = 5  # seconds for which a finished reply waits to be written


class TieredStore:
    """Stores one API key's responses. It may wait for the disk, so the event loop calls only its async methods."""

    def __init__(self, memory: MemoryStore, state: StateFolder, key_digest: str) -> None:
        self.is_on = memory.max_bytes > 0
        self.journals_all = state.is_explicit  # otherwise the journal has only background responses
        self.new_id = memory.new_id
        self._memory = memory
        self._state = state
        self._key_digest = key_digest

    def put(self, response_id: str, response: StoredResponse, output_ids: list[str]) -> bool:
        """Store an ordinary response, and return whether it is stored. No fault of the journal's fails its request."""
        is_stored = self._memory.put(response_id, response, output_ids)
        try:
            if self.journals_all and (journal := self._state.existing):
                writing = journal.accept(
                    journal_store.put, response_id, self._owner, self._state.share, response, output_ids
                )
                writing.result(DISK_PATIENCE)
                return True
        except (JournalError, TimeoutError) as error:
            notices.warn(f"a stored response will not outlive a restart, because of a {type(error).__name__}")
        return is_stored

    def get(self, response_id: str) -> StoredResponse:
        return self._look_up(self._memory.get, journal_store.get, response_id)

    def output_item(self, item_id: str) -> bytes:
        return self._look_up(self._memory.output_item, journal_store.output_item, item_id)

    def delete(self, response_id: str) -> None:
        journal = self._state.existing if self.journals_all or response_id not in self._memory else None
        was_on_disk = journal and journal.accept(journal_store.delete, self._owner, response_id).result()
        try:
            self._memory.delete(response_id)
        except HTTPException:
            if not was_on_disk:
                raise

    async def find_background(self, response_id: str) -> int | None:
        """Return a background response's id in the journal, or None if this key has none of that name."""
        if response_id in self._memory:
            return None
        found = await self._state.read(
            owned.find_owned, journal_store.Row, journal_store.BACKGROUND, self._owner, response_id
        )
        return found.id if found else None

    @property
    def _owner(self) -> str:
        return self._state.owner(self._key_digest)

    def _look_up(self, in_memory: Callable[[str], T], on_disk: Callable[[Db, str, str], T | None], name: str) -> T:
        try:
            return in_memory(name)
        except HTTPException:
            journal = self._state.existing
            found = journal.read(on_disk, self._owner, name).result() if journal else None
            if found is None:
                raise
            return found


class ResponseStores:
    """Gives each API key a store with an equal share of the memory, so that no key can read or evict another's."""

    def __init__(self, options: ServerOptions, state: StateFolder) -> None:
        self._share = options.share_per_key(options.response_store_bytes)
        self._state = state
        self._stores: dict[str, TieredStore] = {}

    def of_key(self, key_digest: str) -> TieredStore:
        """Return a key's store. Only the event loop calls this."""
        if key_digest not in self._stores:
            self._stores[key_digest] = TieredStore(MemoryStore(self._share), self._state, key_digest)
        return self._stores[key_digest]


async def _store(request: Request) -> TieredStore:
    store: TieredStore = request.app.state.response_stores.of_key(request.scope.get(KEY_DIGEST, ""))
    return store


Store = Annotated[TieredStore, Depends(_store)]
