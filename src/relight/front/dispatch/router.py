"""Chooses a replica for each sample, by what the replicas have cached and by their load."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from relight.front.dispatch.prefixes import SPAN, keyed_prompt, span_keys
from relight.front.dispatch.replica import ReplicaState
from relight.front.request import Request, Sample

SEQUENCE_COST = 64  # one more sequence on a replica weighs as much as computing this many tokens again


class Route(NamedTuple):
    replica: ReplicaState
    found: int  # spans of the prompt that were there before it came


class Router:
    """A replica's cost for a sample is its load, less the worth of the prompt's spans that it has.

    A span's worth is divided among the samples that use it, since computing it once more elsewhere serves them all.
    So a chat's own history holds it to its replica, while a popular system prompt or a large `n` spreads.
    """

    def __init__(self, replicas: list[ReplicaState], by_prefix: bool) -> None:
        self._replicas = replicas
        self._by_prefix = by_prefix
        self._routes: dict[Sample, Route] = {}
        self._users: Counter[int] = Counter()  # by key, how many routed samples have it in their prompts
        self._turns = dict.fromkeys(replicas, 0)  # a tie goes to the replica that was chosen longest ago
        self._turn = 0

    def prepare(self, requests: Iterable[Request]) -> None:
        """Hash the requests' prompts. This needs no lock, so call it before taking the dispatcher's."""
        for request in requests if self._by_prefix else ():
            record = request.samples[0].record
            request.prefix_keys = span_keys(hash(record.cache_salt), keyed_prompt(request.prompt_ids, record.images))

    def route(self, samples: list[Sample], serving: list[ReplicaState]) -> dict[ReplicaState, list[Sample]]:
        shares: dict[ReplicaState, list[Sample]] = {replica: [] for replica in serving}
        for sample in samples:
            request, keys = sample.request, sample.request.prefix_keys
            if sample not in self._routes:
                self._users.update(keys)
            replica = self._replicas[request.replica]
            if not (_is_later_beam(sample) and replica in shares):
                found = [each.prefixes.find(keys) for each in serving]
                common = min(found)
                costs = {
                    each: SEQUENCE_COST * (len(each.samples) + len(shares[each])) - self._worth(keys[common:count])
                    for each, count in zip(serving, found, strict=True)
                }
                replica = min(serving, key=lambda each: (costs[each], self._turns[each]))
            self._assign(sample, replica)
            shares[replica].append(sample)
        return shares

    def rebalance(
        self, serving: list[ReplicaState], is_pinned: Callable[[Sample], bool]
    ) -> tuple[ReplicaState, ReplicaState, list[Sample]] | None:
        """Find a replica with a queue, one without, and the waiting samples to move from the first to the second."""
        if len(serving) < 2:
            return None
        giver = max(serving, key=_queue_length)
        taker = min((each for each in serving if not each.num_waiting), key=lambda e: len(e.samples), default=giver)
        lead = len(giver.samples) - len(taker.samples)
        if lead < 2 or not _queue_length(giver):
            return None
        # The engine does not say which ones wait. They are the newest of those that have gone longest with no token.
        waiting = sorted(
            giver.samples.values(), key=lambda each: (each.times[-1] if each.times else 0, -each.record.id)
        )
        outmatched = len(giver.samples) > 2 * len(taker.samples)
        moved = []
        for sample in waiting[: _queue_length(giver)]:
            if lead < 2:
                break
            if is_pinned(sample) or _is_later_beam(sample):
                continue
            keys = sample.request.prefix_keys
            forgone = self._worth(keys[taker.prefixes.find(keys) : self._routes[sample].found])
            # A cached prefix is of no use in a queue that stands still.
            if forgone < SEQUENCE_COST * (lead - 1) or (outmatched and _has_no_room(giver, sample)):
                self._assign(sample, taker)
                moved.append(sample)
                lead -= 2
        return giver, taker, sorted(moved, key=lambda sample: sample.record.id)

    def note_finished(self, sample: Sample) -> None:
        """Forget a sample's route, and count its output as cached, since a chat's next turn begins with it."""
        route = self._routes.pop(sample, None)
        if not route or not self._by_prefix:
            return
        keys, users = sample.request.prefix_keys, self._users
        for key in keys:
            if (count := users.pop(key)) > 1:
                users[key] = count - 1
        if sample.tokens:
            rest = keyed_prompt(sample.request.prompt_ids, sample.record.images)[len(keys) * SPAN :] + sample.tokens
            route.replica.prefixes.use([*keys, *span_keys(keys[-1] if keys else hash(sample.record.cache_salt), rest)])

    def _assign(self, sample: Sample, replica: ReplicaState) -> None:
        """Route a sample, and count its prompt as cached at once: a later sequence waits for it to be computed."""
        keys = sample.request.prefix_keys
        self._routes[sample] = Route(replica, replica.prefixes.find(keys))
        replica.prefixes.use(keys)
        sample.request.replica = self._replicas.index(replica)
        self._turn += 1
        self._turns[replica] = self._turn

    def _worth(self, keys: Sequence[int]) -> float:
        return sum(SPAN / self._users[key] for key in keys)


def _is_later_beam(sample: Sample) -> bool:
    """Say whether a sample continues a beam search. It may go on from any beam, so all stay on one replica."""
    return sample.request.params.use_beam_search and bool(sample.tokens)


def _queue_length(replica: ReplicaState) -> int:
    return min(replica.load.waiting, replica.num_waiting)


def _has_no_room(replica: ReplicaState, sample: Sample) -> bool:
    missing = len(sample.record.prompt) + len(sample.tokens)
    return replica.load.running >= replica.max_num_seqs or replica.load.held_tokens + missing > replica.cache_tokens
