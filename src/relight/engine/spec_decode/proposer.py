"""What a drafter has to do. Nothing that it proposes can change an output."""

from typing import Protocol

from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step


class Proposer(Protocol):
    cost: float  # of a drafted token as a share of a plain step; a low guess, which serves until that is measured

    def may_propose(self, sequence: Sequence) -> bool:
        """Whether it is worth waiting for the sequence's newest token, which may still be in flight."""

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        """Up to so many tokens to follow each sequence. It may add `budget` tokens of its own work to the step."""

    def keep(self, chunk: Chunk, num_accepted: int) -> None:
        """The first of the chunk's drafts have proved right."""

    def undo(self, step: Step) -> None:
        """The step has failed."""
