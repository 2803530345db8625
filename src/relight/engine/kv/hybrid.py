"""The cache of a model that has recurrent layers beside its attention.

A state is never overwritten. Each step starts from the sequence's newest state, and writes a new one only if it
completes an interval of `STATE_INTERVAL` known tokens. The tokens since then, drafts included, lie in the sequence's
tail. So nothing is ever rewound: not for a rejected draft, a preemption, an undone step or another sample.

States and tails are pages of the one pool, so there are no slots to run out of. A sequence is admitted if there is room
for a tail and two states. One that finds no room for its next state stops a token short of it, and then waits or
preempts as it would for a block. The host tier and the hand-over move states as they move blocks. A tail is never
moved: whoever resumes computes the tokens after the state again.
"""

from collections.abc import Iterator

from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, TAIL_TOKENS
from relight.engine.kv import policies
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Headers
from relight.engine.kv.manager import Hit, KVCacheManager, ResumeBlock
from relight.engine.kv.pool import SCRATCH_PAGE, Block
from relight.engine.kv.sequence_kv import SequenceKV, SequenceStates, State
from relight.engine.step import Chunk, ChunkStates, Step

REWRITTEN_TOKENS = 32  # at the end of a prompt or of a reply, which a chat template may rewrite in the next turn
REPLY_INTERVAL = 64  # tokens between the states that a reply keeps for a while


def make_cache_manager(
    config: CacheConfig, num_pages: int, max_step_tokens: int, headers: Headers | None = None
) -> KVCacheManager:
    kind = HybridCacheManager if config.recurrent.state else KVCacheManager
    return kind(config, num_pages, max_step_tokens, headers)


