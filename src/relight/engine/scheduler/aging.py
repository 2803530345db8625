"""Priority aging: keeps a steady flow of urgent requests from starving the others."""

import time
from collections.abc import Callable

from relight.core.record import BATCH_PRIORITY
from relight.engine.scheduler.queue import Queue
from relight.engine.scheduler.sequence import Sequence

MAX_WAIT = 5.0  # seconds before a waiting sequence's priority is raised
STARTS_PER_RAISE = 4  # sequences that must start between two raises, so that most places still go to urgent ones
CALLS_PER_STEP = 8  # calls that a step looks at, so that its time does not grow with the queue
TOP_PRIORITY = -(2**63) - 1  # ahead of any that a request can name


class Aging:
    """Raises the priority of a sequence that has waited too long behind more urgent ones.

    The first raise makes it their equal, whatever the gap. If still more urgent ones then hold it up, the second puts
    it ahead of all. A sequence keeps its new priority, so those that it waited for cannot evict it again and again.
    A batch's lines are never raised, since nobody waits for one of them.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._starts_since_raise = STARTS_PER_RAISE

    def note_waiting(self, sequence: Sequence) -> None:
        """Start timing a sequence's wait. If it got no token while it ran, its earlier wait goes on."""
        if sequence.len_at_wait != len(sequence.tokens):
            sequence.len_at_wait = len(sequence.tokens)
            sequence.waiting_since = self._clock()

    def note_start(self) -> None:
        self._starts_since_raise += 1

    def is_overdue(self, sequence: Sequence) -> bool:
        return sequence.priority < BATCH_PRIORITY and self._clock() - sequence.waiting_since >= MAX_WAIT

    def raise_oldest(self, set_aside: list[Sequence]) -> None:
        """Among sequences that are out of the queue, make the one that is longest overdue the most urgent's equal."""
        priority = min(each.priority for each in set_aside)
        if overdue := [each for each in set_aside if each.priority > priority and self.is_overdue(each)]:
            min(overdue, key=lambda each: each.waiting_since).priority = priority

    def raise_overdue(self, waiting: Queue) -> None:
        """Raise the priority of at most one waiting sequence."""
        first = waiting.first()
        if first is None or self._starts_since_raise < STARTS_PER_RAISE:
            return
        for sequence in waiting.rotate(CALLS_PER_STEP):
            if first.priority < sequence.priority and self.is_overdue(sequence):
                waiting.raise_priority(sequence, TOP_PRIORITY if sequence.was_raised else first.priority)
                sequence.was_raised = True
                sequence.waiting_since = self._clock()
                self._starts_since_raise = 0
                return
