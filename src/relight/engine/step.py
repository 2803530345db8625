"""What the scheduler asks of the runner, and what comes back.

All of it is plain data. The runner reads a step and never changes it, and learns nothing of a sequence in any other
way, so it may take a step up long after the scheduler has moved on.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from relight.core.handover import KVSource
from relight.core.images import ImageSpan
from relight.core.lora import NO_SLOT, Adapter
from relight.core.messages import TokenLogprobs
from relight.core.record import Sampling

GRAPH_TOKENS = 1024  # the largest step with prompt tokens for which a GPU has a CUDA graph
NOT_FINITE = "the model's logits are not finite for this sequence; in float16, try --dtype bfloat16"
MASK_DEFERRED = "its mask was put off"  # as a result's error, this voids the chunk, and the sequence goes on


def on_device(depth: int) -> int:
    """Return the placeholder for a token that only the device has yet: the newest, or the `depth`-th draft."""
    return -1 - depth


def has_penalties_or_bias(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalties or sampling.logit_bias or sampling.allowed_ids)


def needs_history(sampling: Sampling) -> bool:
    """Say whether the sampler has to be sent a sequence's earlier tokens."""
    return has_penalties_or_bias(sampling) or bool(sampling.bad_words or sampling.grammar or sampling.thinking_budget)


class Admission(msgspec.Struct, gc=False):
    """A sequence that gets a row of the runner's tables. The row is set up from this alone."""

    row: int
    sampling: Sampling
    seed: int
    prompt_len: int
    history: list[int]  # its tokens so far, if its sampling `needs_history`


class ChunkStates(msgspec.Struct, gc=False):
    """The recurrent states that a chunk reads and writes. A state or a tail goes by its first page."""

    position: int = 0  # of the state that it starts from; at 0 there is none
    state: int = 0
    tail: int = 0
    writes: list[tuple[int, int]] = []  # the position and the first page of each new state, in ascending order


class ChunkImages(msgspec.Struct, frozen=True, gc=False):
    """What a sequence's images mean for one of its chunks."""

    spans: tuple[ImageSpan, ...]  # those that have tokens in the chunk
    rope_shift: int  # what these and all earlier ones add to the positions of the text after them, with M-RoPE
    salt: bytes


class Chunk(msgspec.Struct, gc=False):
    """One sequence's share of a step: its positions from `start` up to `end`.

    After a round that is still in flight, those are where it lies if all of that round's drafts stand. It moves back by
    one position for each that is rejected.
    """

    sequence_id: int
    placement: int  # names this stay of the sequence in its row; once that has ended, the chunk's result is void
    row: int
    start: int
    end: int
    tokens: list[int]  # at those positions, with `on_device` placeholders
    samples: bool  # whether it also samples the token at position `end`
    rope_length: int = 0  # see `Frequencies.length`
    drafts: Sequence[int] = ()  # the drafted tokens between the known ones and `end`
    scored: Sequence[int] = ()  # the prompt tokens whose logprobs it yields
    first_scored: int = 0  # the position of the first of those
    states: ChunkStates | None = None  # if the model has recurrent layers
    slack: int = 0  # the most positions by which it moves back
    # A placeholder moves with it, but a known token belongs to its position. These come before the first known one.
    earlier: Sequence[int] = ()
    num_proposed: int = 0  # the drafts that the device is to make after it, for the sequence's next chunk
    images: ChunkImages | None = None  # if its sequence has any
    adapter: Adapter | None = None
    lora_slot: int = NO_SLOT  # which is to hold that adapter. A warm-up's chunks name an empty slot.
    pair_start: int = 0  # its record's

    @property
    def follows_in_flight(self) -> bool:
        """Whether it is a decode whose token the step before has yet to sample."""
        return self.tokens[0] < 0

    @property
    def is_in_round(self) -> bool:
        """Whether it verifies drafts, follows some that are still in flight, or has new ones made after it."""
        return bool(self.drafts or self.slack or self.num_proposed)

    @property
    def known_end(self) -> int:
        """The position up to which the sequence's tokens are computed once it is, whatever becomes of any drafts."""
        return self.end - len(self.drafts) - self.slack

    def tokens_moved_back(self, num_rejected: int) -> list[int]:
        """Return its tokens, if so many drafts are rejected."""
        if not self.earlier:
            return self.tokens
        known = iter([*self.earlier, *(token for token in self.tokens if token >= 0)][self.slack - num_rejected :])
        return [token if token < 0 else next(known) for token in self.tokens]

    def settle(self, before: "Result") -> "Chunk":
        """Return this decode with its true place and tokens, given the result of the chunk that it follows."""
        num_rejected = self.slack - len(before.after_drafts)
        known = [before.new_tokens[-1], *before.proposed]
        tokens = [known[on_device(0) - token] if token < 0 else token for token in self.tokens_moved_back(num_rejected)]
        start, end = self.start - num_rejected, self.end - num_rejected
        return replace(self, start=start, end=end, tokens=tokens, drafts=tokens[1:], slack=0, earlier=())

    def at(self, depth: int) -> "Chunk":
        """Return the decode that this chunk amounts to if its first `depth` drafts are right."""
        start, tokens, drafts = self.start + depth, self.tokens[depth : depth + 1], self.drafts[:depth]
        return Chunk(
            self.sequence_id, self.placement, self.row, start, start + 1, tokens, True, self.rope_length, drafts
        )


