"""The sequences that wait, in an order that is fair to each group: the records of one call or one HTTP request."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator

from relight.engine.scheduler.sequence import Sequence

GroupKey = tuple[int, int, int, int]  # priority, how many of the group run, id of its first waiting sequence, group


class Queue:
    """Next comes the lowest priority value, then the group with the fewest sequences running, then the oldest."""

    def __init__(self) -> None:
        # Each group has a heap, from which aborted entries are dropped lazily.
        self._groups: OrderedDict[int, list[tuple[int, int, Sequence]]] = OrderedDict()
        self._running: Counter[int] = Counter()
        self._group_keys: list[GroupKey] = []  # a heap with each group's current turn, and outdated ones

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._groups.setdefault(sequence.group, []), (sequence.priority, sequence.id, sequence))
        self.refresh(sequence.group)

    def first(self) -> Sequence | None:
        while self._group_keys:
            group = self._group_keys[0][-1]
            if self._group_keys[0] == self._group_key(group):
                return self._groups[group][0][-1]
            heapq.heappop(self._group_keys)
        return None

    def pop(self, first: Sequence) -> None:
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
        self._running[group] += change
        if not self._running[group]:
            del self._running[group]
        self.refresh(group)

    def greediest_group(self, waiting: Sequence) -> int | None:
        """The group that runs the most sequences, if it could give `waiting` a place and still not have fewer."""
        [(group, count)] = self._running.most_common(1) or [(0, 0)]
        return group if count >= self._running[waiting.group] + 2 else None

    def refresh(self, group: int) -> None:
        """Call this when something that decides the group's turn has changed, as when one of its sequences is done."""
        waiting = self._groups.get(group, [])
        while waiting and waiting[0][-1].done:
            heapq.heappop(waiting)
        if key := self._group_key(group):
            heapq.heappush(self._group_keys, key)
        else:
            self._groups.pop(group, None)
        if len(self._group_keys) > 4 * len(self._groups):
            self._group_keys = sorted(filter(None, map(self._group_key, self._groups)))

    def _group_key(self, group: int) -> GroupKey | None:
        if not (waiting := self._groups.get(group)):
            return None
        priority, first_id, _ = waiting[0]
        return priority, self._running[group], first_id, group
