"""A child on some node. The supervisor's thread asks about it, and its placement's thread brings the answers."""

import os
import threading
import time

import msgspec

from relight.core.clock import RunningClock
from relight.core.link import Context, Link
from relight.core.messages import Seat, Start
from relight.front.launch.child import REAP_TIMEOUT, STACK_TIMEOUT, Child
from relight.front.launch.failure import Failure, failure_from_exit
from relight.front.launch.ray.agent import Order, State


class RemoteChild(Child):
    def __init__(self, context: Context, seat: Seat, host: str, front_address: str, hurry: threading.Event) -> None:
        link, self._ticket = Link.to_remote_engine(context, front_address)
        try:
            self._lifeline, self._far_end = os.pipe()
        except OSError:
            link.close()
            raise
        super().__init__(link, [self._lifeline], seat, host)
        self.gone = threading.Event()  # It is set once nothing more will be heard of the process.
        self._hurry = hurry
        self._since_kill: RunningClock | None = None
        self._wants_stack = False
        self._state: State | None = None
        self._failure: Failure | None = None
        self._folders: list[str] | None = None
        self._found: list[str] = []

    # The supervisor's thread calls these.

    def can_take(self, start: Start) -> bool:
        drafter = start.spec.draft if self.seat.rank == 0 else start.spec.draft_head
        specs = [start.spec, drafter] if drafter else [start.spec]
        self._folders = [] if start.options.load_format == "dummy" else [spec.folder for spec in specs]
        return self._found == self._folders and self.link.connected

    def check(self, name: str) -> Failure | None:
        if (state := self._state) and state.ended:
            return failure_from_exit(name, state.ended, time.monotonic())
        return self._failure

    def frozen(self) -> bool:
        return bool(self._state and self._state.frozen)

    def request_stack(self) -> None:
        self._wants_stack = True
        self._hurry.set()

    def wait_for_stack(self) -> str:
        self.gone.wait(2 * STACK_TIMEOUT)  # The request and the answer also have to cross the cluster.
        state = self._state
        return state.ended.stack if state and state.ended else ""

    def kill(self) -> None:
        self._since_kill = self._since_kill or RunningClock()
        self._hurry.set()

    def close(self) -> bool:
        self.kill()
        assert self._since_kill
        while not self.gone.wait(0.1) and self._since_kill.now() < REAP_TIMEOUT:
            pass
        self.link.close()
        os.close(self._lifeline)
        return self.gone.is_set() and (not self._state or self._state.ended is not None)

    # The placement's thread calls these.

    @property
    def is_ending(self) -> bool:
        return self._wants_stack or self._since_kill is not None

    def order(self) -> Order | None:
        """Return what the agent is to do for this child. None tells it to kill the process."""
        if self._since_kill:
            return None
        unseen = self._folders if self._folders and self._folders != self._found else []
        return Order(None if self.pid else msgspec.json.encode(self._ticket), unseen, self._wants_stack)

    def note(self, order: Order | None, state: State | None) -> None:
        """Take in the agent's answer to an order."""
        if not state:
            self.let_go()
            return
        if state.launch_error:
            cause = f"node {self.host} cannot start a process: {state.launch_error}"
            self.let_go(Failure(cause, shortage=state.shortage))
            return
        self._state, self.pid = state, state.pid
        if state.ended:
            self.let_go()
        elif state.missing:
            self._failure = Failure(
                f"node {self.host} has no folder {state.missing[0]}; every node needs the checkpoint at that path, on "
                "a shared disk or as a copy (--download-dir chooses the path of a hub model)"
            )
        elif order and order.folders:
            self._found = order.folders

    def let_go(self, failure: Failure | None = None) -> None:
        """Mark this child as gone, and wake the supervisor."""
        self._failure = self._failure or failure
        os.close(self._far_end)
        self.gone.set()
