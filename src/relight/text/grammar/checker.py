"""Compiles each new grammar in a process of its own before any engine sees it.

A grammar is a program from a stranger: a long chain of rules overflows llguidance's stack, and a short regex can take
it minutes. Here either costs one child, and the request is refused.
"""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import msgspec

from relight.core.errors import EngineUnavailableError, InvalidRequestError, brief
from relight.core.grammar import Vocabulary
from relight.text.grammar.child import CheckerProcess, Verdict
from relight.text.grammar.source import Source

MAX_SOURCE_BYTES = 2**18
VERDICTS_KEPT = 128
MAX_YIELD = 30.0  # seconds for which the largest source lets small ones that come after it go first
CLOSED = "the engine has been closed"


@dataclass
class _Check:
    due: float  # the earliest goes first
    callers: dict[Future[str], str] = field(default_factory=dict)  # each with the parameter that a refusal names


class Checker:
    """Checks grammars in a child process, and keeps the latest verdicts. Several threads may use it.

    The child starts with the first grammar, and a thread runs for as long as any are waiting.
    """

    def __init__(self, vocabulary: Vocabulary, environment: dict[str, str]) -> None:
        self._vocabulary = vocabulary
        self._environment = environment
        self._lock = threading.RLock()  # the garbage collector may call `close` on a thread that holds it
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()  # by source; the least recently used first
        self._checks: dict[bytes, _Check] = {}  # by source, with the one that the child has
        self._child: CheckerProcess | None = None  # the thread's, while one runs
        self._has_thread = False
        self._closed = False

    def submit(self, source: Source, param: str) -> Future[str]:
        """Begin to check a source, without blocking. The future gives the grammar for a record.

        It raises InvalidRequestError for a refusal, and EngineUnavailableError if no check could be made. Its callbacks
        may run on the checker's thread. Cancel it when the grammar is no longer wanted.
        """
        future: Future[str] = Future()
        line = msgspec.json.encode(source)
        if len(line) > MAX_SOURCE_BYTES:
            message = f"{param} has {len(line)} bytes, over the limit of {MAX_SOURCE_BYTES}"
            future.set_exception(InvalidRequestError(message, param))
            return future
        with self._lock:
            if self._closed:
                _settle(future, param, CLOSED)
            elif line in self._verdicts:
                self._verdicts.move_to_end(line)
                _settle(future, param, self._verdicts[line])
            else:
                due = time.monotonic() + MAX_YIELD * len(line) / MAX_SOURCE_BYTES
                self._checks.setdefault(line, _Check(due)).callers[future] = param
                future.add_done_callback(functools.partial(self._withdraw, line))
                self._start_thread(future)
        return future

    def close(self) -> None:
        """End the child, and fail the futures that are pending."""
        with self._lock:
            self._closed = True
            checks, self._checks = self._checks, {}
            if not self._has_thread:
                self._end_child()
            elif child := self._child:
                child.process.kill()  # which wakes the thread, and that cleans up
        for check in checks.values():
            for future, param in check.callers.items():
                _settle(future, param, CLOSED)

    def _withdraw(self, line: bytes, future: Future[str]) -> None:
        """Forget a caller that is done, and drop a check that nobody waits for."""
        with self._lock:
            if check := self._checks.get(line):
                check.callers.pop(future, None)
                if not check.callers:
                    self._checks.pop(line, None)

    def _start_thread(self, future: Future[str]) -> None:
        if self._has_thread:
            return
        self._has_thread = True
        try:
            threading.Thread(target=self._work, name="relight-grammar-checker", daemon=True).start()
        except RuntimeError as error:
            self._has_thread = False
            future.set_exception(EngineUnavailableError(f"cannot check grammars now: {brief(error)}"))

    def _work(self) -> None:
        while line := self._next_source():
            self._check_one(line)

    def _next_source(self) -> bytes | None:
        """Choose the source to check next. If there is none, the thread has to end."""
        with self._lock:
            if checks := self._checks:
                return min(checks, key=lambda line: checks[line].due)
            self._has_thread = False
            if self._closed:
                self._end_child()
            return None

    def _check_one(self, line: bytes) -> None:
        outcome: Verdict | str
        try:
            outcome = self._ask(line)
        except Exception as error:  # such as no free descriptor or process; the next check tries again
            outcome = f"the process that checks grammars is not available: {brief(error)}"
        with self._lock:
            if isinstance(outcome, Verdict):
                self._verdicts[line] = outcome
                if len(self._verdicts) > VERDICTS_KEPT:
                    self._verdicts.popitem(last=False)
            check = self._checks.pop(line, None)
        for future, param in check.callers.items() if check else ():
            with contextlib.suppress(BaseException):  # a future catches only ordinary exceptions of its callbacks
                _settle(future, param, outcome)

    def _ask(self, line: bytes) -> Verdict:
        with contextlib.suppress(OSError):  # a child may have been killed or frozen from outside
            return self._ask_once(line)
        return self._ask_once(line)

    def _ask_once(self, line: bytes) -> Verdict:
        if self._child is None and not self._closed:
            self._child = CheckerProcess(msgspec.json.encode(self._vocabulary), self._environment)
        if self._child is None or self._closed:  # `close` may have come while the child started
            raise EngineUnavailableError(CLOSED)
        try:
            return self._child.ask(line)
        except Exception:
            if why := self._end_child():
                return Verdict(problem=why)
            raise

    def _end_child(self) -> str | None:
        child, self._child = self._child, None
        return child.end() if child else None


def _settle(future: Future[str], param: str, outcome: Verdict | str) -> None:
    """Give a caller a verdict, or the reason why there is none."""
    with contextlib.suppress(InvalidStateError):  # it has just been cancelled
        if isinstance(outcome, str):
            future.set_exception(EngineUnavailableError(outcome))
        elif outcome.problem:
            future.set_exception(InvalidRequestError(f"{param} cannot be enforced: {outcome.problem}", param))
        else:
            future.set_result(outcome.grammar)
