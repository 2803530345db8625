"""The passes in which a draft model or a draft head makes its drafts, as chunks.

They follow the step's verdict on the device, so each moves back by as many drafts as the step rejects.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from relight.core.model import ModelSpec
from relight.engine.step import Chunk, on_device


@dataclass(frozen=True)
class DraftPasses:
    """`DraftHeadSpec` describes the heads' methods.

    A draft model takes a pass for each draft. The first has the two newest tokens, since the last draft of the round
    before, which may now stand, was never fed to it.
    """

    method: Literal["model", "mtp", "assistant", "dflash"]
    max_drafts: int
    mask_token: int = 0

    @classmethod
    def of(cls, drafter: ModelSpec, max_drafts: int) -> "DraftPasses":
        head = drafter.as_head
        return cls(head.method, max_drafts, head.mask_token) if head else cls("model", max_drafts)

    @property
    def drafts_at_once(self) -> bool:
        """Whether one pass makes all drafts, each from a token of its own after the first."""
        return self.method == "dflash"

    @property
    def max_tokens(self) -> int:
        """The most tokens that a sequence has in one pass."""
        return {"model": 2, "dflash": 1 + self.max_drafts}.get(self.method, 1)

    def reach(self, count: int) -> int:
        """Return how many positions past a chunk's end are written to while `count` drafts are made after it."""
        return {"assistant": 0, "dflash": self.max_tokens}.get(self.method, count)

    def list_passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """List the passes for chunks whose own place is settled, and which want ever fewer drafts."""
        depths = range(1 if self.drafts_at_once else chunks[0].num_proposed)
        return [[self._make_chunk(chunk, depth) for chunk in chunks if chunk.num_proposed > depth] for depth in depths]

    def _make_chunk(self, chunk: Chunk, depth: int) -> Chunk:
        start, tokens, earlier = chunk.end + depth, [on_device(depth)], []
        if self.method == "assistant":
            start = chunk.end - 1
        elif self.method == "dflash":
            tokens += [self.mask_token] * self.max_drafts
        elif self.method == "model" and not depth:
            *earlier, last = chunk.tokens[-1 - len(chunk.drafts) :]
            start, tokens = start - 1, [last, *tokens]
        place = {"start": start, "end": start + len(tokens), "slack": len(chunk.drafts)}
        return replace(chunk, **place, tokens=tokens, earlier=earlier, drafts=(), states=None)
