"""The real scheduler, over a model of the device that remembers which prefix each slot's KV belongs to."""

import itertools
import random
from collections import deque

from relight.core.messages import TokenLogprobs
from relight.core.rope import Dynamic, LongRope
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.spec_decode.draft_model import DraftModelProposer
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.step import Result
from tests.support.engines import record

STOP = 0
NATIVE = {"rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 6}
DYNAMIC, LONGROPE = Dynamic(**NATIVE), LongRope(short_factor=(), long_factor=(), **NATIVE)


def next_token(prefix, seed):
    return random.Random(hash((seed, *prefix))).choices([STOP, 1, 2], [1, 12, 12])[0]


def alone(each):
    """The output that a record must get, whatever else goes on."""
    output = list(each.output)
    while len(output) < each.sampling.max_tokens and not each.sampling.stop_ids & set(output):
        output.append(next_token(each.prompt + output, each.seed))
    return output


def random_records(rng, capacity, stems):
    """A request's samples. Few kinds of token and a few stems make prompts that share prefixes of every length."""
    prompt = (rng.choice(stems)[: rng.randrange(capacity)] + rng.choices([1, 2], k=rng.randint(1, 3)))[: capacity - 1]
    scored = rng.choice([None, None, None, 0])
    room = capacity - len(prompt)
    max_tokens = rng.choice([1, room, rng.randint(1 if scored is None else 0, room)])
    common = {"salt": rng.choice([b"", b"", b"a"]), "stop_ids": frozenset(rng.choice([[], [STOP]]))}
    common["group"] = rng.randrange(3)
    common["priority"] = rng.choice([0, 0, -1, 5])
    for _ in range(rng.choice([1, 1, 4])):
        common["seed"] = rng.randrange(3)
        fresh = record(prompt, max_tokens, prompt_logprobs=scored, **common)
        received = alone(fresh)[:-1][: rng.randrange(8)]
        yield record(prompt, max_tokens, output=received, **common) if rng.random() < 0.2 and max_tokens else fresh


class Simulation:
    """Sees only what the runner sees, and fails when a sequence would attend to KV that is not its own."""

    def __init__(
        self,
        num_blocks=16,
        block_size=4,
        max_num_seqs=8,
        budget=32,
        in_flight=1,
        host_slots=0,
        rope=None,
        stages=1,
        aging=False,
    ):
        self.scheduler = Scheduler(
            num_blocks=num_blocks,
            block_size=block_size,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=budget,
            rope=rope,
            num_stages=stages,
            aging=Aging(lambda: self.now) if aging else None,
        )
        self.scheduler.cache.host.pool.grow(host_slots)
        self.size, self.budget, self.depth, self.rope = block_size, budget, max(in_flight, stages), rope
        self.stages = stages
        self.slots, self.host, self.table, self.newest = {}, {}, {}, {}
        self.flights = deque()
        self.records, self.outputs, self.scored, self.finished, self.cached = {}, {}, {}, [], {}
        self.pulls, self.seals, self.offers = {}, {}, {}
        self.computed = self.draft_computed = 0
        self.now, self.seconds = 0.0, lambda step: 1.0

    def draft_with(self, kind, most=4, *, accuracy=0.7, adaptive=False, **limits):
        """A draft model gives the right token with this `accuracy`."""
        drafter = (
            NgramProposer(range(1, 4))
            if kind == "ngram"
            else DraftModelProposer(self.scheduler.cache.pool, self.size, 0.1)
        )
        self.scheduler.rounds = Rounds(drafter, most, adaptive=adaptive, clock=lambda: self.now, **limits)
        self.accuracy = accuracy
        return self

    def submit(self, each):
        self.records[each.id], self.outputs[each.id], self.scored[each.id] = each, list(each.output), []
        self.scheduler.submit(each)
        return each

    def advance(self):
        if step := self.scheduler.schedule():
            self.flights.append((step, self.run(step)))
        else:
            held_up = self.flights or self.scheduler.cache.leases or self.scheduler.cache.pulls
            assert held_up or not len(self.scheduler), "sequences wait, and nothing runs"
        if self.flights and (not step or len(self.flights) == self.depth):
            self.land()

    def land(self):
        self.now += self.seconds(self.flights[0][0])
        for progress in self.scheduler.commit(*self.flights.popleft()):
            self.receive(progress)

    def run_out_of_memory(self, rng):
        """A step fails before it has done anything, or after it has done all."""
        if step := self.scheduler.schedule():
            if rng.random() < 0.5:
                self.run(step)
            while self.flights:
                self.land()
            self.scheduler.undo(step)

    def drain(self):
        for _ in range(20_000):
            if not self.flights and not len(self.scheduler):
                break
            self.advance()
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.held_tokens) == (0, 0, 0)
        for pool in self.scheduler.cache.pool, self.scheduler.cache.host.pool:
            blocks = pool.acquire([], pool.num_blocks)
            assert sorted(blocks) == list(range(1, pool.num_blocks + 1))
            pool.release(blocks)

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
        counts = [chunk.end - chunk.start for chunk in step.chunks]
        assert all(counts)
        assert counts or step.pulls or step.dropped
        assert counts == sorted(counts)
        assert step.size <= self.budget
        assert not any(other.is_round or step.is_round for other, _ in self.flights)
        assert len({chunk.sequence.row for chunk in step.chunks}) == len(counts)
        if self.stages > 1:  # the first stage cannot see the tokens that the last one samples
            assert all(chunk.end - len(chunk.drafts) <= len(chunk.sequence.tokens) for chunk in step.chunks)
        self.computed += sum(counts)
        for pull_id in step.dropped:
            self.pulls.pop(pull_id, None)
        self.pulls.update((pull.id, pull) for pull in step.pulls)
        for row, index, block in step.new_blocks:
            self.table[row, index] = block
        for kind, source, target in [*step.copies, *(("save", *pair) for pair in step.saves_ahead)]:
            origin, goal = self.host if kind == "restore" else self.slots, self.host if kind == "save" else self.slots
            for place in itertools.product(range(self.size), ["target", "draft"]):
                goal[target, *place] = origin.get((source, *place))
        chunks = step.chunks + step.catch_up
        written = {self.slot(chunk, place)[0] for chunk in chunks for place in range(chunk.start, chunk.end)}
        pulled = [block for pull in self.pulls.values() for block in pull.targets]
        beside = [*pulled, *{block for block, _ in step.saves_ahead}]
        assert len({*written, *beside}) == len(written) + len(beside)  # those copies run beside the step
        if step.catch_up:
            self.draft(step)
        known = [
            chunk.sequence.tokens + (chunk.drafts or [self.newest.get(chunk.sequence.row)]) for chunk in step.chunks
        ]
        for chunk, tokens in zip(step.chunks, known, strict=True):
            for position in range(chunk.start, chunk.end):
                self.slots[self.slot(chunk, position)] = self.kv(chunk, tokens, position, chunk.sequence.rope_length)
        self.seals.update((block, (key, self.block(block))) for block, key in step.checksummed.items())
        return [self.attend(chunk, tokens) for chunk, tokens in zip(step.chunks, known, strict=True)]

    def block(self, block):
        return [self.slots.get((block, place, "target")) for place in range(self.size)]

    def finish_pull(self, pull_id, source, *, corrupt=False, silently=False):
        """Whatever is in the source's blocks now is written, as a puller does."""
        pull, intact = self.pulls.pop(pull_id), not corrupt
        for key, origin, target in zip(pull.keys, pull.origins, pull.targets, strict=True):
            intact &= source.seals.get(origin) == (key, source.block(origin))
            for place, kv in enumerate(source.block(origin)):
                self.slots[target, place, "target"] = None if corrupt else kv
        if not silently:
            self.scheduler.cache.pulls.note(pull_id, None if intact else "no match")
        return intact

    def draft(self, step):
        def feed(chunks):
            known = [chunk.sequence.tokens + chunk.drafts for chunk in chunks]
            for chunk, tokens in zip(chunks, known, strict=True):
                self.draft_computed += chunk.end - chunk.start
                for position in range(chunk.start, chunk.end):
                    self.slots[self.slot(chunk, position, "draft")] = tokens[: position + 1]
            for chunk, tokens in zip(chunks, known, strict=True):
                for position in range(chunk.end):
                    assert self.slots.get(self.slot(chunk, position, "draft")) == tokens[: position + 1]

        feed(step.catch_up)
        drafted = [chunk for chunk in step.chunks if chunk.drafts]
        assert {chunk.sequence for chunk in drafted} == {chunk.sequence for chunk in step.catch_up if chunk.samples}
        for chunk in drafted:
            for depth in range(len(chunk.drafts)):
                if depth:
                    feed([chunk.at(depth)])
                prefix = chunk.sequence.tokens + chunk.drafts[:depth]
                right = random.Random(hash(tuple(prefix))).random() < self.accuracy
                chunk.drafts[depth] = next_token(prefix, chunk.sequence.seed) if right else 3

    def attend(self, chunk, tokens):
        prompt = self.records[chunk.sequence.id].prompt
        length = max(len(chunk.sequence.tokens), chunk.end) if self.rope is LONGROPE else len(prompt)
        for position in range(chunk.end):
            assert self.slots.get(self.slot(chunk, position)) == self.kv(chunk, tokens, position, length)
        result = Result(prompt_logprobs=[TokenLogprobs(0.0, position, [], []) for position in chunk.scored])
        if chunk.samples:
            result.token = self.newest[chunk.sequence.row] = next_token(tokens[: chunk.end], chunk.sequence.seed)
        if chunk.drafts:
            ends = range(chunk.start + 1, chunk.end + 1)
            result, *later = (Result(next_token(tokens[:end], chunk.sequence.seed)) for end in ends)
            result.after_drafts = later
        return result

    def slot(self, chunk, position, cache="target"):
        return self.table[chunk.sequence.row, position // self.size], position % self.size, cache

    def kv(self, chunk, tokens, position, length):
        length = max(length, position + 1, self.rope.native) if self.rope else None
        frequencies = length > self.rope.native if self.rope is LONGROPE else length
        return self.records[chunk.sequence.id].salt, frequencies, *tokens[: position + 1]
