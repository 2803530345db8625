"""The real scheduler, over a model of the device that remembers which prefix, and which layers, each slot holds."""

import itertools
import random
from collections import deque

from msgspec.structs import replace

from relight.core.lora import NO_SLOT, Adapter
from relight.core.messages import TokenLogprobs
from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, TAIL_TOKENS
from relight.core.record import BATCH_PRIORITY
from relight.core.rope import Dynamic, LongRope
from relight.engine.kv.groups import CacheConfig, CacheGroup, StatePages
from relight.engine.kv.hybrid import make_cache_manager
from relight.engine.kv.manager import KVCacheManager
from relight.engine.kv.policies import FullAttention, LaggingAttention, SlidingWindow
from relight.engine.kv_transfer.connector import HandOverConnector
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.spec_decode.draft_length import DraftLength
from relight.engine.spec_decode.draft_model import DraftModelProposer
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.spec_decode.proposer import DeviceProposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.step import Result
from tests.support.engines import record

STOP = 0
NATIVE = {"rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 6}
DYNAMIC, LONGROPE = Dynamic(**NATIVE), LongRope(short_factor=(), long_factor=(), **NATIVE)

# Each group of a model's cache as its window, or 0, and its pages to a block.
FULL = ((0, 1),)
MIXED_GROUPS = [((5, 1),), ((1, 2),), ((0, 1), (3, 1)), ((8, 3), (0, 2)), ((2, 1), (0, 1), (9, 2))]


def cache_config(block_size, groups=FULL, draft_groups=0, recurrent=(0, 0)):
    target = [CacheGroup(SlidingWindow(block_size, w) if w else FullAttention(block_size), n) for w, n in groups]
    return CacheConfig(
        block_size, target + [CacheGroup(LaggingAttention(block_size))] * draft_groups, StatePages(*recurrent)
    )


def plain_scheduler(num_blocks, block_size, max_num_seqs, budget):
    cache = KVCacheManager(cache_config(block_size), num_blocks, budget)
    return Scheduler(cache, max_num_seqs=max_num_seqs, max_num_batched_tokens=budget)


def next_token(prefix, seed):
    return random.Random(hash((seed, *prefix))).choices([STOP, 1, 2], [1, 12, 12])[0]


def alone(each):
    """The output that a record must get, whatever else goes on."""
    output = list(each.output)
    while len(output) < each.sampling.max_tokens and not each.sampling.stop_ids & set(output):
        output.append(next_token(each.prompt + output, each.seed))
    return output


def made_up_adapter(number):
    return Adapter(bytes([number]), None, None)


def random_records(rng, capacity, stems, num_adapters=0):
    """A request's samples. Few kinds of token and a few stems make prompts that share prefixes of every length."""
    prompt = (rng.choice(stems)[: rng.randrange(capacity)] + rng.choices([1, 2], k=rng.randint(1, 3)))[: capacity - 1]
    scored = rng.choice([None, None, None, 0])
    room = capacity - len(prompt)
    max_tokens = rng.choice([1, room, rng.randint(1 if scored is None else 0, room)])
    common = {"salt": rng.choice([b"", b"", b"a"]), "stop_ids": frozenset(rng.choice([[], [STOP]]))}
    common["call"] = rng.randrange(3)
    common["presence_penalty"] = rng.choice([0, 1])  # with one, its row needs its history
    common["priority"] = rng.choice([0, 0, -1, 5, BATCH_PRIORITY])
    if num_adapters:
        common["adapter"] = rng.choice([None, *map(made_up_adapter, range(num_adapters))])
    for _ in range(rng.choice([1, 1, 4])):
        common["seed"] = rng.randrange(3)
        fresh = record(prompt, max_tokens, prompt_logprobs=scored, **common)
        received = alone(fresh)[:-1][: rng.randrange(8)]
        yield record(prompt, max_tokens, output=received, **common) if rng.random() < 0.2 and max_tokens else fresh


class Simulation:
    """Sees only what the runner sees, and fails when a sequence would attend to KV that is not its own.

    `num_blocks` and `host_blocks` count blocks of every group. The `drafter` is "ngram" or a method of
    `DraftPasses`, and gives the right token with `accuracy`, which may be a function of the sequence's seed.
    `recurrent` has the pages of a state and of a tail, and then the cache also has what one sequence needs of those.
    """

    def __init__(
        self,
        num_blocks=16,
        block_size=4,
        max_num_seqs=8,
        budget=32,
        in_flight=1,
        host_blocks=0,
        rope=None,
        stages=1,
        aging=False,
        groups=FULL,
        recurrent=(0, 0),
        drafter=None,
        accuracy=0.7,
        max_drafts=4,
        adaptive=False,
        draft_limits=None,
        hand_over=None,
        max_loras=0,
    ):
        self.now, self.seconds = 0.0, lambda step: 1.0
        self.config = config = cache_config(block_size, groups, len(groups) if drafter == "model" else 0, recurrent)
        self.num_pages = num_blocks * config.pages_per_block + config.pages_for_states
        self.num_host_pages = host_blocks * config.pages_per_block
        self.passes = DraftPasses(drafter, max_drafts, mask_token=3)

        def start_engine(headers=None):
            self.cache = make_cache_manager(config, self.num_pages, budget, headers)
            self.cache.host.pool.grow(self.num_host_pages)
            proposers = {"ngram": NgramProposer(range(1, 4)), "model": DraftModelProposer(config, self.passes, 0.1)}
            proposer = proposers.get(drafter, DeviceProposer(self.passes, 0.1))
            length = DraftLength(max_num_seqs, max_drafts, proposer.cost, free_tokens=16) if adaptive else None
            limits = {"length": length, "clock": lambda: self.now} | (draft_limits or {})
            self.scheduler = Scheduler(
                self.cache,
                max_num_seqs=max_num_seqs,
                max_num_batched_tokens=budget,
                rope=rope,
                num_stages=stages,
                max_loras=max_loras,
                aging=Aging(lambda: self.now) if aging else None,
                batch_share=0.5 if aging else 1.0,  # an interactive engine has both
                speculation=Rounds(proposer, self.cache, max_drafts, **limits) if drafter else None,
                connector=None if hand_over is None else HandOverConnector(self.cache, **hand_over),
            )

        self.start_engine = start_engine
        start_engine()
        self.longest = config.longest_sequence(self.cache.pool.num_pages, 4 * num_blocks * block_size)
        self.size, self.budget, self.depth, self.rope = block_size, budget, max(in_flight, stages), rope
        self.stages, self.accuracy, self.max_loras = stages, accuracy, max_loras
        self.windows = dict(enumerate(window for window, num_pages in groups for _ in range(num_pages)))  # by table
        self.draft_windows = dict.fromkeys(range(len(self.windows), config.pages_per_block), 0)
        self.pages, self.host, self.table, self.previous, self.histories = {}, {}, {}, {}, {}
        self.steps_in_flight = deque()
        self.records, self.outputs, self.scored, self.finished, self.cached = {}, {}, {}, [], {}
        self.pulls, self.checksums, self.offers = {}, {}, {}
        self.state_pages = {}
        self.computed = self.caught_up = 0  # tokens: of the model, and those that a draft model was behind with

    def submit(self, each):
        self.records[each.id], self.outputs[each.id], self.scored[each.id] = each, list(each.output), []
        self.scheduler.submit(each)
        return each

    def advance(self):
        if step := self.scheduler.schedule():
            self.steps_in_flight.append((step, self.run(step)))
        else:
            held_up = self.steps_in_flight or self.scheduler.connector.busy
            assert held_up or not len(self.scheduler), "sequences wait, and nothing runs"
        if self.steps_in_flight and (not step or len(self.steps_in_flight) == self.depth):
            self.commit_oldest()

    def commit_oldest(self):
        self.now += self.seconds(self.steps_in_flight[0][0])
        for progress in self.scheduler.commit(*self.steps_in_flight.popleft()):
            self.receive(progress)

    def run_out_of_memory(self, rng):
        """A step fails before it has done anything, or after it has done all."""
        if step := self.scheduler.schedule():
            if rng.random() < 0.5:
                self.run(step)
            while self.steps_in_flight:
                self.commit_oldest()
            self.scheduler.undo(step)

    def drain(self):
        for _ in range(20_000):
            if not self.steps_in_flight and not len(self.scheduler):
                break
            self.advance()
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.held_tokens) == (0, 0, 0)
        for pool in self.cache.pool, self.cache.host.pool:
            assert pool.num_held == 0
            for block in list(pool.next_evicted(pool.num_pages)):
                pool.evict(block)
            assert sorted(pool._blank) == list(range(1, pool.num_pages + 1))

    def receive(self, progress):
        assert progress.id not in self.finished
        self.cached[progress.id] = progress.num_cached
        scored, output = self.scored[progress.id], self.outputs[progress.id]
        if progress.prompt_logprobs:
            assert progress.position == len(scored) + 1
            scored += [ranking.rank for ranking in progress.prompt_logprobs]
        else:
            assert progress.position == len(self.records[progress.id].prompt) + len(output)
        if progress.token is not None:
            output.append(progress.token)
        if progress.offer:
            self.offers[progress.id] = progress.offer
        if progress.finish:
            self.finished.append(progress.id)

    def run(self, step):
        counts, ops = [chunk.end - chunk.start for chunk in step.chunks], step.kv
        assert all(counts)
        assert counts or step.admitted or ops.dropped_pulls
        assert counts == sorted(counts) == [len(chunk.tokens) for chunk in step.chunks]
        assert step.size <= self.budget
        assert len({chunk.row for chunk in step.chunks}) == len(counts)
        assert len({entry[:3] for entry in ops.table_entries}) == len(ops.table_entries)  # they are written at once
        if self.stages > 1:  # the first stage cannot see the tokens that the last one samples
            assert all(chunk.tokens[0] >= 0 for chunk in step.chunks)
        slots = {chunk.lora_slot: chunk.adapter for chunk in step.chunks}
        assert all(slots[chunk.lora_slot] == self.records[chunk.sequence_id].adapter for chunk in step.chunks)
        assert all(slot in range(self.max_loras) if adapter else slot == NO_SLOT for slot, adapter in slots.items())
        self.computed += sum(counts)
        self.prepare_cache(step)
        self.histories.update((admission.row, list(admission.history)) for admission in step.admitted)
        for row, position, tokens in step.new_history:
            assert position == len(self.histories[row])
            self.histories[row] += tokens
        self.caught_up += sum(chunk.end - chunk.start for chunk in step.draft_chunks)
        self.forward(step.draft_chunks, list(map(self.tokens_up_to_the_end, step.draft_chunks)), self.draft_windows)
        chunks = [chunk.settle(self.previous[chunk.row]) if chunk.follows_in_flight else chunk for chunk in step.chunks]
        assert not any(chunk.slack for chunk in chunks)
        known = [self.tokens_up_to_the_end(chunk) for chunk in chunks]
        self.forward(chunks, known, self.windows)
        if self.config.recurrent.state:
            self.recur(chunks, known, [chunk.known_end for chunk in step.chunks])
        self.checksums.update((each.pages, (each.group, each.key, self.read(each.pages))) for each in ops.offered)
        results = [self.sample(chunk, tokens) for chunk, tokens in zip(chunks, known, strict=True)]
        assert sum(bool(chunk.num_proposed) for chunk in chunks) * self.passes.max_tokens <= self.budget
        for chunk, tokens, result in zip(chunks, known, results, strict=True):
            if chunk.num_proposed:
                result.proposed = self.draft(chunk, tokens[: chunk.known_end] + result.new_tokens)
        self.previous = {chunk.row: result for chunk, result in zip(chunks, results, strict=True)}
        return results

    def prepare_cache(self, step):
        ops = step.kv
        for pull_id in ops.dropped_pulls:
            self.pulls.pop(pull_id, None)
        self.pulls.update((pull.id, pull) for pull in ops.pulls)
        self.table.update(((table, row, index), page) for table, row, index, page in ops.table_entries)
        assert len({pages[0] for pages in ops.new_states}) == len(ops.new_states)
        self.state_pages.update((pages[0], pages) for pages in ops.new_states)
        for kind, source, target in ops.copies + ops.saves_ahead:
            origin, goal = self.host if kind == "restore" else self.pages, self.host if kind == "save" else self.pages
            goal[target] = dict(origin.get(source, {}))
        written = {
            self.table[table, chunk.row, index]
            for chunks, tables in ((step.chunks, self.windows), (step.draft_chunks, self.draft_windows))
            for chunk in chunks
            for table in tables
            for index in range((chunk.start - chunk.slack) // self.size, -(-self.written_end(chunk) // self.size))
        }
        for states in filter(None, (chunk.states for chunk in step.chunks)):
            written.update(
                page for handle in (states.tail, *dict(states.writes).values()) for page in self.state_pages[handle]
            )
        pulled = [page for pull in self.pulls.values() for block in pull.targets for page in block.pages]
        beside = [*pulled, *{save.source for save in ops.saves_ahead}]
        assert len({*written, *beside}) == len(written) + len(beside)  # those copies run beside the step

    def written_end(self, chunk):
        return chunk.end + (self.passes.reach(chunk.num_proposed) if chunk.num_proposed else 0)

    def tokens_up_to_the_end(self, chunk):
        """What the chunk is fed, after the tokens before it. The last step's may not have reached the front."""
        each = self.records[chunk.sequence_id]
        reported = each.prompt + self.outputs[each.id]
        assert each.sampling.presence_penalty == 0 or self.histories[chunk.row] == reported
        if chunk.start > len(reported):
            reported += self.previous[chunk.row].new_tokens
        assert len(reported) >= chunk.start
        return reported[: chunk.start] + chunk.tokens

    def forward(self, chunks, known, windows):
        """Write each chunk's KV in these tables, and then read all that its tokens attend to."""
        expected = [self.kv(chunk, tokens) for chunk, tokens in zip(chunks, known, strict=True)]
        for table in windows:
            for chunk, kv in zip(chunks, expected, strict=True):
                for position in range(chunk.start, chunk.end):
                    page = self.pages.setdefault(self.table[table, chunk.row, position // self.size], {})
                    page[position % self.size] = kv[position] + table
        for table, window in windows.items():
            for chunk, kv in zip(chunks, expected, strict=True):
                first, size = max(chunk.start + 1 - window, 0) if window else 0, self.size
                found = [self.pages[self.table[table, chunk.row, n // size]][n % size] for n in range(first, chunk.end)]
                assert found == [each + table for each in kv[first:]]

    def recur(self, chunks, known, known_ends):
        """Write each chunk's new states first, so that one which lands on another's state or tail is noticed."""
        expected = [self.kv(chunk, tokens) for chunk, tokens in zip(chunks, known, strict=True)]
        for chunk, kv, known_end in zip(chunks, expected, known_ends, strict=True):
            assert len(chunk.states.writes) <= MAX_STATE_WRITES
            for position, handle in chunk.states.writes:
                assert chunk.states.position < position <= known_end
                assert position % STATE_INTERVAL == 0
                self.pages.update(
                    (page, {"state": (kv[position - 1], n)}) for n, page in enumerate(self.state_pages[handle])
                )
        for chunk, kv in zip(chunks, expected, strict=True):
            position = chunk.states.position
            assert 0 <= chunk.start - position < TAIL_TOKENS
            for n, page in enumerate(self.state_pages[chunk.states.state] if position else ()):
                assert self.pages[page] == {"state": (kv[position - 1], n)}
            for page in self.state_pages[chunk.states.tail]:
                tail = self.pages.setdefault(page, {})
                assert [tail[n % TAIL_TOKENS] for n in range(position, chunk.start)] == kv[position : chunk.start]
                tail.update((n % TAIL_TOKENS, kv[n]) for n in range(chunk.start, chunk.end))

    def kv(self, chunk, tokens):
        """For each token, a hash of all that its KV depends on. The frequencies must be those of the record."""
        each, ends = self.records[chunk.sequence_id], range(1, chunk.end + 1)
        frequencies = [0] * chunk.end
        if self.rope is DYNAMIC:
            frequencies = [max(len(each.prompt), end, DYNAMIC.native) for end in ends]
            assert frequencies == [max(chunk.rope_length, end, DYNAMIC.native) for end in ends]
        elif self.rope is LONGROPE:
            frequencies = [max(len(each.prompt) + len(self.outputs[each.id]), chunk.end) > LONGROPE.native] * chunk.end
            assert frequencies == [max(chunk.rope_length, end) > LONGROPE.native for end in ends]
        inputs = zip(frequencies, tokens, strict=True)
        return list(itertools.accumulate(inputs, lambda *pair: hash(pair), initial=(each.salt, each.adapter)))[1:]

    def read(self, pages):
        return [dict(self.pages.get(page, {})) for page in pages]

    def finish_pull(self, pull_id, source, *, corrupt=False, silently=False):
        """Whatever is in the source's pages now is written, as a receiver does."""
        pull, intact = self.pulls.pop(pull_id), not corrupt
        for origin, target in zip(pull.origins, pull.targets, strict=True):
            content = source.read(origin.pages)
            intact &= source.checksums.get(origin.pages) == (target.group, target.key, content)
            self.pages.update((page, {} if corrupt else each) for page, each in zip(target.pages, content, strict=True))
        if not silently:
            self.scheduler.connector.note_outcome(pull_id, None if intact else "no match")
        return intact

    def draft(self, chunk, tokens):
        """Make the drafts that follow a chunk. `tokens` are all that stand, the newest included."""
        seed, newest = self.records[chunk.sequence_id].seed, len(tokens) - 1
        accuracy = self.accuracy(seed) if callable(self.accuracy) else self.accuracy
        for _ in range(chunk.num_proposed):
            is_right = random.Random(hash(tuple(tokens))).random() < accuracy
            tokens.append(next_token(tokens, seed) if is_right else 3)
        num_rejected = chunk.end - newest
        for [planned] in self.passes.list_passes([chunk]):
            assert 0 <= num_rejected <= planned.slack
            assert planned.end <= self.written_end(chunk)
            fed = [tokens[newest - 1 - each] if each < 0 else each for each in planned.tokens_moved_back(num_rejected)]
            moved = replace(planned, start=planned.start - num_rejected, end=planned.end - num_rejected)
            if self.passes.method == "model":
                assert fed == tokens[moved.start : moved.end]
                self.forward([moved], [tokens[: moved.end]], self.draft_windows)
            elif self.passes.method != "assistant":  # A head's passes spoil slots of the model's own groups.
                for table, position in itertools.product(self.windows, range(moved.start, moved.end)):
                    page = self.pages.setdefault(self.table[table, chunk.row, position // self.size], {})
                    page[position % self.size] = None
        return tokens[newest + 1 :]

    def sample(self, chunk, tokens):
        each = self.records[chunk.sequence_id]
        positions = range(chunk.first_scored, chunk.first_scored + len(chunk.scored))
        assert list(chunk.scored) == each.prompt[positions.start : positions.stop]
        assert not chunk.scored or (chunk.start < positions.start and positions.stop <= chunk.end + 1)
        result = Result(prompt_logprobs=[TokenLogprobs(0.0, position, [], []) for position in positions])
        if chunk.samples:
            result.token = next_token(tokens[: chunk.known_end], each.seed)
        for end, draft in enumerate(chunk.drafts, chunk.known_end + 1):
            if result.new_tokens[-1] != draft:
                break
            result.after_drafts = [*result.after_drafts, Result(next_token(tokens[:end], each.seed))]
        return result
