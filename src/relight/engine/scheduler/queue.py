"""The sequences that wait, in an order that is fair to each *call*: one `generate` or one HTTP request."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator

from relight.engine.scheduler.sequence import Sequence

# Sorts the calls: (priority, number of running sequences, id of the first waiting sequence, call).
CallKey = tuple[int, int, int, int]


class Queue:
    """Orders waiting sequences: by lowest priority value, then by the call with the fewest running, then by age."""

    def __init__(self) -> None:
        # Each call has a heap, from which aborted entries are dropped lazily.
        self._calls: OrderedDict[int, list[tuple[int, int, Sequence]]] = OrderedDict()
        self._running: Counter[int] = Counter()
        self._call_keys: list[CallKey] = []  # a heap with each call's current key, and outdated ones

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._calls.setdefault(sequence.call, []), (sequence.priority, sequence.id, sequence))
        self.refresh(sequence.call)

    def first(self) -> Sequence | None:
        """Return the sequence that is next to start, without removing it."""
        while self._call_keys:
            call = self._call_keys[0][-1]
            if self._call_keys[0] == self._call_key(call):
                return self._calls[call][0][-1]
            heapq.heappop(self._call_keys)
        return None

    def ahead_of(self, priority: int) -> Iterator[Sequence]:
        """Yield the sequences that are more urgent than `priority`, call by call, from the one that starts next."""
        calls = [call for call, waiting in self._calls.items() if waiting[0][0] < priority]
        for key in sorted(filter(None, map(self._call_key, calls))):
            yield from (each for own, _, each in self._calls[key[-1]] if own < priority and not each.done)

    def pop(self, first: Sequence) -> None:
        """Remove a sequence that is the first of its call."""
        heapq.heappop(self._calls[first.call])
        self.refresh(first.call)

    def rotate(self, count: int) -> Iterator[Sequence]:
        """Yield the first sequence of each of `count` calls, going on from where the last call stopped."""
        for _ in range(min(count, len(self._calls))):
            call = next(iter(self._calls))
            self._calls.move_to_end(call)
            yield self._calls[call][0][-1]

    def raise_priority(self, sequence: Sequence, priority: int) -> None:
        """Give the first sequence of a call a lower priority value."""
        sequence.priority = priority
        self._calls[sequence.call][0] = priority, sequence.id, sequence
        self.refresh(sequence.call)

    def count_running(self, call: int, change: int) -> None:
        """Add `change` to the number of a call's running sequences."""
        self._running[call] += change
        if not self._running[call]:
            del self._running[call]
        self.refresh(call)

    def greediest_call(self, waiting: Sequence) -> int | None:
        """Return the call that runs the most sequences, if it could give `waiting` a place and not fall behind."""
        if not self._running:
            return None
        [(call, count)] = self._running.most_common(1)
        return call if count >= self._running[waiting.call] + 2 else None

    def refresh(self, call: int) -> None:
        """Sort a call anew. Call it whenever the call's key may have changed, as when a sequence of it is done."""
        waiting = self._calls.get(call, [])
        while waiting and waiting[0][-1].done:
            heapq.heappop(waiting)
        if key := self._call_key(call):
            heapq.heappush(self._call_keys, key)
        else:
            self._calls.pop(call, None)
        if len(self._call_keys) > 4 * len(self._calls):
            current_keys = [self._call_key(each) for each in self._calls]
            self._call_keys = sorted(filter(None, current_keys))  # a sorted list is a heap

    def _call_key(self, call: int) -> CallKey | None:
        waiting = self._calls.get(call)
        if not waiting:
            return None
        priority, first_id, _ = waiting[0]
        return priority, self._running[call], first_id, call
