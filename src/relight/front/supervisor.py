"""Keeps an engine serving: starts the children, watches them, and replaces what is lost."""

import dataclasses
import logging
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

from relight.core.errors import StartupError
from relight.core.grammar import Vocabulary
from relight.core.link import MAX_UNREAD_REPORTS, wait_for_any
from relight.core.messages import Activate, Activated, Event, Kept, Ready, Report, Start, heartbeat
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.backoff import Backoff
from relight.front.child import Child, Loss
from relight.front.dispatcher import Dispatcher

logger = logging.getLogger(__name__)

TICK = 0.1  # seconds between looks at the clock
TIMEOUT_BEFORE_START = 30  # for a frozen child, until the first engine has said what its device's default is
# Waiting requests fail after this many starts in a row that were refused, or that failed in any way.
MOST_REFUSED_STARTS, MOST_FAILED_STARTS = 3, 10


class Supervisor:
    """Once started, its thread alone touches the children, but for the dispatcher's sending to the serving engine."""

    def __init__(self, options: EngineOptions, dispatcher: Dispatcher, environment: dict[str, str]) -> None:
        self._options = options
        self._dispatcher = dispatcher
        self._environment = environment
        self._children: dict[str, Child] = {}  # by role
        self._kept: Kept | None = None
        self._ready: Ready | None = None
        self._serving = False
        self._wants_standby = bool(options.standby)
        self._backoffs = {"engine": Backoff(), "standby": Backoff()}
        self._failed_starts: list[Loss] = []
        self._recovery: Loss | None = None  # what the recovery under way is from
        self._history: dict[str, Any] = {"restarts": 0, "last_recovery": None}
        self._started: Future[Ready] = Future()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="relight-supervisor", daemon=True)
        # Importing torch takes them seconds, which pass while the front reads the checkpoint's folder.
        for role in ["engine", "standby"][: 1 + self._wants_standby]:
            self._children[role] = Child(self._environment)

    def start(self, spec: ModelSpec, vocabulary: Vocabulary | None) -> "Future[Ready]":
        """The result comes once the engine serves and its standby is warm. A first start gets no second try."""
        self._spec, self._vocabulary = spec, vocabulary
        self._thread.start()
        return self._started

    def status(self) -> dict[str, Any]:
        serving, host = self._serving, socket.gethostname()
        ready = {"engine": serving, "keeper": True}
        processes = [
            {"role": role, "pid": child.pid, "host": host, "rank": 0, "ready": ready.get(role, bool(child.ready))}
            for role, child in sorted(self._children.copy().items())
        ]
        return {"ready": serving, **self._history, "processes": processes}

    def close(self) -> None:
        self._closing = True
        self._dispatcher.fail("the engine has been closed", for_good=True)
        if not self._thread.ident:
            self._discard(*self._children)
        elif threading.current_thread() is not self._thread:  # the garbage collector may call this anywhere
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._fill_roles()
                children = self._children.copy()
                wait_for_any([c.link for c in children.values()], [c.lifeline for c in children.values()], TICK)
                for role, child in children.items():
                    if self._children.get(role) is child:
                        self._listen(role, child)
        except Exception as error:  # whatever ends this thread, nobody may be left waiting for it
            if self._started.done():
                logger.exception("the supervisor failed")
            else:
                self._started.set_exception(error)
            self._dispatcher.fail(f"the supervisor failed: {error!r}")
        finally:
            self._serving = False
            self._dispatcher.detach(None)
            self._discard(*self._children)

    @property
    def _timeout(self) -> float:
        step_timeout = self._ready.step_timeout if self._ready else self._options.step_timeout or TIMEOUT_BEFORE_START
        return step_timeout + heartbeat(step_timeout)

    def _fill_roles(self) -> None:
        children = self._children
        if "engine" not in children and "standby" in children:
            children["engine"] = children.pop("standby")
            if children["engine"].ready:
                children["engine"].send(Activate())
        if "engine" not in children:
            self._spawn("engine")
        # A standby is of no use while engines cannot start, and its start would slow a take-over.
        elif self._wants_standby and "standby" not in children and (self._serving or not self._started.done()):
            self._spawn("standby")
        for role, child in children.items():
            # The first engine decides whether there is a keeper, and the length limit that a standby must meet.
            if not child.briefed and (role == "engine" or self._kept or self._serving):
                child.send(Start(self._options, self._spec, self._kept, self._vocabulary))
                child.briefed = time.monotonic()
        if self._ready and self._serving and not self._started.done():
            standby = children.get("standby")
            if not self._wants_standby or (standby and standby.ready) or self._backoffs["standby"].failures:
                self._started.set_result(self._ready)

    def _spawn(self, role: str) -> None:
        if self._backoffs[role].over and self._backoffs["engine"].over:
            try:
                self._children[role] = Child(self._environment)
            except OSError as error:
                self._lose(role, Loss(f"cannot start a process: {error}"))

    def _listen(self, role: str, child: Child) -> None:
        """All reports that have come are applied at once: a front that lags then sends fewer chunks, and catches up."""
        reports: list[Report] = []
        while isinstance(news := child.news(role, None if role == "keeper" else self._timeout), Report):
            reports.append(news)
            if len(reports) == MAX_UNREAD_REPORTS:
                break
        if reports and role == "engine" and self._serving:
            self._dispatcher.apply(reports)
            if any(report.progress for report in reports):
                self._backoffs[role].reset()
        self._hear(role, child, news)

    def _hear(self, role: str, child: Child, news: Event | Loss | None) -> None:
        match news:
            case Loss():
                self._lose(role, news)
            case Kept():
                self._kept, self._children["keeper"] = news, self._children.pop(role)
                self._wants_standby = news.plan.standby
            case Ready():
                child.ready = news
                if role == "engine":
                    child.send(Activate())
                else:
                    self._backoffs[role].reset()
            case Activated(weights_intact=False):
                self._lose("keeper", Loss("the weights on the device are damaged"))
            case Activated() if child.ready:
                self._serve(child, child.ready)

    def _serve(self, engine: Child, ready: Ready) -> None:
        # Every later engine must be able to run what this one lets in, on the same device.
        settled: dict[str, Any] = {"device": ready.device, "dtype": ready.dtype, "max_model_len": ready.max_model_len}
        self._options, self._ready = dataclasses.replace(self._options, **settled), ready
        self._failed_starts.clear()
        self._dispatcher.attach(engine, ready)
        if loss := self._recovery:
            seconds, self._recovery = time.monotonic() - loss.noticed, None
            self._history["last_recovery"] = {"cause": loss.cause, "seconds": round(seconds, 3), "ended": time.time()}
            logger.warning("recovered in %.2f s after %s%s", seconds, loss.cause, loss.frames and f"\n{loss.frames}")
        self._serving = True

    def _lose(self, role: str, loss: Loss) -> None:
        if role == "standby":
            self._discard(role)
            self._backoffs[role].fail()
            logger.warning("lost the standby, and will start another: %s", loss.cause)
            return
        if not self._ready:
            if loss.frames:
                logger.error("the engine's traceback:\n%s", loss.frames)
            raise StartupError(loss.cause)
        if self._serving:
            self._serving, self._recovery = False, loss
            self._history["restarts"] += 1
            self._dispatcher.detach(loss if role == "engine" else None)
        else:
            self._fail_to_start(loss)
        self._backoffs["engine"].fail()
        # The fence: while the old engine may still be running, nobody else gets its cache.
        if role == "keeper" or not self._discard("engine"):
            self._discard(*self._children)
            self._kept = None

    def _fail_to_start(self, loss: Loss) -> None:
        self._failed_starts.append(loss)
        refusals = sum(not each.from_outside for each in self._failed_starts)
        if refusals < MOST_REFUSED_STARTS and len(self._failed_starts) < MOST_FAILED_STARTS:
            logger.warning("a new engine did not start, and another will be tried: %s", loss.cause)
        elif not self._dispatcher.failure:
            first = f" (the last one ended because {self._recovery.cause})" if self._recovery else ""
            logger.error("no engine can start%s, so requests fail until one does: %s", first, loss.cause)
            self._dispatcher.fail(f"no engine can start: {loss.cause}")

    def _discard(self, *roles: str) -> bool:
        children = [self._children.pop(role) for role in roles if role in self._children]
        for child in children:
            child.kill()
        return [child.close() for child in children].count(False) == 0
