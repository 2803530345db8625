"""Lets short prompts overtake long ones while a long prefill runs."""

import math

from relight.engine.scheduler.queue import Queue
from relight.engine.scheduler.sequence import Sequence

MAX_SKIPS = 4  # long prompts set aside in one step; looking one up takes time in proportion to its length


class Overtaking:
    """Keeps the long prompts out of the queue until the running prefill ends, so that each is passed once."""

    def __init__(self, waiting: Queue) -> None:
        self._waiting = waiting
        self._set_aside: list[Sequence] = []
        self._priority = math.inf  # of the most urgent sequence that is set aside

    def allows(self, sequence: Sequence) -> bool:
        """Say whether a sequence may start before those set aside. None overtakes a more urgent one."""
        return sequence.priority <= self._priority

    def set_aside(self, first: Sequence) -> None:
        """Take the queue's first sequence out of it, until `end` is called."""
        self._waiting.pop(first)
        self._set_aside.append(first)
        self._priority = min(self._priority, first.priority)

    def end(self) -> None:
        """Give the long prompts their places in the queue back."""
        while self._set_aside:
            self._waiting.push(self._set_aside.pop())
        self._priority = math.inf