class Copy(NamedTuple):
    """A copy of one page: within the device, to the host tier, or back from it."""

    kind: Literal["clone", "save", "restore"]
    source: int
    target: int


class KeyedBlock(NamedTuple):
    """A block of one cache group, with the key of the tokens that it holds."""

    group: int
    pages: tuple[int, ...]
    key: bytes


class Pull(msgspec.Struct, array_like=True):
    """Blocks to copy from another engine, beside the steps."""

    id: int
    source: KVSource
    origins: list[KeyedBlock]
    targets: list[KeyedBlock]


class Spans(NamedTuple):
    """Some spans of a block, in each of its pages. The pages' serial numbers count up from `serial`."""

    group: int
    pages: tuple[int, ...]
    serial: int
    start: int
    stop: int


class KVOps(msgspec.Struct, array_like=True):
    """What every rank does to its cache in a step, in the order of the fields."""

    dropped_pulls: list[int] = []  # these may write nothing more
    table_entries: list[tuple[int, int, int, int]] = []  # block table, row, index in the row, page
    new_states: list[tuple[int, ...]] = []  # the pages of each state and tail that a sequence has just taken
    copies: list[Copy] = []
    pulls: list[Pull] = []
    offered: list[KeyedBlock] = []  # after the forward pass, these get their checksums
    completed: list[Spans] = []  # and so do these, in a keeper's cache
    saves_ahead: list[Copy] = []  # of pages that the step leaves alone; they run beside it, and end before the next


class Step(msgspec.Struct):
    chunks: list[Chunk] = []  # the shortest first; none in a step that only admits, or starts or drops pulls
    draft_chunks: list[Chunk] = []  # in that order too: the known tokens that a draft model has fallen behind with
    admitted: list[Admission] = []
    new_history: list[tuple[int, int, list[int]]] = []  # a row, a position, and its sequence's tokens from there on
    kv: KVOps = msgspec.field(default_factory=KVOps)

    @property
    def num_tokens(self) -> int:
        return sum([chunk.end - chunk.start for chunk in self.chunks])

    @property
    def size(self) -> int:
        """The most tokens that a model takes at once."""
        return max(self.num_tokens, sum(chunk.end - chunk.start for chunk in self.draft_chunks))

    @property
    def makes_drafts(self) -> bool:
        """Whether the device works on drafts for a later step."""
        return bool(self.draft_chunks) or any(chunk.num_proposed for chunk in self.chunks)

    @property
    def is_round(self) -> bool:
        return self.makes_drafts or any(chunk.drafts for chunk in self.chunks)


class Result(msgspec.Struct, gc=False):
    """The outcome of one chunk. Without an `error`, a `logprob` that is not finite means that the logits were not."""

    token: int | None = None
    logprob: float = 0.0
    token_logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    error: str | None = None
    after_drafts: "Sequence[Result]" = ()  # what was sampled after each draft that stands
    proposed: Sequence[int] = ()  # the drafts that the device has made for the sequence's next chunk
    pooled: bytes = b""  # from a pooling model: the vector of the prompt up to the chunk's end

    @property
    def new_tokens(self) -> list[int]:
        return [each.token for each in (self, *self.after_drafts) if each.token is not None]

    @property
    def failure(self) -> str | None:
        return self.error or (None if math.isfinite(self.logprob) else NOT_FINITE)
