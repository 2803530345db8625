"""Decides what each step computes. It has no phases: prefill, decode and replay are all tokens not yet computed."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator

from relight.core.messages import Load, Progress
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.schedule.blocks import BlockPool
from relight.engine.schedule.budget import Budget
from relight.engine.schedule.drafts.rounds import Rounds
from relight.engine.schedule.handover import Leases, Pulls
from relight.engine.schedule.host_tier import HostTier
from relight.engine.schedule.queue import Queue
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk, Copy, Result, Step


class Scheduler:
    """Steps are committed in the order in which they were scheduled, and several may be in flight.

    Every sequence fits an empty cache, and the oldest running one may evict all others, so something always advances;
    at the latest once the leases have ended, which takes nothing of this engine.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        rope: Rope | None = None,
        num_stages: int = 1,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.host = HostTier(self.pool, math.ceil(max_num_batched_tokens / block_size))
        self.leases, self.pulls = Leases(self.pool), Pulls(block_size)
        self.budget = Budget(max_num_batched_tokens)
        self.rounds: Rounds | None = None  # if tokens are drafted
        self.num_preemptions = 0
        self.num_computed_tokens = 0
        self.num_retried_steps = 0
        self._rope = rope
        self._num_stages = num_stages
        self._sequences: dict[int, Sequence] = {}
        self._waiting = Queue()
        self._crowded = False  # whether the first waiting sequence last found no room
        # A lookup takes time in proportion to the prompt, so a sequence that found no room is not looked up again
        # until it has the free blocks that it needed, or another sequence has started.
        self._refused: tuple[Sequence | None, int] = None, 0
        self._copies: list[Copy] = []  # for the next step
        self._running: list[Sequence] = []  # oldest first
        self._free_rows = list(reversed(range(max_num_seqs)))
        # A sequence that lacks a block which a running one is about to compute follows that leader: it leaves the
        # queue until the leader has computed its prompt. So `n` samples, or a shared system prompt, are computed once.
        self._leaders: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, tuple[list[bytes], list[Sequence]]] = {}  # a leader's keys and followers

    def __len__(self) -> int:
        return len(self._sequences)

    def load(self, peak_memory: int = 0) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self) - len(self._running),
            held_tokens=self.pool.num_held * self.block_size,
            host_tokens=(self.host.pool.num_blocks - self.host.pool.num_blank) * self.block_size,
            token_budget=self.budget.tokens,
            preemptions=self.num_preemptions,
            computed_tokens=self.num_computed_tokens,
            retried_steps=self.num_retried_steps,
            restored_tokens=self.host.num_restored * self.block_size,
            peak_memory=peak_memory,
            **vars(self.rounds.counts) if self.rounds else {},
        )

    def submit(self, record: Record) -> None:
        sequence = self._sequences[record.id] = Sequence(record, self.block_size, self._rope)
        self._waiting.push(sequence)

    def abort(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._retire(sequence)
        self.leases.end(sequence_id)

    def schedule(self) -> Step | None:
        self.leases.expire()
        self.pulls.expire()
        if self.rounds and self.rounds.holds_back(self._running):
            return None
        if self._crowded:
            self._share_the_batch()
        step, budget, preemptions = Step(), self.budget.tokens, self.num_preemptions
        for sequence in self._due():  # growing may shorten the list of those running, from its end
            count = min(sequence.num_unscheduled, budget)
            if count and self._grow(sequence, sequence.num_scheduled + count, step):
                budget -= self._assign(sequence, count, step)
        self._crowded = not self._free_rows
        while budget and preemptions == self.num_preemptions and (admitted := self._admit_next(step)):
            if not admitted.pull:
                budget -= self._assign(admitted, min(admitted.num_unscheduled, budget), step)
        if not (step.chunks or step.pulls or self.pulls.dropped):
            return None
        if self.rounds:
            self.rounds.extend(step, budget, self.budget.tokens, functools.partial(self._take_blocks, step=step))
        step.chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        self.host.order_copies(step, self._copies, self.block_size)
        step.dropped, self.pulls.dropped, self._copies = self.pulls.dropped, [], []
        return step

    def commit(self, step: Step, results: list[Result]) -> list[Progress]:
        """Take in a step that succeeded, and return what the front must hear of it."""
        self.num_computed_tokens += step.num_tokens
        progress: list[Progress | None] = []
        for chunk, result in zip(step.chunks, results, strict=True):
            if chunk.epoch != chunk.sequence.epoch:
                continue
            if self.rounds and chunk.drafts:
                progress += self._commit_verified(chunk, self.rounds.verify(chunk, result))
            else:
                progress.append(self._commit(chunk, result))
        if self.rounds:
            self.rounds.note_landing(step)
        return [item for item in progress if item]

    def undo(self, step: Step) -> None:
        """Forget a step that ran out of memory, once all before it are committed, and make the next ones smaller.

        It may have changed any sequence's state on the device, so all are placed again, and find their blocks cached.
        """
        self.host.undo(step)
        self.pulls.dropped += step.dropped
        if self.rounds:
            self.rounds.undo(step)
        for sequence in self._running[::-1]:
            self._send_back(sequence)
        self.budget.shrink(step.size)
        self.num_retried_steps += 1

    def _due(self) -> Iterable[Sequence]:
        """A pipeline has a step in each stage, and they divide the sequences: one goes on once its token is known."""
        running = self._running
        if self._num_stages == 1:
            return running
        steps = 1 if self.rounds and self.rounds.is_due(running) else self._num_stages
        free = (sequence for sequence in running if sequence.num_unscheduled and not sequence.num_pending)
        return itertools.islice(free, math.ceil(len(running) / steps))

    def _share_the_batch(self) -> None:
        """Make room for the first waiting sequence, if another group has far more than its group has."""
        if (first := self._waiting.first()) and (group := self._waiting.greediest_group(first)) is not None:
            newest = next(sequence for sequence in reversed(self._running) if sequence.group == group)
            if newest.priority >= first.priority:
                self._preempt(newest)

    def _assign(self, sequence: Sequence, count: int, step: Step) -> int:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = start + count
        samples = end == len(sequence.tokens) + sequence.num_pending and end < sequence.max_len
        sequence.num_pending += samples
        step.chunks.append(Chunk(sequence, sequence.epoch, start, end, samples))
        if samples and sequence.hands_over and end + 1 < sequence.max_len:
            step.sealed.update(zip(sequence.blocks, sequence.keys(end), strict=True))
        return count

    def _grow(self, sequence: Sequence, num_tokens: int, step: Step) -> bool:
        """Give a running sequence room for `num_tokens`, at the cost of the newest ones: itself, in the end."""
        while self._take_blocks(sequence, num_tokens, step) < num_tokens:
            newest = self._running[-1]
            self._preempt(newest)
            if newest is sequence:
                return False
        return True

    def _take_blocks(self, sequence: Sequence, num_tokens: int, step: Step) -> int:
        """The same, as far as there are free blocks. Returns how many tokens it then has room for."""
        while (room := len(sequence.blocks) * self.block_size) < num_tokens:
            if not (new := self.host.acquire([], 1, [], self._copies)):
                break
            step.new_blocks.append((sequence.row, len(sequence.blocks), new[0]))
            sequence.blocks += new
        return room

    def _admit_next(self, step: Step) -> Sequence | None:
        """Start the first waiting sequence, if there is room for all of its known tokens."""
        num_followers = 0
        while self._free_rows and (sequence := self._waiting.first()):
            if num_followers == len(self._free_rows):  # these will fill the batch; the rest need no look yet
                return None
            if sequence is self._refused[0] and self.pool.num_free < self._refused[1]:
                break
            keys = sequence.keys(sequence.num_reusable)
            found = self.pool.find(keys)
            missing = keys[len(found) :]
            if missing and (leader := self._leaders.get(missing[0])):
                self._waiting.pop(sequence)
                self._promises[leader][1].append(sequence)
                num_followers += 1
                continue
            slots = self.host.pool.find(missing)
            offer = sequence.offer if missing[len(slots) :] else None
            if offer and not self.pulls.has_room:
                return None
            if not self._place(sequence, found, slots, step):
                break
            if offer:
                step.pulls.append(self.pulls.start(sequence, offer, missing[len(slots) :]))
            self._waiting.pop(sequence)
            self._promise(sequence, missing)
            return sequence
        self._crowded = self._waiting.first() is not None
        return None

    def _place(self, sequence: Sequence, found: list[int], slots: list[int], step: Step) -> bool:
        """Its first blocks were `found` on the device, and the next ones are in these `slots` of the host tier."""
        num_cached = min((len(found) + len(slots)) * self.block_size, sequence.num_reusable)
        shared = found[: num_cached // self.block_size]
        num_new = math.ceil(len(sequence.tokens) / self.block_size) - len(shared)
        if not (blocks := self.host.acquire(shared, num_new, slots, self._copies)):
            self._refused = sequence, self.pool.cost(shared, num_new)
            return False
        self._refused = None, 0
        fill, (last, rest) = self.pool.draft_fill, divmod(num_cached, self.block_size)
        if len(shared) < len(found):  # the last block is partly filled, and a shared block is never written
            self._copies.append(Copy("clone", found[-1], blocks[last]))
            fill[blocks[last]] = fill[found[-1]]
        fill[blocks[last]] = min(fill[blocks[last]], rest)  # what follows there is another sequence's
        sequence.blocks = blocks
        sequence.row = self._free_rows.pop()
        sequence.num_computed = len(shared) * self.block_size  # a copy counts once its step has succeeded
        sequence.num_scheduled = num_cached
        if sequence.num_cached is None:
            sequence.num_cached, sequence.started = min(num_cached, sequence.prompt_len), time.time()
        self._running.append(sequence)
        self._waiting.count_running(sequence.group, +1)
        step.admitted.append(sequence)
        step.new_blocks += [(sequence.row, index, block) for index, block in enumerate(blocks)]
        return True

    def _commit_verified(self, chunk: Chunk, results: list[Result] | None) -> Iterator[Progress | None]:
        """One token at a time, as if each had had a step of its own."""
        sequence = chunk.sequence
        if results is None:
            self._send_back(sequence)
        for depth, result in enumerate(results or ()):
            if sequence.epoch == chunk.epoch:
                sequence.num_scheduled, sequence.num_pending = chunk.start + depth + 1, 1
                yield self._commit(chunk.at(depth), result)

    def _commit(self, chunk: Chunk, result: Result) -> Progress | None:
        sequence = chunk.sequence
        progress = Progress(sequence.id, chunk.end, num_cached=sequence.num_cached or 0, started=sequence.started)
        if failure := result.failure:
            progress.finish, progress.error = "error", failure
            self._retire(sequence)
            return progress

        size = self.block_size
        for index in range(sequence.num_computed // size, chunk.end // size):
            self.pool.publish(sequence.key((index + 1) * size), sequence.blocks[index])
        sequence.num_computed = chunk.end
        if sequence in self._promises and chunk.end == len(sequence.tokens):
            self._publish_tail(sequence, chunk.end - 1)
            self._dismiss_followers(sequence)

        if result.prompt_rankings:
            progress.position, progress.prompt_rankings = sequence.next_scored, result.prompt_rankings
            sequence.next_scored += len(result.prompt_rankings)
        if result.token is not None:
            progress.token, progress.logprob, progress.ranking = result.token, result.logprob, result.ranking
            progress.finish = sequence.append(result.token)
        elif chunk.end == sequence.max_len:  # a prompt that was only scored
            progress.finish = "length"
        elif not result.prompt_rankings:
            return None
        if progress.token is not None:
            progress.arrival, sequence.arrival, sequence.offer = sequence.arrival, None, None
            if sequence.hands_over and not progress.finish:  # what has to be computed anew is not worth offering
                useful = len(sequence.tokens) <= sequence.retunes_after
                progress.offer = self.leases.grant(sequence.id, sequence.blocks if useful else [])
        if progress.finish or progress.offer:
            self._publish_tail(sequence, chunk.end)  # the next step of a beam goes on from here
            self._retire(sequence)
        elif len(sequence.tokens) > sequence.retunes_after:
            self._send_back(sequence)
            sequence.retune()
        return progress

    def _publish_tail(self, sequence: Sequence, end: int) -> None:
        """Let a sequence with the same tokens find the partly filled block in which `tokens[:end]` end."""
        if end % self.block_size:
            self.pool.publish(sequence.key(end), sequence.blocks[end // self.block_size])

    def _promise(self, leader: Sequence, keys: list[bytes]) -> None:
        if keys := [key for key in keys if key not in self._leaders]:
            self._leaders.update(dict.fromkeys(keys, leader))
            self._promises[leader] = (keys, [])

    def _dismiss_followers(self, leader: Sequence) -> None:
        keys, followers = self._promises.pop(leader, ([], []))
        for key in keys:
            del self._leaders[key]
        for follower in followers:
            self._waiting.push(follower)

    def _preempt(self, sequence: Sequence) -> None:
        self._send_back(sequence)
        self.num_preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        """Make a sequence wait again. Whatever of its KV is still cached when its turn comes is found again."""
        if sequence.num_computed == len(sequence.tokens) - 1:
            self._publish_tail(sequence, sequence.num_computed)
        self._unplace(sequence)
        self._waiting.push(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._unplace(sequence)
        sequence.done = True
        self._waiting.refresh(sequence.group)
        del self._sequences[sequence.id]

    def _unplace(self, sequence: Sequence) -> None:
        # A step in flight may still write to these blocks and this row. That is harmless: it writes past what is
        # published, and the device runs it before any step that reuses them.
        self._dismiss_followers(sequence)
        self.pulls.drop(sequence)
        self._running.remove(sequence)
        self._waiting.count_running(sequence.group, -1)
        self._free_rows.append(sequence.row)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = sequence.num_scheduled = sequence.num_pending = sequence.draft_blocks = 0
        sequence.epoch += 1
