"""The ranks of one engine, standby or keeper. They start, answer and fail as one."""

import contextlib
import dataclasses
import threading
import time

from msgspec.structs import replace

from relight.core.clock import RunningClock
from relight.core.link import wait_for_any
from relight.core.messages import START_TIMEOUT, Activate, Activated, Command, Failed, Kept, Post, Ready, Report, Start
from relight.core.sockets import new_secret
from relight.front.launch.child import Child
from relight.front.launch.failure import Failure, failure_from_freeze
from relight.front.supervise.crashes import redact
from relight.front.supervise.watchdog import SilenceWatchdog

CAUSE_TIMEOUT = 3  # seconds to wait for the failure that explains a secondary one
LISTEN_SECONDS = 0.02  # for one rank at a time, so that tokens move on even if reports come faster than they are read

Answer = list[Kept] | Ready | Activated


class RankGroup:
    def __init__(self, children: list[Child], clock: RunningClock) -> None:
        self.children = children  # by rank
        self.started_at: float | None = None  # when it was told what to start
        self.ready: Ready | None = None
        self.is_activated = False
        self._clock = clock
        self._watchdogs = [SilenceWatchdog(child, clock) for child in children]
        self._answers: dict[int, Kept | Ready | Activated] = {}
        self._failures: dict[int, Failure] = {}
        self._reports: list[Report] = []
        self._send_lock = threading.RLock()
        self._closed = False

    def send_start(self, start: Start, kept: list[Kept] | None) -> None:
        """Send `start` to all ranks, or to none if one is not ready for it, so that no `Post` can overtake it."""
        answers = [child.can_take(start) for child in self.children]  # Asking has a remote child look for its folders.
        if not all(answers):
            return
        secret = new_secret()
        for rank, child in enumerate(self.children):
            seat = replace(child.seat, secret=secret)
            child.link.send(replace(start, kept=kept[rank] if kept else None, seat=seat))
        self.started_at = self._clock.now()

    def send(self, command: Command) -> None:
        """Send a command to rank 0. Any thread may call this, even after `close`."""
        with self._send_lock:
            if not self._closed:
                self.children[0].link.send(command)

    def activate(self, command: Activate) -> None:
        """Tell all ranks that they may serve."""
        self.is_activated = True
        for child in self.children:
            child.link.send(command)

    def poll(self, role: str, timeout: float | None) -> tuple[list[Report], Answer | Failure | None]:
        """Return rank 0's new reports, and what all ranks have answered or why they have failed.

        A rank that is silent for `timeout` seconds has failed too.
        """
        self._listen(role, timeout)
        event: Answer | Failure | None = None
        if self._failures:
            event = self._find_cause(role, timeout)
        elif len(self._answers) == len(self.children):
            event = self._combine_answers(role)
        elif timeout and self._start_is_overdue():
            event = Failure(f"the {role} did not start in {START_TIMEOUT} s", hung=True)
        reports, self._reports = self._reports, []
        return reports, event

    def collect_stacks(self, failure: Failure) -> str:
        """Return the stacks that show where the group stood at `failure`.

        A crash has left its stack already. After a hang, any rank may be the one that the others wait for, so each is
        asked for its stack, which ends it.
        """
        if not (failure.hung or failure.secondary):
            return failure.stack
        stacks = {rank: each.stack for rank, each in self._failures.items() if each.stack}
        asked = {rank: child for rank, child in enumerate(self.children) if rank not in stacks}
        for child in asked.values():
            child.request_stack()
        stacks |= {rank: child.wait_for_stack() for rank, child in asked.items()}
        if len(self.children) == 1:
            return stacks[0]
        found = [(rank, stack) for rank, stack in sorted(stacks.items()) if stack]
        return "\n".join(f"rank {rank}, pid {self.children[rank].pid}:\n{stack}" for rank, stack in found)

    def kill(self) -> None:
        for child in self.children:
            child.kill()

    def close(self) -> bool:
        """Kill all ranks, and say whether all are really gone."""
        with self._send_lock:
            self._closed = True
        gone: list[bool] = []
        with contextlib.ExitStack() as closing:  # It closes the other ranks even if one raises.
            for child in self.children:
                closing.callback(lambda each: gone.append(each.close()), child)
            self.kill()
        return all(gone)

    def _name(self, role: str, rank: int) -> str:
        return f"rank {rank} of the {role}" if len(self.children) > 1 else f"the {role}"

    def _start_is_overdue(self) -> bool:
        return self.started_at is not None and not self.ready and self._clock.now() - self.started_at > START_TIMEOUT

    def _listen(self, role: str, timeout: float | None) -> None:
        for rank in range(len(self.children)):
            if rank in self._failures:
                continue
            if failure := self._listen_to(rank, self._name(role, rank), timeout):
                self._failures[rank] = dataclasses.replace(failure, rank=rank)

    def _listen_to(self, rank: int, name: str, timeout: float | None) -> Failure | None:
        """Take in the messages that one rank has sent, and return its failure if it has one."""
        child, watchdog = self.children[rank], self._watchdogs[rank]
        child.relay_output()
        deadline = time.monotonic() + LISTEN_SECONDS
        while True:
            match event := child.poll(name):
                case None:
                    return watchdog.check(name, timeout, starting=not self.ready) if timeout else None
                case Failure():
                    return event
                case Failed():
                    return self._failure_from_message(event, rank)
                case Post():
                    for other in self.children:
                        if other is not child:
                            other.link.send(event)
                case Report():
                    if rank == 0:
                        self._reports.append(event)
                case _:
                    self._answers[rank] = event
            watchdog.reset()
            if time.monotonic() > deadline:
                return None

    def _failure_from_message(self, failed: Failed, rank: int) -> Failure:
        cause = redact(failed.reason) if self.ready else failed.reason  # A starting engine has seen no request.
        if len(self.children) > 1:
            cause += f" (rank {rank})"
        return Failure(
            cause,
            stack=failed.stack,
            secondary=failed.secondary,
            shortage=failed.shortage,
            cannot_share=failed.cannot_share,
            failed_tokens=failed.failed_tokens,
        )

    def _combine_answers(self, role: str) -> Answer | Failure:
        answers = [self._answers.pop(rank) for rank in range(len(self.children))]
        first = answers[0]
        if any(type(answer) is not type(first) for answer in answers):
            return Failure(f"only some ranks of the {role} found a GPU; choose one kind of device with --device")
        if isinstance(first, Kept):
            return [answer for answer in answers if isinstance(answer, Kept)]
        if isinstance(first, Activated):
            intact = all(isinstance(answer, Activated) and answer.weights_intact for answer in answers)
            return replace(first, weights_intact=intact)
        notices = [notice for answer in answers if isinstance(answer, Ready) for notice in answer.notices]
        self.ready = replace(first, notices=list(dict.fromkeys(notices)))
        for watchdog in self._watchdogs:  # A rank that was ready early may have waited in silence for the others.
            watchdog.reset()
        return self.ready

    def _find_cause(self, role: str, timeout: float | None) -> Failure:
        """Return the failure that explains the others.

        One rank's fault makes the other ranks fail or fall silent, and the front may hear of those first.
        """
        noticed = min(failure.noticed for failure in self._failures.values())
        deadline = self._clock.now() + CAUSE_TIMEOUT
        self._listen(role, timeout)
        while all(failure.secondary for failure in self._failures.values()) and self._clock.now() < deadline:
            rest = {rank: child for rank, child in enumerate(self.children) if rank not in self._failures}
            if not rest:
                break
            for rank, child in rest.items():
                if child.frozen():
                    return dataclasses.replace(failure_from_freeze(self._name(role, rank)), noticed=noticed, rank=rank)
            wait_for_children(list(rest.values()), 0.1)
            self._listen(role, timeout)
        cause = min(self._failures.values(), key=lambda each: (not each.from_outside, each.secondary, each.noticed))
        return dataclasses.replace(cause, noticed=noticed)


def wait_for_children(children: list[Child], timeout: float) -> None:
    """Wait until one of the children has sent a message, printed something or ended, or for `timeout` seconds."""
    wait_for_any([child.link for child in children], [pipe for child in children for pipe in child.pipes], timeout)
