"""What a proposer of draft tokens has to do. Nothing that it proposes can change an output."""

from typing import Protocol

from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step


class Proposer(Protocol):
    cost: float  # of a drafted token as a share of a plain step; a low guess, which serves until that is measured

    def may_propose(self, sequence: Sequence) -> bool:
        """Say whether it is worth waiting for the sequence's newest token, which may still be in flight."""

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        """Return up to so many tokens to follow each sequence. It may add `budget` tokens of work to the step."""

    def note_accepted(self, sequence: Sequence, chunk: Chunk, num_accepted: int) -> None:
        """Take note that the first `num_accepted` of a chunk's drafts have proved right."""

    def undo_round(self) -> None:
        """Forget the latest proposals, whose step has failed."""
