"""All that the scheduler knows of grammars, of speculative decoding and of split serving.

`Speculation` and `KVConnector` answer as an engine without that feature does, and the feature overrides them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from relight.core.messages import Progress
from relight.engine.kv.manager import Hit
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Result, Step


class GrammarPreparer(Protocol):
    """Compiles grammars beside the steps. A scheduler that samples no tokens, as in the planner, has none."""

    def prepare(self, sequence: Sequence) -> bool:
        """Begin to prepare a new sequence's grammar. Return True if the sequence may start without waiting for that."""

    def poll(self) -> list[Sequence]:
        """Return the sequences that may start now, and set `awaits_mask` of the others for the next step."""

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or was aborted."""


@dataclass
class DraftCounts:
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Speculation:
    """Lengthens a step's decodes by drafted tokens, and says which of the results stand."""

    def __init__(self) -> None:
        self.counts = DraftCounts()

    def extend(self, step: Step, placed: Mapping[int, Sequence], spare: int, budget: int) -> None:
        """Add drafts to a step, which leaves `spare` tokens of its `budget`. `placed` has sequences by placement."""

    def verify(self, sequence: Sequence, chunk: Chunk, result: Result) -> list[Result] | None:
        """Return the results that stand of a chunk that has a part in a round, or None to compute it again."""
        return [result]

    def note_commit(self, step: Step) -> None:
        """Take note that the oldest step in flight has been committed."""

    def undo_step(self) -> None:
        """Forget the newest step, which has failed."""


class KVConnector:
    """Moves KV between engines. To the scheduler, another engine is one more place where blocks are found."""

    @property
    def busy(self) -> bool:
        """Whether blocks are held for a transfer, so that sequences may wait although no step runs."""
        return False

    @property
    def has_room(self) -> bool:
        """Whether another pull may start now."""
        return True

    def poll(self) -> list[Sequence]:
        """Take in finished transfers and time limits. Return the sequences whose pull failed, to be placed again."""
        return []

    def can_pull(self, sequence: Sequence) -> bool:
        """Say whether another engine has all of a waiting sequence's reusable KV."""
        return False

    def start_pull(self, sequence: Sequence, hit: Hit) -> None:
        """Have the blocks filled that a sequence, which has just been placed, lacks. It `awaits_kv` until then."""

    def note_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Take note of a chunk that has been scheduled for a sequence which `is_split`."""

    def note_token(self, sequence: Sequence, progress: Progress) -> None:
        """Add the offer or the arrival to the report of a new token of a sequence which `is_split`."""

    def release(self, sequence: Sequence) -> None:
        """Stop writing to the blocks of a sequence that is about to lose them."""

    def renew_lease(self, record_id: int) -> None:
        """Keep the blocks that were offered for a record for another period."""

    def end_lease(self, record_id: int) -> None:
        """Let go of the blocks that were offered for a record."""

    def fill_step(self, step: Step) -> None:
        """Give a step the transfers that it starts and drops, and the blocks that it prepares for an offer."""

    def undo_step(self, step: Step) -> None:
        """Take back what a failed step was given."""
