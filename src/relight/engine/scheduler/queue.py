"""The sequences that wait, in an order that is fair to each group: the records of one call or one HTTP request."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator

from relight.engine.scheduler.sequence import Sequence

# Sorts the groups: (priority, number of running sequences, id of the first waiting sequence, group).
GroupKey = tuple[int, int, int, int]


class Queue:
    """Orders waiting sequences: by lowest priority value, then by the group with the fewest running, then by age."""

    def __init__(self) -> None:
        # Each group has a heap, from which aborted entries are dropped lazily.
        self._groups: OrderedDict[int, list[tuple[int, int, Sequence]]] = OrderedDict()
        self._running: Counter[int] = Counter()
        self._group_keys: list[GroupKey] = []  # a heap with each group's current key, and outdated ones

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._groups.setdefault(sequence.group, []), (sequence.priority, sequence.id, sequence))
        self.refresh(sequence.group)

    def first(self) -> Sequence | None:
        """Return the sequence that is next to start, without removing it."""
        while self._group_keys:
            group = self._group_keys[0][-1]
            if self._group_keys[0] == self._group_key(group):
                return self._groups[group][0][-1]
            heapq.heappop(self._group_keys)
        return None

    def pop(self, first: Sequence) -> None:
        """Remove a sequence that is the first of its group."""
        heapq.heappop(self._groups[first.group])
        self.refresh(first.group)

    def rotate(self, count: int) -> Iterator[Sequence]:
        """Yield the first sequence of each of `count` groups, going on from where the last call stopped."""
        for _ in range(min(count, len(self._groups))):
            group = next(iter(self._groups))
            self._groups.move_to_end(group)
            yield self._groups[group][0][-1]

    def raise_priority(self, sequence: Sequence, priority: int) -> None:
        """Give the first sequence of a group a lower priority value."""
        sequence.priority = priority
        self._groups[sequence.group][0] = priority, sequence.id, sequence
        self.refresh(sequence.group)

    def count_running(self, group: int, change: int) -> None:
        """Add `change` to the number of a group's running sequences."""
        self._running[group] += change
        if not self._running[group]:
            del self._running[group]
        self.refresh(group)

    def greediest_group(self, waiting: Sequence) -> int | None:
        """Return the group that runs the most sequences, if it could give `waiting` a place and not fall behind."""
        if not self._running:
            return None
        [(group, count)] = self._running.most_common(1)
        return group if count >= self._running[waiting.group] + 2 else None

    def refresh(self, group: int) -> None:
        """Sort a group anew. Call it whenever the group's key may have changed, as when a sequence of it is done."""
        waiting = self._groups.get(group, [])
        while waiting and waiting[0][-1].done:
            heapq.heappop(waiting)
        if key := self._group_key(group):
            heapq.heappush(self._group_keys, key)
        else:
            self._groups.pop(group, None)
        if len(self._group_keys) > 4 * len(self._groups):
            current_keys = [self._group_key(each) for each in self._groups]
            self._group_keys = sorted(filter(None, current_keys))  # a sorted list is a heap

    def _group_key(self, group: int) -> GroupKey | None:
        waiting = self._groups.get(group)
        if not waiting:
            return None
        priority, first_id, _ = waiting[0]
        return priority, self._running[group], first_id, group
