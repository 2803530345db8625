"""One rank's process, as the front holds it. The same program becomes an engine, a standby or a keeper."""

from abc import ABC, abstractmethod

from relight.core.link import Link
from relight.core.messages import Command, Event, Seat, Start
from relight.front.launch.failure import Failure

REAP_TIMEOUT = 10  # seconds for a killed process to be gone
STACK_TIMEOUT = 1  # seconds for a hung process to write its stack
LAST_MESSAGE_TIMEOUT = 0.1


class Child(ABC):
    """Watches and ends one process. Each launcher has its own subclass, which knows how to reach it."""

    def __init__(self, link: Link[Command, Event], pipes: list[int], seat: Seat, host: str) -> None:
        self.link = link
        self.pipes = pipes  # One of these can be read when the process has printed something, or has ended.
        self.seat = seat
        self.host = host
        self.pid: int | None = None

    def can_take(self, start: Start) -> bool:
        """Say whether the child is ready for this message. The supervisor asks until it is, or the child ends."""
        return self.link.connected

    def relay_output(self) -> None:  # noqa: B027
        """Pass what the process has printed on to standard error, if it comes to the front."""

    @abstractmethod
    def check(self, name: str) -> Failure | None:
        """Return how the process has failed, if it has. The cause calls it `name`."""

    @abstractmethod
    def frozen(self) -> bool:
        """Say whether a signal or a debugger has stopped the process."""

    @abstractmethod
    def request_stack(self) -> None:
        """Tell the process to write its Python stack and die, even if it is hung or frozen."""

    @abstractmethod
    def wait_for_stack(self) -> str:
        """Return the stack that `request_stack` asked for, or "" if none comes in time."""

    @abstractmethod
    def kill(self) -> None:
        """Kill the process, without waiting. A child holds nothing worth an orderly exit."""

    @abstractmethod
    def close(self) -> bool:
        """Kill the process, and say whether it is really gone, so that nothing of it can still run on the device."""

    def poll(self, name: str) -> Event | Failure | None:
        """Return the child's next message, or else its failure, without waiting."""
        if event := self.link.receive(0):
            return event
        failure = self.check(name)
        if failure and not failure.from_outside:
            # Its last message may still be on the way through ZeroMQ's thread.
            return self.link.receive(LAST_MESSAGE_TIMEOUT) or failure
        return failure