class HybridCacheManager(KVCacheManager):
    """Adds recurrent states to the blocks. They come from the same pool, and are found by the same keys.

    A state is as large as thousands of tokens' KV, so only these are published:

    - one before the generation prompt, and one before the last tokens of the reply, for a chat's next turn;
    - the last within the prompt, for its other samples;
    - one where a prefix ends that other prompts share, and one at regular intervals;
    - the last of all, when the sequence finishes or is preempted.

    A shared prefix's state is held for as long as its blocks are, since a full cache soon evicts whatever is idle.
    """

    def __init__(
        self, config: CacheConfig, num_pages: int, max_step_tokens: int, headers: Headers | None = None
    ) -> None:
        super().__init__(config, num_pages, max_step_tokens, headers)
        self._state_pages = config.recurrent.state
        self._new_states: dict[int, tuple[int, ...]] = {}  # for the next step, by their first pages

    def grow(self, kv: SequenceKV, end: int) -> int:
        states = _states_of(kv)
        self._grow(kv, end)
        if states.shared and kv.capacity < end and len(self._placed) == 1:  # No sequence is left to give way to it.
            self.pool.release(each.block for each in states.shared)
            states.shared.clear()
            self._grow(kv, end)
        return kv.capacity

    def take_for_drafts(self, kv: SequenceKV, end: int) -> int:
        """Keep the drafts within the tail, which also has those of a round in flight."""
        tail_end = _states_of(kv).position + TAIL_TOKENS - 1
        return min(self.take_spare_blocks(kv, min(end, tail_end)), tail_end)

    def note_chunk(self, kv: SequenceKV, chunk: Chunk) -> None:
        states, last = _states_of(kv), self.config.resume_position(chunk.known_end)
        start = states.newest
        chunk.states = ChunkStates(
            states.position, start.block.pages[0] if start else SCRATCH_PAGE, states.tail.pages[0]
        )
        if last <= states.position:
            return
        assert states.blank, "the capacity ends before a state that has no memory"
        written, max_optional = [], MAX_STATE_WRITES - 1
        for position in self._positions_to_publish(kv, states.position, last)[-max_optional:]:
            if self.pool.num_free >= 2 * self._state_pages:  # One is left for the sequences that must write theirs.
                written.append(State(position, self._allocate(self.config.state_group)))
        written.append(State(last, states.blank))
        chunk.states.writes = [(position, block.pages[0]) for position, block in written]
        states.pending += written
        states.blank = None
        self._update_capacity(kv)

    def blocks_to_resume(self, kv: SequenceKV, position: int) -> list[list[ResumeBlock]]:
        states, position = _states_of(kv), self.config.resume_position(position)
        held = [each.block for each in (states.committed, *states.pending) if each and each.position == position]
        index = max(position - 1, 0) // self._block_size
        return [*super().blocks_to_resume(kv, position), [ResumeBlock(index, each, kv.key(position)) for each in held]]

    def list_found(self, hit: Hit) -> list[list[Block | None]]:
        return [*super().list_found(hit), [hit.state] if hit.position else []]

    def will_free(self, kv: SequenceKV, end: int) -> bool:
        states = _states_of(kv)
        return len(states.pending) + bool(states.committed) > 1 or super().will_free(kv, end)

    def commit(self, kv: SequenceKV, end: int, known_end: int) -> None:
        super().commit(kv, end, known_end)
        states = _states_of(kv)
        while states.pending and states.pending[0].position <= known_end:  # A later step writes any beyond that.
            if previous := states.committed:
                self._leave_behind(kv, previous)
            state = states.committed = states.pending.pop(0)
            if self._sealer:
                self._sealer.seal_state(kv, state)
            state.block.is_shared |= state.position in self._shared_ends(kv)
            if state.position in (states.resumed_at, self._prompt_end(kv)) or self._is_kept(kv, state.position):
                self._publish(kv, state)
        while len(states.in_reply) > 1 and states.in_reply[1].position + REWRITTEN_TOKENS <= end:
            self.pool.evict(states.in_reply.pop(0).block)

    def publish_tail(self, kv: SequenceKV, end: int) -> None:
        """Do nothing, since a partly filled block is of use only with a state, and is published with that."""

    def expect_back(self, kv: SequenceKV) -> None:
        if state := _states_of(kv).committed:
            state.block.is_worth_saving = True

    def release(self, kv: SequenceKV) -> None:
        """Let go of all that a sequence holds. Its newest state serves a chat's next turn, a beam or its own return."""
        states = _states_of(kv)
        self.pool.release(filter(None, [states.tail, states.blank, *(each.block for each in states.pending)]))
        self._renew_prompt_state(kv)
        for state in states.in_reply:
            self._allow_saving(kv, state)
        if states.committed:
            if states.committed.position <= kv.num_committed:
                self._publish(kv, states.committed)
            self.pool.release([states.committed.block])
        self.pool.release(each.block for each in states.shared)
        kv.states = None
        super().release(kv)

    def fill_step(self, step: Step) -> None:
        step.kv.new_states = list(self._new_states.values())
        self._new_states.clear()
        super().fill_step(step)

    def _grow(self, kv: SequenceKV, end: int) -> None:
        states, end = _states_of(kv), min(end, self.take_blocks(kv, end))
        if end >= states.position + STATE_INTERVAL and not states.blank and self.pool.num_free >= self._state_pages:
            states.blank = self._allocate(self.config.state_group)
        self._update_capacity(kv)

    def _update_capacity(self, kv: SequenceKV) -> None:
        """Stop short of a state that has no memory, and at a shared prefix's end, whose state then needs no more."""
        states = _states_of(kv)
        limits = [end for end in self._shared_ends(kv) if end > states.position]
        if not states.blank:
            limits.append(states.position + STATE_INTERVAL - 1)
        kv.capacity = min([kv.blocks_end, *limits])

    def _headroom(self, kv: SequenceKV) -> int:
        """Leave room for the two states with which a sequence advances, or more blocks would be of no use to it."""
        states = _states_of(kv)
        return max(2 - len(states.pending) - bool(states.committed) - bool(states.blank), 0) * self._state_pages

    def _leave_behind(self, kv: SequenceKV, state: State) -> None:
        """Let go of a state that a newer one has replaced. One within the reply stays until it is replaced in turn."""
        states, is_kept = _states_of(kv), self._is_kept(kv, state.position)
        if state.block.is_shared and state.block.keys:
            states.shared.append(state)
            return
        last_kept = states.in_reply[-1].position if states.in_reply else kv.prompt_len - REPLY_INTERVAL
        if state.position >= last_kept + REPLY_INTERVAL and not is_kept and not state.block.keys:
            self._publish(kv, state)
            state.block.is_worth_saving = False  # unless the reply ends before it is replaced
            states.in_reply.append(state)
            is_kept = True
        self.pool.release([state.block], keep=is_kept)
        self._renew_prompt_state(kv)

    def _renew_prompt_state(self, kv: SequenceKV) -> None:
        """Keep the state before the generation prompt from ageing during the reply, since the next turn may need it."""
        position = self._before_generation_prompt(kv)
        if position > 0 and (block := self.pool.find(self.config.state_group, [kv.key(position)])[0]):
            self.pool.renew(block)

    def _is_kept(self, kv: SequenceKV, position: int) -> bool:
        """Say whether other sequences are expected to go on from the state at `position`."""
        if position % policies.RESUME_INTERVAL == 0 or position == self._before_generation_prompt(kv):
            return True
        return position in self._resume_points(kv)

    def _before_generation_prompt(self, kv: SequenceKV) -> int:
        return self._block_start(kv.prompt_len - REWRITTEN_TOKENS)

    def _resume_points(self, kv: SequenceKV) -> set[int]:
        return {self._block_start(point) for point in kv.resume_points if point < kv.prompt_len}

    def _shared_ends(self, kv: SequenceKV) -> list[int]:
        """Return where the prefixes end that other prompts share, and for which the sequence found no state."""
        return [position for position in self._resume_points(kv) if position > _states_of(kv).resumed_at]

    def _block_start(self, position: int) -> int:
        return self.config.resume_position(position - position % self._block_size)

    def _prompt_end(self, kv: SequenceKV) -> int:
        """Return the position from which the other samples of a prompt go on. That state is spare until they do."""
        return self.config.resume_position(kv.prompt_len - 1)

    def _positions_to_publish(self, kv: SequenceKV, after: int, before: int) -> list[int]:
        interval = policies.RESUME_INTERVAL
        regular = range(after - after % interval, before, interval)
        positions = {*regular, self._before_generation_prompt(kv), self._prompt_end(kv)}
        return sorted(position for position in positions if after < position < before)

    def _publish(self, kv: SequenceKV, state: State) -> None:
        self.pool.publish(kv.key(state.position), state.block)
        super().publish_tail(kv, state.position)
        self._allow_saving(kv, state)

    def _allow_saving(self, kv: SequenceKV, state: State) -> None:
        """Let the host tier take a state that is shared, or no larger than the KV whose prefill it spares.

        Otherwise every short request would copy several states, at more cost than their hits could repay.
        """
        shared = _states_of(kv).shared
        num_spared = state.position - (shared[-1].position if shared else 0)
        state.block.is_worth_saving |= state.block.is_shared or num_spared >= self.config.as_tokens(self._state_pages)

    def _make_hit(
        self, kv: SequenceKV, keys: list[bytes], found: list[list[Block | None]], max_position: int, can_pull: bool
    ) -> Hit:
        num_cached, with_tails = self._find_last_state(kv, keys, found, max_position)
        position = max_position if can_pull else num_cached
        hit = self._describe_hit(kv, keys, found if can_pull else with_tails, position, num_cached, max_position)
        if position and hit.num_seen - position <= REWRITTEN_TOKENS + self._block_size:
            hit = hit._replace(num_seen=position)  # This is a chat's next turn, and no prefix that others will share.
        [state] = self._find_in_tiers(self.config.state_group, [kv.key(position)])
        # After a crash in a full cache, a second state for every decode would evict the blocks of the last ones.
        was_decoding = state and state.was_held and len(kv.tokens) - position <= STATE_INTERVAL
        return hit._replace(state=state, num_states=1 if was_decoding else 2)

    def _find_last_state(
        self, kv: SequenceKV, keys: list[bytes], found: list[list[Block | None]], max_position: int
    ) -> tuple[int, list[list[Block | None]]]:
        """Return the last position with a state from which attention can resume too, and the blocks for that.

        A state within a block is near where a sequence or a prompt ended, so it is sought only near the match's end.
        """
        size = self._block_size
        num_matched = self._longest_common_hit(found, max_position) // size
        nearby = range(self.config.resume_position(min((num_matched + 1) * size, max_position)), 0, -STATE_INTERVAL)
        for position in nearby[: (size + REWRITTEN_TOKENS + 2 * REPLY_INTERVAL) // STATE_INTERVAL]:
            key, index = kv.key(position), (position - 1) // size
            if self._find_in_tiers(self.config.state_group, [key])[0]:
                with_tails = [blocks.copy() for blocks in found]
                for group, blocks in enumerate(with_tails):
                    blocks[index] = blocks[index] or self._find_in_tiers(group, [key])[0]
                if self._longest_common_hit(with_tails, position) == position:
                    return position, with_tails
        states = self._find_in_tiers(self.config.state_group, keys[:num_matched])
        for index in reversed(range(num_matched)):
            position = (index + 1) * size
            if states[index] and self._longest_common_hit(found, position) == position:
                return position, found
        return 0, found

    def _count_pages(self, hit: Hit, *, in_empty_cache: bool) -> int:
        """Count two states even where one is shared or not yet needed, so that the running sequences can take turns."""
        return (
            super()._count_pages(hit, in_empty_cache=in_empty_cache)
            + hit.num_states * self._state_pages
            + self.config.recurrent.tail
        )

    def _take_hit(self, kv: SequenceKV, hit: Hit) -> None:
        super()._take_hit(kv, hit)
        states = kv.states = SequenceStates(self._allocate(self.config.tail_group), resumed_at=hit.position)
        if hit.state and not hit.state.on_host:
            self.pool.hold([hit.state])
            states.committed, hit.state.was_held = State(hit.position, hit.state), False
            self._new_states[hit.state.pages[0]] = hit.state.pages  # It may be one that an earlier engine made.
        elif hit.position:
            states.pending.append(State(hit.position, self._allocate(self.config.state_group)))
            if hit.state:
                self._copy(hit.state, states.pending[0].block, 0)
                states.pending[0].block.is_shared = hit.state.is_shared
        if hit.num_states == 1:
            self._update_capacity(kv)
        else:
            states.blank = self._allocate(self.config.state_group)

    def _allocate(self, group: int) -> Block:
        block = super()._allocate(group)
        if group >= self.config.state_group:
            block.is_worth_saving = False
            self._new_states[block.pages[0]] = block.pages
        return block

    def _written_pages(self, step: Step) -> Iterator[int]:
        yield from super()._written_pages(step)
        for chunk in step.chunks:
            states = _states_of(self._placed[chunk.row])
            for block in states.tail, *(each.block for each in states.pending):
                yield from block.pages


def _states_of(kv: SequenceKV) -> SequenceStates:
    assert kv.states, "only a sequence that is placed has states"
    return kv.states
