"""Holds every unfinished sample. A call may bring any number, and the engines get them a window at a time."""

import itertools
from collections import deque

from relight.core.packing import rules_identity
from relight.core.record import Sampling
from relight.front.request import Call, Request, Sample


class Backlog:
    """A sample is open from the moment that it has a place in its call's window. Engines get only open samples."""

    def __init__(self) -> None:
        self.unfinished: set[Sample] = set()
        self.open: dict[Sample, None] = {}  # oldest first
        self.max_samples = self.max_tokens = 0  # the size of one call's window
        self._call_ids = itertools.count()

    def __len__(self) -> int:
        return len(self.unfinished)

    def add(self, requests: list[Request]) -> list[Sample]:
        """Add the requests of one call, and return the samples that are now open."""
        samples = [sample for request in requests for sample in _unfinished(request)]
        call = Call(next(self._call_ids), deque(sorted(samples, key=lambda sample: sample.record.priority)))
        for request in requests:
            request.call = call
        self.unfinished.update(samples)
        return self._fill(call)

    def add_first(self, request: Request) -> list[Sample]:
        """Put a request's new samples ahead of the rest of its call, and return the samples that are now open."""
        samples = _unfinished(request)
        self.unfinished.update(samples)
        request.call.later.extendleft(reversed(samples))
        return self._fill(request.call)

    def remove(self, finished: list[Sample]) -> list[Sample]:
        """Forget finished samples, and return those that are open in their place."""
        self.unfinished.difference_update(finished)
        calls: dict[Call, None] = {}
        for sample in finished:
            if sample in self.open:
                del self.open[sample]
                _count(sample, -1)
                calls[sample.request.call] = None
        return [sample for call in calls for sample in self._fill(call)]

    def _fill(self, call: Call) -> list[Sample]:
        opened = []
        while call.later and call.num_open < self.max_samples and call.open_tokens < self.max_tokens:
            sample = call.later.popleft()
            if not sample.finish_reason:
                self.open[sample] = None
                _count(sample, 1)
                opened.append(sample)
        return opened


def _unfinished(request: Request) -> list[Sample]:
    """List a new request's samples, without those that a journal has restored to their ends."""
    return [sample for sample in request.samples if not sample.finish_reason]


def _count(sample: Sample, change: int) -> None:
    """Count a sample into its call's window, or out of it. Token rules count once, however many samples share them."""
    call, sampling = sample.request.call, sample.record.sampling
    call.num_open += change
    call.open_tokens += change * len(sample.record.prompt)
    rules = rules_identity(sampling)
    num_users = call.users_of_rules.pop(rules, 0)
    if num_users + change:
        call.users_of_rules[rules] = num_users + change
    if not num_users or not num_users + change:
        call.open_tokens += change * _size_of_rules(sampling)


def _size_of_rules(sampling: Sampling) -> int:
    """Estimate how many tokens take as much memory as a record's token rules."""
    listed = len(sampling.allowed_ids) + 2 * len(sampling.logit_bias) + sum(map(len, sampling.bad_words))
    return listed + len(sampling.stop_ids) + len(sampling.grammar) // 8
