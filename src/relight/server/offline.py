"""A batch with no server around it, as `relight run-batch` runs one. Its journal holds that batch alone.

Work that was never delivered is kept from any other run. Once the output has been written, another run may take the
journal: it adds its own batch, and drops one of the two when it knows its model.
"""

import asyncio
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from relight.front.journal import identity
from relight.front.journal.identity import Identity
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import Stored, delete_object, derive_seed, select_objects, update_object
from relight.front.journal.values import read_meta, write_meta
from relight.server.durable import entries
from relight.server.durable.runner import Runner, Window
from relight.server.durable.state import StateFolder, server_identity
from relight.server.openai.batches import table
from relight.server.openai.batches.lines import read_pages
from relight.server.openai.batches.runs import BatchRun
from relight.server.openai.batches.table import BATCH, Batch
from relight.server.openai.files.table import read_content
from relight.server.openai.responses.tiered_store import ResponseStores
from relight.server.served import ServedModel

USE = "relight run-batch"


class OfflineBatch:
    """Call `read_input`, `bind` and `run`, in this order, then take the `results`, and `note_delivered`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        journal.read(identity.check_use, journal.path, USE).result()
        # Until a journal is bound to a model, nothing has been computed, and any input may replace what it has.
        self.is_bound = journal.read(identity.saved_identity).result() is not None
        self._is_delivered = bool(journal.read(read_meta, "delivered").result())
        self._input_digest = b""

    @property
    def batch(self) -> Batch:
        return self._journal.read(_the_batch).result().data

    def read_input(self, pieces: Iterable[bytes], max_line_bytes: int) -> None:
        """Copy the lines to the journal, or refuse them if it has undelivered work on others."""
        journal, summary, object_id = self._journal, hashlib.sha256(), None
        if self._is_delivered or not self.is_bound:
            object_id = journal.write(_add_batch, num_kept=int(self._is_delivered)).result()
        for page in read_pages(pieces, max_line_bytes):
            summary.update(b"".join(line.text + b"\n" for line in page))
            if object_id:
                journal.write(table.add_lines, object_id, page).result()
        self._input_digest = summary.digest()
        if object_id:
            journal.write(table.begin, object_id).result()
        elif journal.read(read_meta, "input").result() != self._input_digest:
            raise identity.refusal(journal.path, "another input file, with other prompts or other parameters")

    def bind(self, served: ServedModel) -> None:
        """Tie the journal to the model and the settings, or refuse it if it has undelivered work for others."""
        seed = served.llm.options.seed
        own = server_identity(served).with_settings(seed=seed)

        def write(db: Db) -> None:
            if self._is_delivered:
                _keep_one_batch(db, own, self._input_digest)
            identity.bind(db, self._journal.path, USE, own)
            write_meta(db, "input", self._input_digest)
            entries.count_deaths(db)
            stored = _the_batch(db)
            stored.data.seed = derive_seed(seed)
            update_object(db, stored.id, stored.data)

        self._journal.accept(write).result()
        self.is_bound = True

    async def run(self, served: ServedModel, max_samples: int | None, on_result: Callable[[], object]) -> None:
        """Run the lines that have no result, with at most `max_samples` at once."""
        stored = await asyncio.wrap_future(self._journal.read(_the_batch))
        # With no share of a disk, nothing is kept in this folder: a line's stored response lasts as long as the run.
        no_state = StateFolder(dataclasses.replace(served.options, state_dir=None, max_state_bytes=0), Path(), None)
        store = ResponseStores(served.options, no_state).of_key("")
        window = Window(max_samples) if max_samples else Window.filling(served)
        try:
            await BatchRun(self._journal, stored, served, store, None).run(Runner(), window, on_result)
        finally:
            if not served.llm.fatal_error:
                self._journal.write(entries.note_clean_end)

    def results(self) -> Iterator[bytes]:
        """Yield the output file's content, which has a result for each line, in their order."""
        return read_content(self._journal, self.batch.output.file)

    def note_delivered(self) -> None:
        """Let other runs take the journal. It does not wait: if the disk is full, they are only refused as before."""
        self._journal.write(write_meta, "delivered", True)


def _batches(db: Db) -> list[Stored[Batch]]:
    return list(select_objects(db, Batch, "kind = ? ORDER BY id", BATCH))


def _the_batch(db: Db) -> Stored[Batch]:
    [stored] = _batches(db)
    return stored


def _add_batch(db: Db, num_kept: int) -> int:
    """Add a batch after the first `num_kept`. Any other is from a run that ended before it had loaded its model."""
    for stored in _batches(db)[num_kept:]:
        _delete_batch(db, stored)
    write_meta(db, "use", USE)
    return table.add_batch(db, "", 0, one_file=True).id


def _keep_one_batch(db: Db, own: Identity, input_digest: bytes) -> None:
    """Keep the delivered batch if this run is the same, and otherwise the new one."""
    (delivered, new), saved = _batches(db), identity.saved_identity(db)
    assert saved
    if read_meta(db, "input") == input_digest and not identity.mismatch(saved, own):
        _delete_batch(db, new)
    else:
        _delete_batch(db, delivered)
        identity.save_identity(db, own)
        write_meta(db, "delivered", False)


def _delete_batch(db: Db, stored: Stored[Batch]) -> None:
    delete_object(db, stored.data.output.file)
    delete_object(db, stored.id)
