"""Every unfinished sample. A call may bring any number, and the engines get them a window at a time."""

import itertools
from collections import deque
from dataclasses import dataclass

from relight.front.requests.request import Sample


@dataclass
class Group:
    """The samples of one call."""

    id: int
    later: deque[Sample]
    num_open: int = 0
    open_tokens: int = 0


class Backlog:
    def __init__(self) -> None:
        self.unfinished: set[Sample] = set()
        self.open: dict[Sample, Group] = {}  # those that the engines should have, oldest first
        self.most_samples = self.most_tokens = 0  # that one group has open
        self._group_ids = itertools.count()

    def __len__(self) -> int:
        return len(self.unfinished)

    def add(self, samples: list[Sample]) -> list[Sample]:
        """Returns those that are now open."""
        self.unfinished.update(samples)
        return self._fill(Group(next(self._group_ids), deque(sorted(samples, key=lambda each: each.record.priority))))

    def follow(self, finished: Sample, successors: list[Sample]) -> None:
        """They take the turn of a sample that is about to be removed, so that what has begun goes on first."""
        self.unfinished.update(successors)
        self.open[finished].later.extendleft(reversed(successors))

    def remove(self, finished: list[Sample]) -> list[Sample]:
        """Returns those that are open in their place."""
        self.unfinished.difference_update(finished)
        groups: dict[int, Group] = {}
        for sample in finished:
            if group := self.open.pop(sample, None):
                group.num_open -= 1
                group.open_tokens -= _size(sample)
                groups[group.id] = group
        return [sample for group in groups.values() for sample in self._fill(group)]

    def _fill(self, group: Group) -> list[Sample]:
        opened = []
        while group.later and group.num_open < self.most_samples and group.open_tokens < self.most_tokens:
            if not (sample := group.later.popleft()).finish_reason:
                self.open[sample] = group
                group.num_open += 1
                group.open_tokens += _size(sample)
                opened.append(sample)
        return opened


def _size(sample: Sample) -> int:
    """Its record's, in tokens or what takes as much memory."""
    return len(sample.record.prompt) + len(sample.record.sampling.grammar) // 8
