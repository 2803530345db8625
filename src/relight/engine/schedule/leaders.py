"""Lets `n` samples, or requests with the same system prompt, compute what they share once."""

from relight.engine.schedule.sequence import Sequence


class Leaders:
    """A sequence that lacks a block which a running one is about to compute *follows* that one: it leaves the queue
    until its leader has computed its prompt.
    """

    def __init__(self) -> None:
        self._by_key: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, tuple[list[bytes], list[Sequence]]] = {}  # a leader's keys and followers

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._promises

    def promise(self, leader: Sequence, keys: list[bytes]) -> None:
        if keys := [key for key in keys if key not in self._by_key]:
            self._by_key.update(dict.fromkeys(keys, leader))
            self._promises[leader] = (keys, [])

    def follow(self, sequence: Sequence, missing: list[bytes]) -> bool:
        """False if nobody has promised the first block that it lacks."""
        if leader := self._by_key.get(missing[0]) if missing else None:
            self._promises[leader][1].append(sequence)
        return leader is not None

    def dismiss(self, leader: Sequence) -> list[Sequence]:
        """Returns its followers, which have to wait in the queue again."""
        keys, followers = self._promises.pop(leader, ([], []))
        for key in keys:
            del self._by_key[key]
        return followers
