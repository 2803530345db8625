"""What the scheduler asks of the runner, and what comes back."""

import math
from typing import Literal, NamedTuple

import msgspec

from relight.core.handover import KVSource
from relight.core.messages import TokenLogprobs
from relight.engine.scheduler.sequence import Sequence

GRAPH_TOKENS = 512  # the most of a step with prompts for which a GPU has a CUDA graph
NOT_FINITE = "the model's logits are not finite for this sequence; in float16, try --dtype bfloat16"
MASK_DEFERRED = "its mask was put off"  # as a result's error, this voids the chunk, and the sequence goes on


def on_device(depth: int) -> int:
    """Stands for a token that the host does not have yet: the one `depth` places after the next."""
    return -1 - depth


class Chunk(msgspec.Struct, gc=False):
    """One sequence's share of a step: compute its positions `start` up to `end`."""

    sequence: Sequence
    epoch: int
    start: int
    end: int
    samples: bool  # whether it also samples the token at position `end`
    drafts: list[int] = []  # the tokens that are supposed to come after the known ones, up to `end`

    def at(self, depth: int) -> "Chunk":
        """The decode that this chunk amounts to if its first `depth` drafts are right."""
        return Chunk(self.sequence, self.epoch, self.start + depth, self.start + depth + 1, True, self.drafts[:depth])

    @property
    def scored(self) -> range:
        """The prompt positions whose logprobs this chunk yields. The logits at one position score the next."""
        return range(max(self.start + 1, self.sequence.next_scored), min(self.end + 1, self.sequence.prompt_len))


class Copy(NamedTuple):
    kind: Literal["clone", "save", "restore"]  # block to block, block to host slot, host slot to block
    source: int
    target: int


class Pull(msgspec.Struct, array_like=True):
    """Blocks to copy from another engine, beside the steps."""

    id: int
    source: KVSource
    keys: list[bytes]
    origins: list[int]
    targets: list[int]


class Step(msgspec.Struct):
    chunks: list[Chunk] = []  # the shortest first; none in a step that only admits, or starts or drops pulls
    catch_up: list[Chunk] = []  # the same for the draft model; those that sample make a sequence's first draft
    admitted: list[Sequence] = []  # their rows on the device are set up afresh
    new_blocks: list[tuple[int, int, int]] = []  # row, index in the row, block
    copies: list[Copy] = []  # made in this order, before anything is computed
    saves_ahead: list[tuple[int, int]] = []  # block that the step leaves alone, host slot; made before the next step
    dropped: list[int] = []  # pulls that may write nothing more, from before the copies on
    pulls: list[Pull] = []  # started after the copies
    checksummed: dict[int, bytes] = {}  # blocks that will be offered once the step has filled them, with their keys

    @property
    def num_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    @property
    def size(self) -> int:
        """The most tokens that a model takes at once."""
        return max(self.num_tokens, sum(chunk.end - chunk.start for chunk in self.catch_up))

    @property
    def is_round(self) -> bool:
        return bool(self.catch_up) or any(chunk.drafts for chunk in self.chunks)


class Result(msgspec.Struct, gc=False):
    """The outcome of one chunk. Without an `error`, a `logprob` that is not finite means that the logits were not."""

    token: int | None = None
    logprob: float = 0.0
    token_logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    error: str | None = None
    after_drafts: "list[Result] | None" = None  # what is sampled after each

    @property
    def failure(self) -> str | None:
        return self.error or (None if math.isfinite(self.logprob) else NOT_FINITE)
