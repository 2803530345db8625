"""What the scheduler needs of the code that prepares grammars."""

from typing import Protocol

from relight.engine.scheduler.sequence import Sequence


class GrammarPreparer(Protocol):
    """`GrammarManager` implements this. A scheduler that samples no tokens, as in the planner, has none."""

    def prepare(self, sequence: Sequence) -> bool:
        """Begin to prepare a new sequence's grammar. Return True if the sequence may start without waiting for that."""

    def poll(self) -> list[Sequence]:
        """Return the sequences that may start now, and set `awaits_mask` of the others for the next step."""

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or was aborted."""
