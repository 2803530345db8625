"""Keeps one replica's engine serving: starts the children, watches them, and replaces those that fail."""

import dataclasses
import threading
import time
from concurrent.futures import Future
from typing import Any

import zmq
from msgspec.structs import replace

from relight.core import logs
from relight.core.clock import RunningClock
from relight.core.errors import StartupError, brief
from relight.core.grammar import Vocabulary
from relight.core.messages import Activate, Activated, Kept, Ready, Report, Start, heartbeat
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.shortages import is_shortage
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.launch import Launcher
from relight.front.launch.failure import Failure
from relight.front.supervise.backoff import Backoff
from relight.front.supervise.crashes import MAX_CRASHES, Crash
from relight.front.supervise.group import Answer, RankGroup, wait_for_children
from relight.front.supervise.own_errors import OwnErrors
from relight.front.supervise.starts import FailedStarts
from relight.front.supervise.watchdog import ProgressWatchdog

logger = logs.supervisor_logger(__name__)

TICK = 0.1  # seconds between looks at the children
TAKE_OVER_PATIENCE = 3  # seconds for which records wait for their cache, before other replicas compute them again
TIMEOUT_BEFORE_START = 30  # for a frozen child, until the first engine has said what its device's default is


class Supervisor:
    """Once started, only its thread touches the children, except that the dispatcher sends to the serving engine.

    No exception ends that thread. One that is raised in dealing with a group is that group's failure, and any other
    is retried. It ends when it is closed, when the first start fails, or when the front is beyond repair.
    """

    def __init__(self, options: EngineOptions, dispatcher: Dispatcher, launcher: Launcher, replica: int = 0) -> None:
        self._role, self._options = options.replicas[replica]
        self._dispatcher = dispatcher
        self._launcher = launcher
        self._replica = replica
        kind = f" ({self._role})" if options.is_split else ""
        self._label = f"replica {replica}{kind}: " if len(options.replicas) > 1 else ""
        self._clock = RunningClock()
        self._errors = OwnErrors(self._clock, self._label)
        self._groups: dict[str, RankGroup] = {}  # by role
        self._kept: list[Kept] | None = None  # by rank
        self._failed_tokens = 0  # the size of the step for which the last engine had no memory
        self._distrusts_cache = False  # whether an engine has taken the cache over, and has not been seen to work
        self._records_wait_until: float | None = None
        self._ready: Ready | None = None
        self._attached = False  # The dispatcher may hold an engine, also if `attach` or `detach` has raised.
        self._serving = False
        self._wants_standby = bool(options.standby)
        self._notices: list[str] = []
        self._backoffs = {"engine": Backoff(), "standby": Backoff()}
        self._failed_starts = FailedStarts(self._clock)
        self._gave_up = False
        self._progress = ProgressWatchdog(self._clock)
        self._recovering_from: Failure | None = None
        self._history: dict[str, Any] = {"restarts": 0, "last_recovery": None, "recoveries": [], "crashes": []}
        self._started: Future[Ready] = Future()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name=logs.SUPERVISOR_THREAD, daemon=True)
        logs.start()
        # The children take seconds to import torch, which pass while the front reads the checkpoint's folder.
        try:
            for role in ["engine", "standby"] if self._wants_standby else ["engine"]:
                if failure := self._launch(role):
                    raise StartupError(failure.cause)
        except BaseException:
            self._discard(*self._groups)
            raise

    def start(self, options: EngineOptions, spec: ModelSpec, vocabulary: Vocabulary | None) -> "Future[Ready]":
        """Start the thread. The result comes once the engine serves and its standby is warm.

        A first start that fails gets no second try.
        """
        self._options, self._spec, self._vocabulary = options.replicas[self._replica].options, spec, vocabulary
        self._thread.start()
        return self._started

    def status(self) -> dict[str, Any]:
        serving = self._serving
        ready = {"engine": serving, "keeper": True}
        processes = [
            {
                "role": self._role if role == "engine" else role,
                "pid": child.pid,
                "host": child.host,
                "rank": rank,
                "replica": self._replica,
                "ready": ready.get(role, bool(group.ready)),
            }
            for role, group in sorted(self._groups.copy().items())
            for rank, child in enumerate(group.children)
            if child.pid
        ]
        is_invariant = bool(self._ready and self._ready.batch_invariant)
        return {"ready": serving, "batch_invariant": is_invariant, **self._history, "processes": processes}

    def close(self) -> None:
        self._closing = True
        if not self._thread.ident:
            self._discard(*self._groups)
        elif threading.current_thread() is not self._thread:  # The garbage collector may call this in any thread.
            self._thread.join()

    def _run(self) -> None:
        while not (self._closing or self._errors.fatal):
            with self._errors.survive("starting its children"):
                self._fill_roles()
            self._wait()
            for role, group in self._groups.copy().items():
                if self._groups.get(role) is group and not self._closing:
                    with self._errors.survive(f"replacing the {role}"):
                        self._attend(role, group)
        self._serving = False
        if reason := self._errors.fatal:
            logger.critical("%sthe front is beyond repair: %s", self._label, reason)
            with self._errors.survive("failing the requests"):
                self._dispatcher.fail_fatally(f"the front is beyond repair: {reason}")
        if not self._started.done():
            self._started.set_exception(StartupError(reason or "the engine has been closed"))
        self._detach(None)
        self._discard(*self._groups)

    def _wait(self) -> None:
        """Wait at most a tick for a child to send, print or end. If that fails, a plain sleep serves, but slower."""
        with self._errors.survive("waiting for its children"):
            self._clock.now()  # The clock counts only the time in which it is read.
            wait_for_children([child for group in self._groups.values() for child in group.children], TICK)
            return
        time.sleep(TICK)

    @property
    def _timeout(self) -> float:
        """The seconds for which a child may be silent."""
        step_timeout = self._ready.step_timeout if self._ready else self._options.step_timeout or TIMEOUT_BEFORE_START
        return step_timeout + heartbeat(step_timeout)

    def _fill_roles(self) -> None:
        """Promote the standby if there is no engine, and launch what is missing."""
        groups = self._groups
        if self._attached and not self._serving and not self._detach(None):
            return
        if self._records_wait_until and self._clock.now() > self._records_wait_until:
            self._dispatcher.stop_waiting(self._replica)
            self._records_wait_until = None
        if "engine" not in groups and "standby" in groups:
            groups["engine"] = groups.pop("standby")
        if "engine" not in groups:
            self._launch_after_backoff("engine")
        # A standby is of no use while engines cannot start, and its start would slow a take-over.
        elif self._wants_standby and "standby" not in groups and (self._serving or not self._started.done()):
            self._launch_after_backoff("standby")
        for role, group in groups.copy().items():
            try:
                self._send_next_command(role, group)
            except BaseException as error:
                self._handle_failure(role, self._errors.note(error, f"sending to the {role}"))
                return
        if self._ready and self._serving and not self._started.done():
            standby = groups.get("standby")
            if not self._wants_standby or (standby and standby.ready) or self._backoffs["standby"].failures:
                self._started.set_result(replace(self._ready, notices=self._notices + self._ready.notices))

    def _send_next_command(self, role: str, group: RankGroup) -> None:
        """Tell a new group what to start, and a warm engine that it may serve."""
        # The first engine decides whether there is a keeper, and the length limit that a standby must meet.
        if group.started_at is None and (role == "engine" or self._kept or self._serving):
            group.send_start(Start(self._options, self._spec, vocabulary=self._vocabulary), self._kept)
        elif role == "engine" and group.ready and not group.is_activated:
            takes_over = self._recovering_from is not None
            group.activate(Activate(self._failed_tokens, empties_cache=self._distrusts_cache, takes_over=takes_over))
            self._distrusts_cache = bool(self._kept and self._recovering_from)

    def _launch_after_backoff(self, role: str) -> None:
        if not (self._backoffs[role].over and self._backoffs["engine"].over):
            return
        try:
            failure = self._launch(role)
        except BaseException as error:
            failure = self._errors.note(error, f"launching the {role}")
        if failure:
            self._handle_failure(role, failure)

    def _launch(self, role: str) -> Failure | None:
        """Launch a group in this role, and return why that failed if the machine or the cluster is the reason."""
        try:
            if children := self._launcher.launch(self._replica):
                self._groups[role] = RankGroup(children, self._clock)
        except Exception as error:
            shortage = is_shortage(error)
            if not (shortage or isinstance(error, StartupError | OSError | zmq.ZMQError)):
                raise
            return Failure(f"cannot start a process: {brief(error)}", shortage=shortage)
        return None

    def _attend(self, role: str, group: RankGroup) -> None:
        """Act on what a group has sent, and replace the group if it has failed or if acting on that raises."""
        try:
            reports, event = group.poll(role, None if role == "keeper" else self._timeout)
            if role == "engine" and self._serving:
                stall = self._apply(reports)
                event = event or stall
            if event and not isinstance(event, Failure):
                self._handle_answer(role, group, event)
        except BaseException as error:
            event = self._errors.note(error, f"listening to the {role}")
        if isinstance(event, Failure):
            self._handle_failure(role, event)

    def _apply(self, reports: list[Report]) -> Failure | None:
        """Give the dispatcher the serving engine's reports, and return a failure if it has stopped advancing.

        All reports that have come are applied at once, so a front that lags sends fewer chunks and catches up.
        """
        if reports:
            self._dispatcher.apply(reports, self._replica)
        has_work = self._dispatcher.has_work(self._replica)
        has_tokens = any(report.progress for report in reports)
        if has_tokens:
            self._backoffs["engine"].reset()
        if has_tokens or (reports and not has_work):
            self._errors.note_success()
            self._distrusts_cache = False
        return self._progress.check(reports, has_work, self._timeout)

    def _handle_answer(self, role: str, group: RankGroup, answer: Answer) -> None:
        match answer:
            case [Kept(plan=plan), *_]:
                self._kept, self._groups["keeper"] = answer, self._groups.pop(role)
                self._wants_standby = plan.standby
            case Ready() if role == "standby":
                self._backoffs[role].reset()
            case Activated(weights_intact=False):
                self._handle_failure("keeper", Failure("the weights on the device are damaged"))
            case Activated(kept_tokens=kept_tokens) if group.ready:
                self._serve(group, group.ready, kept_tokens)

    def _serve(self, engine: RankGroup, ready: Ready, kept_tokens: int) -> None:
        """Hand an activated engine to the dispatcher, which ends a recovery."""
        self._attached = True
        self._dispatcher.attach(engine, ready, self._replica, has_cache=kept_tokens > 0)
        self._records_wait_until = None
        # Every later engine must be able to run what this one lets in, on the same device.
        settled: dict[str, Any] = {"device": ready.device, "dtype": ready.dtype, "max_model_len": ready.max_model_len}
        self._options, self._ready = dataclasses.replace(self._options, **settled), ready
        self._failed_starts, self._gave_up = FailedStarts(self._clock), False
        self._progress = ProgressWatchdog(self._clock)
        self._failed_tokens = 0
        if failure := self._recovering_from:
            self._recovering_from = None
            seconds = time.monotonic() - failure.noticed
            recovery = {"cause": failure.cause, "seconds": round(seconds, 3), "ended": time.time()}
            self._history["last_recovery"] = recovery = recovery | {"kept_tokens": kept_tokens}
            self._history["recoveries"] = [*self._history["recoveries"], recovery][-MAX_CRASHES:]
            logger.warning("%srecovered in %.2f s after %s", self._label, seconds, failure.cause)
        self._serving = True

    def _handle_failure(self, role: str, failure: Failure) -> None:
        """Report a group's failure, and end the group and all that depends on it."""
        if failure.cannot_share and self._options.standby and not self._ready:
            self._start_without_standby(failure.cause)
            return
        try:
            if role == "standby":
                stack = _on_new_line(self._collect_stacks(role, failure))
                logger.warning("%slost the standby, and will start another: %s%s", self._label, failure.cause, stack)
            elif self._serving:
                self._handle_crash(role, failure)
            else:
                self._handle_failed_start(role, failure)
        finally:
            self._backoffs["standby" if role == "standby" else "engine"].fail()
            if role == "standby":
                self._discard(role)
            # This is the fence: while the old engine may still be running, nobody else gets its cache.
            elif role == "keeper" or not self._discard("engine"):
                self._discard(*self._groups)
                self._kept = None

    def _start_without_standby(self, cause: str) -> None:
        """Begin the first start again, with an engine that owns its memory and so needs no keeper."""
        self._discard(*self._groups)
        self._kept, self._wants_standby = None, False
        self._options = dataclasses.replace(self._options, standby=False)
        self._notices.append(f"there is no standby, because {cause}; a recovery will take as long as a start")

    def _handle_crash(self, role: str, failure: Failure) -> None:
        """Take the serving engine from the dispatcher, and record why."""
        self._serving, self._recovering_from = False, failure
        self._history["restarts"] += 1
        self._failed_tokens = failure.failed_tokens
        request_ids: list[str] = []
        with self._errors.survive("listing the requests in flight"):
            request_ids = self._dispatcher.note_interruption(failure, self._replica)
        # A step that was too large is no request's fault, unless it cannot be made smaller.
        may_blame_a_request = role == "engine" and failure.failed_tokens <= 1 and not failure.in_front
        standby = self._groups.get("standby")
        cache_stays = role == "engine" and bool(self._kept and standby and standby.ready) and not self._distrusts_cache
        self._records_wait_until = self._clock.now() + TAKE_OVER_PATIENCE if cache_stays else None
        if self._detach(failure if may_blame_a_request else None, records_wait=cache_stays) and cache_stays and standby:
            with self._errors.survive("sending prompts to the standby"):
                self._dispatcher.expect(standby, self._replica)
        failure = dataclasses.replace(failure, stack=self._collect_stacks(role, failure))
        crash = Crash.of(failure, self._groups[role].children[failure.rank], self._replica, request_ids)
        self._history["crashes"] = [*self._history["crashes"], crash.status()][-MAX_CRASHES:]
        logger.error("%s%s", self._label, crash)

    def _handle_failed_start(self, role: str, failure: Failure) -> None:
        stack = _on_new_line(self._collect_stacks(role, failure))
        if not self._started.done():  # An engine may have served already, while the first standby was warming up.
            if stack:
                logger.error("%sthe engine's traceback:%s", self._label, stack)
            self._closing = True
            self._started.set_exception(StartupError(failure.cause))
            return
        self._failed_starts.add(failure)
        if not self._failed_starts.exhausted:
            message = "%sa new engine did not start, and another will be tried: %s%s"
            logger.warning(message, self._label, failure.cause, stack)
        elif not self._gave_up:
            first = f" (the last one ended because {self._recovering_from.cause})" if self._recovering_from else ""
            effect = "it takes no requests" if self._label else "requests fail"
            logger.error("%sno engine can start%s, so %s until one does: %s", self._label, first, effect, failure.cause)
            self._dispatcher.give_up(f"no engine can start: {failure.cause}", self._replica)
            self._gave_up = True

    def _collect_stacks(self, role: str, failure: Failure) -> str:
        with self._errors.survive(f"asking the {role} for its stack"):
            if role in self._groups:
                return self._groups[role].collect_stacks(failure)
        return failure.stack

    def _detach(self, crash: Failure | None, *, records_wait: bool = False) -> bool:
        """Take the engine from the dispatcher, and say whether that worked. If not, `_fill_roles` tries again."""
        with self._errors.survive("detaching the engine"):
            self._dispatcher.detach(crash, self._replica, records_wait=records_wait)
            self._attached = False
        return not self._attached

    def _discard(self, *roles: str) -> bool:
        """Kill the groups in these roles, and say whether all are really gone."""
        groups = [self._groups.pop(role) for role in roles if role in self._groups]
        for group in groups:
            with self._errors.survive("killing a child"):
                group.kill()
        num_gone = 0
        for group in groups:
            with self._errors.survive("closing a child"):
                num_gone += group.close()
        return num_gone == len(groups)


def _on_new_line(text: str) -> str:
    return f"\n{text}" if text else ""
