"""What the scheduler asks of the runner, and what comes back."""

from typing import Literal, NamedTuple

import msgspec

from relight.core.messages import Ranking
from relight.engine.schedule.sequence import Sequence


class Chunk(msgspec.Struct, gc=False):
    """One sequence's share of a step: compute its positions `start` up to `end`."""

    sequence: Sequence
    epoch: int
    start: int
    end: int
    samples: bool  # whether it also samples the token at position `end`

    @property
    def scored(self) -> range:
        """The prompt positions whose logprobs this chunk yields. The logits at one position score the next."""
        return range(max(self.start + 1, self.sequence.next_scored), min(self.end + 1, self.sequence.prompt_len))


class Copy(NamedTuple):
    kind: Literal["clone", "save", "restore"]  # block to block, block to host slot, host slot to block
    source: int
    target: int


class Step(msgspec.Struct):
    chunks: list[Chunk] = []  # those of one token come first
    admitted: list[Sequence] = []  # their rows on the device are set up afresh
    new_blocks: list[tuple[int, int, int]] = []  # row, index in the row, block
    copies: list[Copy] = []  # made in this order, before anything is computed
    saves_ahead: list[tuple[int, int]] = []  # block that the step leaves alone, host slot; made before the next step

    @property
    def num_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)


class Result(msgspec.Struct, gc=False):
    """The outcome of one chunk. Without an `error`, a `logprob` that is not finite means that the logits were not."""

    token: int | None = None
    logprob: float = 0.0
    ranking: Ranking | None = None
    prompt_rankings: list[Ranking] | None = None
    error: str | None = None
