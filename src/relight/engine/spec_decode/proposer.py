"""The scheduler's side of whatever proposes drafts. Nothing that a proposer does can change an output."""

from collections.abc import Sequence as Tokens
from typing import NamedTuple

from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.step import Chunk, Result, Step, on_device


class Wish(NamedTuple):
    """Drafts are wanted to follow the token that a chunk samples."""

    sequence: Sequence
    chunk: Chunk
    num_drafts: int


class Proposer:
    """Is asked for drafts along with one chunk of a sequence, and gives them for the next."""

    cost: float  # of a drafted token as a share of a plain step; a low guess, which serves until that is measured

    def reach(self, count: int) -> int:
        """Return how many positions past a chunk's end need blocks while `count` drafts are made after it."""
        return 0

    def propose(self, wishes: list[Wish], step: Step, budget: int) -> list[Wish]:
        """Have a step make the drafts, with at most `budget` tokens in a pass. Return the wishes that are granted."""
        return wishes

    def drafts(self, sequence: Sequence, chunk: Chunk, count: int) -> tuple[Tokens[int], Tokens[int]]:
        """Return a decode's `Chunk.earlier`, and up to `count` drafts for it."""
        raise NotImplementedError

    def note_result(self, sequence: Sequence, chunk: Chunk, result: Result) -> None:
        """Take in the result of a chunk that has `num_proposed`, before the sequence gets its tokens."""

    def undo_step(self) -> None:
        """Forget the newest step, which has failed."""


class DeviceProposer(Proposer):
    """Has the runner draft after the model's own pass. This alone serves a draft head, whose KV never lags."""

    def __init__(self, passes: DraftPasses, cost: float) -> None:
        self.cost = cost
        self._passes = passes
        self._proposed: dict[int, Tokens[int]] = {}  # by row, as of its last committed step

    def reach(self, count: int) -> int:
        return self._passes.reach(count)

    def propose(self, wishes: list[Wish], step: Step, budget: int) -> list[Wish]:
        granted = wishes[: budget // self._passes.max_tokens]
        for _, chunk, count in granted:
            chunk.num_proposed = count
        return granted

    def drafts(self, sequence: Sequence, chunk: Chunk, count: int) -> tuple[Tokens[int], Tokens[int]]:
        if chunk.follows_in_flight:
            return (), [on_device(depth) for depth in range(1, 1 + count)]
        return (), self._proposed[chunk.row][:count]

    def note_result(self, sequence: Sequence, chunk: Chunk, result: Result) -> None:
        self._proposed[chunk.row] = result.proposed
