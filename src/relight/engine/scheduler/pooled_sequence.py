"""The sequences of pooling models that need more of a prompt than its last token. Other pooled ones are plain."""

from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk


class EveryTokenSequence(Sequence):
    """Every token's hidden state is pooled, and no cache has those. Whenever it is placed, it starts from the first."""

    __slots__ = ()

    @property
    def num_reusable(self) -> int:
        return 0


class EncoderSequence(EveryTokenSequence):
    """Its tokens see each other in both directions, so it is one chunk, which may overrun the step's budget."""

    __slots__ = ("_pair_start",)

    def __init__(self, record: Record, block_size: int, rope: Rope | None = None) -> None:
        super().__init__(record, block_size, rope)
        self._pair_start = record.pair_start

    @property
    def first_cut(self) -> int:
        return self.prompt_len

    def make_chunk(self, start: int, end: int, samples: bool) -> Chunk:
        return Chunk(
            self.id, self.placement, self.kv.row, start, end, self.tokens, samples, pair_start=self._pair_start
        )
