"""A server's state folder. Its journal is opened if it exists, and otherwise made when work is first to be kept."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Concatenate, ParamSpec, Self, TypeVar

from fastapi import Depends, Request

from relight.core.errors import InvalidRequestError, JournalError, JournalRefusedError
from relight.front.journal import identity
from relight.front.journal.file import explaining
from relight.front.journal.identity import Identity
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import derive_seed
from relight.front.journal.values import read_meta, write_meta
from relight.server.durable import entries
from relight.server.options import REPLY_OPTIONS, ServerOptions
from relight.server.served import ServedModel

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

USE = "relight serve"
JOURNAL_NAME = "journal.sqlite"
PRIVATE_FOLDER = 0o700
RETENTION = 30 * 24 * 3600  # seconds for which what is finished is kept


def default_folder(name: str, suffix: object) -> Path:
    """Choose a folder under XDG's for state. Its name shows the end of `name`, and differs with all of it."""
    given = Path(os.environ.get("XDG_STATE_HOME", ""))
    home = given if given.is_absolute() else Path(os.path.expanduser("~/.local/state"))
    name = os.path.abspath(os.path.expanduser(name)) if os.path.exists(os.path.expanduser(name)) else name
    shown = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[:64]
    return home / "relight" / f"{shown}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}-{suffix}"


def make_private(folder: Path) -> None:
    with explaining(folder / JOURNAL_NAME):
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)


def server_identity(served: ServedModel) -> Identity:
    """Describe a server as it has started, and so without the adapters that it has loaded since."""
    settings = {name: getattr(served.options, name) for name in REPLY_OPTIONS}
    adapters = served.llm.adapters
    for name, lora in (adapters.named_at_start | {served.names[0]: adapters.default}).items():
        if lora:
            settings[f"the adapter {name!r}"] = identity.digest(lora.adapter.hash.hex())
    return served.llm.identity.with_settings(served_model_name=sorted(served.names), **settings)


def is_idle(db: Db) -> bool:
    """Say whether a journal has no unfinished work."""
    return not db.execute("SELECT 1 FROM objects WHERE NOT is_finished AND kind != 'file'").fetchone()


class StateFolder:
    """Whatever is wrong with the journal later fails only the requests that need it."""

    def __init__(self, options: ServerOptions, default: Path, seed: int | None) -> None:
        """Open the journal, before the model is loaded. `seed` is the server's, if it was given one."""
        self.is_explicit = options.state_dir is not None
        self.folder = Path(options.state_dir).expanduser() if options.state_dir else default
        self.share = options.share_per_key(options.max_state_bytes)
        self.counts_as_death = False  # whether the server is ending by a fault, for which a request may be to blame
        self.restored_adapters: set[str] = set()  # the names that unfinished work has brought back
        self._key_digests = [hashlib.sha256(key.encode()).hexdigest() for key in options.api_key or ()]
        self._seed = seed
        self._describe: Callable[[], Identity] | None = None
        self._journal: Journal | None = None
        self._secret = b""
        self._failure: JournalError | None = None  # why the journal that is there cannot be used in this run
        self._creating = threading.Lock()
        if self.share and (self.is_explicit or os.path.exists(self.folder / JOURNAL_NAME)):
            self._at_the_start(self._open)

    def bind(self, describe: Callable[[], Identity]) -> None:
        """Check the journal against the model, once that is loaded."""
        self._describe = describe
        if self._journal:
            self._at_the_start(self._check_identity)

    @property
    def existing(self) -> Journal | None:
        """The journal, or None if nothing was ever kept."""
        if self._failure:
            raise JournalError(str(self._failure))
        return self._journal if self._secret else None

    async def create(self) -> Journal:
        """Return the journal, and make it if there is none."""
        if not self.share:
            raise InvalidRequestError("this server keeps no files and no background work: --max-state-bytes is 0")
        return self.existing or await asyncio.to_thread(self._create)

    async def read(self, run: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Read from the journal. Return None if there is none."""
        journal = self.existing
        return await asyncio.wrap_future(journal.read(run, *args, **kwargs)) if journal else None

    def owner(self, key_digest: str) -> str:
        """Name an API key in the journal. The name is salted, so it is of no use anywhere else."""
        return key_digest and self.derive_id(key_digest)

    def key_digest(self, owner: str) -> str:
        """Find the key of an owner. The work of a key that has been withdrawn goes on, apart from all others'."""
        return next((each for each in self._key_digests if self.owner(each) == owner), owner)

    def derive_id(self, name: str) -> str:
        """Make 48 hex digits that nobody can guess, and that are the same for this name after a restart."""
        return hmac.digest(self._secret, name.encode(), "sha256")[:24].hex()

    def next_seed(self, db: Db, kind: str) -> int:
        """Draw the seed of a new batch or response. With `--seed`, it depends only on how many came before it."""
        count = read_meta(db, f"{kind} count") or 0
        write_meta(db, f"{kind} count", count + 1)
        return secrets.randbits(64) if self._seed is None else derive_seed(self._seed, kind, count)

    def close(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            if self._secret and not self.counts_as_death:
                journal.write(entries.note_clean_end)
            journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _at_the_start(self, step: Callable[[], None]) -> None:
        """Take a step of the start. Only a folder that was named, and is not this server's to use, stops the start."""
        try:
            step()
        except JournalError as error:
            self.close()
            if self.is_explicit and isinstance(error, JournalRefusedError):
                raise
            if self.is_explicit and not os.access(self.folder, os.W_OK | os.X_OK):
                raise
            logger.error("%s. Files, batches and background responses are refused until a restart", error)
            self._failure = error

    def _create(self) -> Journal:
        with self._creating, contextlib.ExitStack() as on_error:
            if not self._secret:
                on_error.callback(self.close)
                self._open()
                self._check_identity()
                on_error.pop_all()
        assert self._journal
        return self._journal

    def _open(self) -> None:
        make_private(self.folder)
        self._journal = journal = Journal(self.folder / JOURNAL_NAME)
        journal.read(identity.check_use, journal.path, USE).result()

    def _check_identity(self) -> None:
        assert self._journal
        assert self._describe
        journal, own = self._journal, self._describe()
        self._secret = journal.accept(self._bind, journal.path, own).result()
        journal.write(entries.count_deaths)  # On a full disk this fails, and what is there can still be read.
        logger.info("work that outlives the server is kept in %s", self.folder)

    def _bind(self, db: Db, path: Path, own: Identity) -> bytes:
        """Bind the journal, and return its secret. With no unfinished work, it takes other settings."""
        saved = identity.saved_identity(db)
        # The default folder is named after the model's path, where new weights may lie by now.
        if saved and saved != own and is_idle(db) and (saved.model == own.model or not self.is_explicit):
            identity.save_identity(db, own)
        identity.bind(db, path, USE, own)
        if read_meta(db, "secret") is None:
            write_meta(db, "secret", secrets.token_bytes(32))
        secret: bytes = read_meta(db, "secret")
        return secret


async def _state(request: Request) -> StateFolder:
    state: StateFolder = request.app.state.folder
    return state


State = Annotated[StateFolder, Depends(_state)]
