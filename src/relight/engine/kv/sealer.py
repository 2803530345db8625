"""Seals what a keeper's cache holds, a span of tokens at a time, so that the next engine can use it.

Every rank gives a span its checksum in the step that completes it. When that step commits, a header names its tokens.
"""

import secrets
from collections.abc import Mapping

from relight.core.options import MAX_DRAFTS
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Header, HeaderTable
from relight.engine.kv.pool import Block
from relight.engine.kv.sequence_kv import SequenceKV, State
from relight.engine.step import Spans, Step


class Sealer:
    """No step that is scheduled once a span has its header sums it again, so later damage cannot pass for content."""

    def __init__(self, config: CacheConfig, headers: HeaderTable) -> None:
        self._headers = headers
        self._block_size, self._span, self._spans_per_block = config.block_size, config.span, config.spans_per_block
        self._lags = [group.policy.lags for group in config.groups]
        self._has_draft_model = any(self._lags)
        self._next_serial = 1 + secrets.randbits(62)  # far from those of earlier engines

    def list_completed(self, step: Step, placed: Mapping[int, SequenceKV]) -> list[Spans]:
        """List the spans that a step completes, and those that were copied into its sequences' blocks.

        A span that may end with drafts is listed too. It gets a header only if they stand, and is listed again.
        """
        completed, span = list[Spans](), self._span
        for chunk in step.chunks:
            kv = placed[chunk.row]
            if kv.num_summed // span < chunk.end // span:
                completed += self._list_blocks(kv, kv.num_summed, chunk.end)
            kv.num_summed = chunk.known_end
            if self._has_draft_model and chunk.num_proposed:  # What that writes counts once its round is committed.
                completed += self._list_blocks(kv, chunk.known_end - 2 * (1 + MAX_DRAFTS), chunk.end, lagging=True)
            for _, block in kv.states.pending if kv.states else ():
                if not block.serial:
                    completed.append(self._spans(block, 0, self._block_size))
        for chunk in step.draft_chunks:
            completed += self._list_blocks(placed[chunk.row], chunk.start, chunk.end, lagging=True)
        return completed

    def seal_blocks(self, kv: SequenceKV, end: int) -> None:
        """Write the headers for a step that has brought a sequence from `kv.num_committed` to `end`."""
        size, last = self._block_size, end - end % self._span
        if last > kv.num_committed:
            for position in range((kv.num_committed // size + 1) * size, last, size):
                self._seal_position(kv, position)
            self._seal_position(kv, last)

    def seal_state(self, kv: SequenceKV, state: State) -> None:
        """Write the headers for a state that has been committed, and for the blocks in which its tokens end."""
        block = state.block
        header = Header(block.serial, block.group, self._spans_per_block - 1, kv.key(state.position))
        self._headers.write(block.pages[0], header)
        self._seal_position(kv, state.position)

    def _seal_position(self, kv: SequenceKV, position: int) -> None:
        key, (index, offset) = kv.key(position), divmod(position - 1, self._block_size)
        for lags, held in zip(self._lags, kv.groups, strict=True):
            for _, block in held.between(index, index + 1):
                self._headers.write(block.pages[0], Header(self._serial(block), block.group, offset // self._span, key))
                if not lags:
                    block.num_summed = max(block.num_summed, offset + 1)

    def _list_blocks(self, kv: SequenceKV, start: int, end: int, *, lagging: bool = False) -> list[Spans]:
        """List the spans between two positions. With `lagging`, only those of the groups that lag."""
        size, span, listed = self._block_size, self._span, []
        for lags, held in zip(self._lags, kv.groups, strict=True):
            if lagging and not lags:
                continue
            for index, block in held.between(start // size, -(-end // size)):
                if lags:  # Whatever counts as written is final.
                    first, last = block.num_summed, block.num_written
                    block.num_summed = max(first, last)
                else:
                    first, last = max(block.num_summed, start - index * size), min(end - index * size, size)
                if first // span < last // span:
                    listed.append(self._spans(block, first, last))
        return listed

    def _spans(self, block: Block, first: int, last: int) -> Spans:
        return Spans(block.group, block.pages, self._serial(block), first // self._span, last // self._span)

    def _serial(self, block: Block) -> int:
        if not block.serial:
            block.serial = self._next_serial
            self._next_serial += len(block.pages)
        return block.serial
