"""The errors that a user can meet. Each message says what was wrong and what to do."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class RelightError(Exception):
    """An error whose message is the whole story: the command line prints it without a traceback."""


class StartupError(RelightError, ValueError):
    """The options, the checkpoint or the machine do not allow a start."""


class ShortageError(StartupError):
    """The machine lacks memory or another resource. It may have it later, so a recovery waits for that."""


class InvalidRequestError(RelightError, ValueError):
    """A request was refused, and nothing of it ran; or its own grammar came to a dead end."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(RelightError, RuntimeError):
    """An accepted request could not be finished."""

    # From a call of `LLM` with many prompts: the outputs that were finished, and the indices of the other prompts.
    outputs: Sequence[Any] = ()
    unfinished: Sequence[int] = ()


class EngineUnavailableError(EngineError):
    """No engine is running."""


class JournalError(RelightError, RuntimeError):
    """A journal cannot be read or written now, as when its disk is full or it is damaged."""


class JournalFullError(JournalError):
    """The disk, or the share of it that a journal may take, has no room."""


class JournalRefusedError(JournalError):
    """A journal is intact, but not this program's to use: it is for other work, of a later release, or in use."""


@contextlib.contextmanager
def concerning_the_draft(name: str | None) -> Iterator[None]:
    """Name the draft model in a `StartupError` raised within, since the shared loading code says only "the model"."""
    try:
        yield
    except StartupError as error:
        drafter = "the model's MTP head" if name == "mtp" else f"the draft model {name!r}"
        raise type(error)(f"cannot use {drafter}: {error}") from None


def of_entry(error: InvalidRequestError, name: str, index: int, count: int) -> InvalidRequestError:
    """Return a refusal with the number of the entry that it is about, if there are several."""
    return InvalidRequestError(f"{name} {index}: {error}" if count > 1 else str(error), error.param, error.code)


def brief(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting inside one of Relight's."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
