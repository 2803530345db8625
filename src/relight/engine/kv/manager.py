"""Gives sequences their blocks, group by group. A block is sought by its key, on the device and then on the host."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from relight.core.messages import GroupLoad
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Headers
from relight.engine.kv.host_tier import HostTier, defer_saves
from relight.engine.kv.pool import Block, BlockPool
from relight.engine.kv.sealer import Sealer
from relight.engine.kv.sequence_kv import BlockList, SequenceKV
from relight.engine.step import Chunk, Copy, Step


class GroupHit(NamedTuple):
    """What one group has, and needs, for a waiting sequence."""

    first: int  # the index of the first block that the sequence needs
    found: list[Block | None]  # from there up to the position at which it resumes; None where no tier has the block
    num_blocks: int  # that it takes, from `first` on


class Hit(NamedTuple):
    """Where a waiting sequence can resume, and with which blocks."""

    position: int
    num_cached: int  # the position that the two tiers alone allow; another engine has to give the rest
    num_seen: int  # the position that the luckiest group allows; an earlier sequence shared so many tokens
    groups: list[GroupHit]
    keys: list[bytes]  # of all blocks that it may take from a cache
    num_on_device: int  # how many of those keys come before the first that it needs and the device lacks
    state: Block | None = None  # the recurrent state at `position`, if a tier has it
    num_states: int = 2  # that it takes when it is placed, if the model has any


class ResumeBlock(NamedTuple):
    """A block that a sequence holds, and that any sequence needs to go on from some position."""

    place: int  # its index among the sequence's blocks
    block: Block
    key: bytes


class KVCacheManager:
    """Finds, takes and frees sequences' blocks. Whatever is in no tier is computed again, so a miss is never an error.

    A shared block is never written, except in a group that lags, where every holder would write the same. A sequence
    that resumes within a block gets a copy of it, unless an earlier engine left that block open.

    With a keeper's `headers`, what is computed is also sealed for the next engine.
    """

    def __init__(
        self, config: CacheConfig, num_pages: int, max_step_tokens: int, headers: Headers | None = None
    ) -> None:
        self.config = config
        self.pool = BlockPool(config, num_pages, headers.device if headers else None)
        self._sealer = Sealer(config, headers.device) if headers else None
        self.host = HostTier(config, self.pool, max_step_tokens, headers)
        self.num_restored_pages = 0
        self._block_size = config.block_size
        self._policies = [group.policy for group in config.groups]
        self._freeing = [(number, policy) for number, policy in enumerate(self._policies) if policy.frees_blocks]
        self._placed: dict[int, SequenceKV] = {}  # by row
        self._refused: tuple[SequenceKV | None, int] = None, 0  # with the free pages that it needed
        self._may_save_ahead = False  # from an allocation, until the host tier has caught up
        self._copies: list[Copy] = []  # for the next step
        self._table_entries: list[tuple[int, int, int, int]] = []  # for the next step

    def still_refuses(self, kv: SequenceKV) -> bool:
        """Say whether `place` was last tried for this sequence, and there are still fewer free pages than it needed.

        That spares a lookup, which takes time in proportion to the prompt.
        """
        refused, num_needed = self._refused
        return kv is refused and self.pool.num_free < num_needed

    def find(self, kv: SequenceKV, max_position: int, *, can_pull: bool = False) -> Hit:
        """Find the last position, up to `max_position`, from which every group can resume.

        With `can_pull`, another engine has the blocks that are missing, so the position is `max_position`.
        """
        hit = self._look_up(kv, max_position, can_pull)
        if self._sealer and kv.has_output:  # It may have run on an earlier engine, which sealed it span by span.
            last = max_position - max_position % self.config.span
            for position in range(last, max(hit.position, last - self._block_size), -self.config.span):
                if self.pool.find(0, [kv.key(position)])[0]:
                    return max(hit, self._look_up(kv, position, False), key=lambda each: each.position)
        return hit

    def pages_to_place(self, hit: Hit) -> int:
        """Count the free pages that `place` needs for a hit."""
        return self._count_pages(hit, in_empty_cache=False)

    def place(self, kv: SequenceKV, hit: Hit, row: int) -> bool:
        """Give a sequence the blocks of its hit and those that its policies reserve. Return False if there is no room.

        What the device has is shared, and what the host has is copied. Missing blocks are left blank.
        """
        num_needed = self.pages_to_place(hit)
        if num_needed > self.pool.num_free:
            self._refused = kv, num_needed
            return False
        self._refused = None, 0
        found = list(filter(None, [hit.state, *(block for group in hit.groups for block in group.found)]))
        on_host = [block for block in found if block.on_host]
        on_device = [block for block in found if not block.on_host]
        self.host.pool.hold(on_host)  # so that no save takes their pages before they are copied
        self.pool.hold(on_device)
        kv.row, kv.groups = row, [BlockList(group.first) for group in hit.groups]
        kv.resume_points |= {hit.position, hit.num_seen}
        self._placed[row] = kv
        self._take_hit(kv, hit)
        self.pool.release(on_device)
        self.host.pool.release(reversed(on_host))
        return True

    def grow(self, kv: SequenceKV, end: int) -> int:
        """Make room for known tokens up to position `end`, as far as there are free pages. Return the capacity."""
        kv.capacity = self.take_blocks(kv, end)
        return kv.capacity

    def take_blocks(self, kv: SequenceKV, end: int, reserve: int = 0) -> int:
        """Take blocks up to position `end` as far as `reserve` pages stay free, and return where the blocks end."""
        while kv.blocks_end < end:
            index = kv.blocks_end // self._block_size
            lacking = [number for number, held in enumerate(kv.groups) if held.end == index]
            num_pages = sum(self.config.groups[number].pages_per_block for number in lacking)
            if num_pages + reserve + self._headroom(kv) > self.pool.num_free:
                break
            for number in lacking:
                self._append(kv, self._allocate(number))
            kv.blocks_end += self._block_size
        return kv.blocks_end

    def take_spare_blocks(self, kv: SequenceKV, end: int) -> int:
        """Take blocks up to position `end`, while every running sequence could still take its next block or state."""
        reserve = len(self._placed) * (self.config.pages_per_block + self.config.recurrent.state)
        return self.take_blocks(kv, end, reserve)

    def take_for_drafts(self, kv: SequenceKV, end: int) -> int:
        """Make room for drafts after a sequence's newest chunk, up to position `end`. Return how far they may go."""
        return self.take_spare_blocks(kv, end)

    def note_chunk(self, kv: SequenceKV, chunk: Chunk) -> None:
        """Tell a sequence's new chunk which recurrent states it reads and writes."""

    def blocks_to_resume(self, kv: SequenceKV, position: int) -> list[list[ResumeBlock]]:
        """List a sequence's blocks that `CacheConfig.count_blocks_to_resume` counts."""
        position = self.config.resume_position(position)
        keys, listed = kv.keys(position), []
        for policy, held in zip(self._policies, kv.groups, strict=True):
            if not policy.lags:
                blocks = held.between(policy.first_needed(position), len(keys))
                listed.append([ResumeBlock(index, block, keys[index]) for index, block in blocks])
        return listed

    def list_found(self, hit: Hit) -> list[list[Block | None]]:
        """List what the two tiers had of each of the `blocks_to_resume` at a hit's position."""
        return [group.found for policy, group in zip(self._policies, hit.groups, strict=True) if not policy.lags]

    def will_free(self, kv: SequenceKV, end: int) -> bool:
        """Say whether committing a sequence up to position `end` will let go of blocks."""
        end -= end % self._block_size
        return any(policy.first_needed(end) > kv.groups[number].first for number, policy in self._freeing)

    def commit(self, kv: SequenceKV, end: int, known_end: int) -> None:
        """Publish the blocks that a step has filled up to position `end`, and let go of those that no token will read.

        A block that is let go stays findable until it is evicted, so a sequence with the same prefix can resume there.
        A window stays whole for the start of the block in hand, where the sequence may have to go on after a crash.
        `known_end` is that of the step's chunk.
        """
        if self._sealer:
            self._sealer.seal_blocks(kv, end)
        size = self._block_size
        start_index, end_index = kv.num_committed // size, end // size
        if start_index < end_index:
            for held in kv.groups:
                for index, block in held.between(start_index, end_index):
                    self.pool.publish(kv.key((index + 1) * size), block)
        kv.num_committed = end
        for number, policy in self._freeing:
            held = kv.groups[number]
            if (count := policy.first_needed(end_index * size) - held.first) > 0:
                for index, block in held.between(held.first, held.first + count):
                    self.pool.release([block], keep=policy.is_worth_keeping(index, kv.resume_points))
                del held.blocks[:count]
                held.first += count

    def publish_tail(self, kv: SequenceKV, end: int) -> None:
        """Let a sequence with the same tokens find the partly filled blocks in which `tokens[:end]` end."""
        if end % self._block_size:
            key, index = kv.key(end), end // self._block_size
            for held in kv.groups:
                for _, block in held.between(index, index + 1):
                    self.pool.publish(key, block)

    def expect_back(self, kv: SequenceKV) -> None:
        """Note that a sequence which is about to be released will be placed again."""
        if kv.num_committed == len(kv.tokens) - 1:
            self.publish_tail(kv, kv.num_committed)

    def release(self, kv: SequenceKV) -> None:
        """Let go of all of a sequence's blocks."""
        self.release_blocks((index, block) for held in kv.groups for index, block in enumerate(held.blocks, held.first))
        del self._placed[kv.row]
        kv.row, kv.groups = -1, []
        kv.blocks_end = kv.capacity = kv.num_committed = 0

    def release_blocks(self, indexed: Iterable[tuple[int, Block]]) -> None:
        """Let go of a sequence's blocks, each given after its index, so that its end is evicted before its start.

        Without its start, the end of a sequence is of no use.
        """
        self.pool.release(block for _, block in sorted(indexed, key=lambda pair: -pair[0]))

    def forget(self) -> None:
        """Evict all that no sequence holds, from both tiers."""
        self.pool.forget()
        self.host.pool.forget()

    def group_loads(self) -> tuple[GroupLoad, ...]:
        as_tokens, count_pages = self.config.as_tokens, self.pool.count_pages
        names = enumerate(self.config.group_names)
        return tuple(GroupLoad(name, *map(as_tokens, count_pages(group))) for group, name in names)

    def fill_step(self, step: Step) -> None:
        """Give a step, whose chunks and pulls are settled, the copies and table entries that it needs."""
        ops = step.kv
        ops.table_entries, self._table_entries = self._table_entries, []
        ops.copies, self._copies = self._copies, []
        if self._sealer:
            ops.completed = self._sealer.list_completed(step, self._placed)
        if ops.copies:
            defer_saves(ops, self._written_pages(step))
        if self._may_save_ahead and step.chunks:
            saves = self.host.save_ahead(step.num_tokens)
            ops.saves_ahead += saves
            self._may_save_ahead = bool(saves)
        self.host.end_step()

    def undo_step(self) -> None:
        """Forget the copies of the newest step, which has failed. The caller releases every sequence."""
        self.host.undo_step()

    def _headroom(self, kv: SequenceKV) -> int:
        """Return the pages that a sequence's blocks must leave free."""
        return 0

    def _look_up(self, kv: SequenceKV, max_position: int, can_pull: bool) -> Hit:
        max_position = self.config.resume_position(max_position)
        keys = kv.keys(max_position)
        found = [self._find_in_tiers(group, keys) for group in range(len(self._policies))]
        hit = self._make_hit(kv, keys, found, max_position, can_pull)
        if self._count_pages(hit, in_empty_cache=True) <= self.pool.num_pages:
            return hit
        for blocks in found:  # Not even an empty cache holds the sequence beside the blocks that it would copy.
            blocks[-1] = None
        return self._make_hit(kv, keys, found, max_position, can_pull)

    def _find_in_tiers(self, group: int, keys: list[bytes]) -> list[Block | None]:
        on_device = self.pool.find(group, keys)
        if not self.host.pool.num_pages:
            return on_device
        return [near or far for near, far in zip(on_device, self.host.pool.find(group, keys), strict=True)]

    def _make_hit(
        self, kv: SequenceKV, keys: list[bytes], found: list[list[Block | None]], max_position: int, can_pull: bool
    ) -> Hit:
        num_cached = self._longest_common_hit(found, max_position)
        return self._describe_hit(kv, keys, found, max_position if can_pull else num_cached, num_cached, max_position)

    def _describe_hit(
        self,
        kv: SequenceKV,
        keys: list[bytes],
        found: list[list[Block | None]],
        position: int,
        num_cached: int,
        max_position: int,
    ) -> Hit:
        size = self._block_size
        num_on_device = end = -(-position // size)
        groups, num_seen = [], num_cached
        for policy, blocks in zip(self._policies, found, strict=True):
            first = policy.first_needed(position)
            reserved = -(-policy.reserved_end(position, len(kv.tokens)) // size)
            groups.append(GroupHit(first, blocks[first:end], reserved - first))
            if not policy.lags:
                elsewhere = (index for index in range(first, end) if not _is_on_device(blocks[index]))
                num_on_device = min(num_on_device, next(elsewhere, end))
                num_seen = max(num_seen, policy.longest_hit(blocks, max_position))
        return Hit(position, num_cached, num_seen, groups, keys, num_on_device)

    def _longest_common_hit(self, found: list[list[Block | None]], max_position: int) -> int:
        """Ask the groups in turn until all agree, since one that can resume at a position may not at an earlier one."""
        position, num_agreeing = max_position, 0
        groups = itertools.cycle(zip(self._policies, found, strict=True))
        while num_agreeing < len(found):
            policy, blocks = next(groups)
            longest = policy.longest_hit(blocks, position)
            num_agreeing = num_agreeing + 1 if longest == position else 1
            position = longest
        return position

    def _count_pages(self, hit: Hit, *, in_empty_cache: bool) -> int:
        """Count the free pages that `place` takes: for new blocks, and for the idle ones that it shares or copies."""
        num_pages, (num_full, rest) = 0, divmod(hit.position, self._block_size)
        for group, (first, found, num_blocks) in zip(self.config.groups, hit.groups, strict=True):
            on_device = [block for block in found if block and not block.on_host]
            num_shared = sum(map(_is_on_device, found[: num_full - first]))  # a partly filled block is copied
            num_shared += bool(rest and _is_open_at(found[-1], rest))
            num_idle = len(on_device) if in_empty_cache else sum(not block.num_holders for block in on_device)
            num_pages += (num_blocks - num_shared + num_idle) * group.pages_per_block
        return num_pages

    def _take_hit(self, kv: SequenceKV, hit: Hit) -> None:
        num_shared = [self._take_group(kv, number, group, hit.position) for number, group in enumerate(hit.groups)]
        kv.blocks_end = kv.capacity = min(held.end for held in kv.groups) * self._block_size
        kv.num_committed = kv.num_summed = min(num_shared) * self._block_size  # a copy counts once its step succeeds

    def _take_group(self, kv: SequenceKV, group: int, hit: GroupHit, position: int) -> int:
        """Fill one of a sequence's block lists. Return the index of its first block that is not shared."""
        num_full, rest = divmod(position, self._block_size)
        first_private = num_full
        shared = list(filter(None, itertools.takewhile(_is_on_device, hit.found[: num_full - hit.first])))
        self.pool.hold(shared)  # A long hit is nearly all of this kind, so it is taken at once.
        self._extend(kv, group, shared)
        indices = range(hit.first + len(shared), hit.first + hit.num_blocks)
        for index, source in itertools.zip_longest(indices, hit.found[len(shared) :]):
            if source and not source.on_host and index < num_full:
                self.pool.hold([source])
                self._append(kv, source)
                continue
            first_private = min(first_private, index)
            if source and index == num_full and _is_open_at(source, rest):
                source.open_at = source.serial = source.num_summed = 0  # It may get other tokens, so it is sealed anew.
                self.pool.hold([source])
                self._append(kv, source)
                continue
            block = self._allocate(group)
            self._append(kv, block)
            if source:
                # In a partly filled block, what follows the position is another sequence's.
                self._copy(source, block, self._block_size if index < num_full else rest)
        return first_private

    def _copy(self, source: Block, target: Block, num_tokens: int) -> None:
        kind: Literal["restore", "clone"] = "restore" if source.on_host else "clone"
        self._copies += [Copy(kind, *pair) for pair in zip(source.pages, target.pages, strict=True)]
        target.num_written = min(source.num_written, num_tokens)
        if source.on_host:
            self.num_restored_pages += len(source.pages)

    def _allocate(self, group: int) -> Block:
        self._may_save_ahead = True
        return self.pool.allocate(group, self._save)

    def _save(self, block: Block) -> None:
        self._copies += self.host.save(block)

    def _append(self, kv: SequenceKV, block: Block) -> None:
        self._extend(kv, block.group, [block])

    def _extend(self, kv: SequenceKV, group: int, blocks: list[Block]) -> None:
        held, row, first_table = kv.groups[group], kv.row, self.config.first_tables[group]
        for part in range(self.pool.pages_per_block[group]):
            table = first_table + part
            self._table_entries += [(table, row, at, block.pages[part]) for at, block in enumerate(blocks, held.end)]
        held.blocks += blocks

    def _written_pages(self, step: Step) -> Iterator[int]:
        size = self._block_size
        for pull in step.kv.pulls:
            for target in pull.targets:
                yield from target.pages
        for chunk in step.chunks + step.draft_chunks:
            for held in self._placed[chunk.row].groups:
                stop = held.end if chunk.num_proposed else -(-chunk.end // size)
                for _, block in held.between((chunk.start - chunk.slack) // size, stop):
                    yield from block.pages


def _is_on_device(block: Block | None) -> bool:
    return block is not None and not block.on_host


def _is_open_at(block: Block | None, num_tokens: int) -> bool:
    return block is not None and not block.on_host and block.open_at == num_tokens
