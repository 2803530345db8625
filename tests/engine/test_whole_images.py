"""The scheduler alone, for a model whose images cannot be cut: every sequence ends, in any cache and any budget."""

import random
from collections import deque

import pytest
from msgspec.structs import replace

from relight.core.images import Image, ImageSpan, VisionSpec
from relight.core.model import LayerSpec, ModelSpec, Paged
from relight.core.shard import Shard
from relight.engine.kv.layout import CacheLayout, Itemsizes
from relight.engine.kv.manager import KVCacheManager
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.step import Result
from tests.support.engines import record

LONGEST, LARGEST_IMAGE = 600, 100
VISION = VisionSpec(
    image_token=0, placeholder=0, max_image_tokens=LARGEST_IMAGE, config={}, processor={}, bidirectional_layers=(0,)
)


def cache_config(window):
    layers = tuple(LayerSpec(1, 8, None, Paged(1, 8, own)) for own in (window, window, window, 0))
    sizes = {"vocab_size": 9, "hidden_size": 8, "max_positions": LONGEST, "layers": layers, "vision": VISION}
    spec = ModelSpec(folder="", architecture="", tied_head=False, stored_dtype=None, rope=None, config={}, **sizes)
    return CacheLayout(Shard(spec), 16, Itemsizes(cache=4, model=4)).config


def random_record(rng):
    """Few images and few lengths of text, so that prompts often start alike."""
    length, spans, max_tokens = rng.choice([LONGEST, 350, 150]), [], rng.randint(1, 20)
    start = rng.choice([0, 15, 79, 207])
    while start + (size := rng.choice([LARGEST_IMAGE, 17])) <= length - max_tokens:
        image = Image(hash=bytes([size, rng.randrange(2)]), rows=1, columns=size, pixels=b"", levels=b"")
        spans.append(ImageSpan(start, image))
        start += size + rng.choice([0, 2, 130])
    return replace(record([1] * (length - max_tokens), max_tokens), images=tuple(spans))


def run(config, num_pages, budget, records):
    """Run all to their ends, and return the number of chunks that began within an image."""
    cache, in_flight, num_resumed_within = KVCacheManager(config, num_pages, budget), deque(), 0
    scheduler = Scheduler(cache, max_num_seqs=16, max_num_batched_tokens=budget, vision=VISION)
    spans_of = {each.id: each.images for each in records}
    for each in records:
        scheduler.submit(each)
    while len(scheduler):
        step = scheduler.schedule()
        assert step or in_flight, "all sequences wait for each other"
        for chunk in step.chunks if step else ():
            assert step.num_tokens <= budget + 2 * (LARGEST_IMAGE - 1)
            assert not any(span.start < chunk.end < span.end for span in spans_of[chunk.sequence_id])
            num_resumed_within += any(span.start < chunk.start < span.end for span in spans_of[chunk.sequence_id])
        in_flight += [step] if step else []
        if len(in_flight) == 2 or not step:
            oldest = in_flight.popleft()
            scheduler.commit(oldest, [Result(2 if chunk.samples else None) for chunk in oldest.chunks])
        assert scheduler.load().preemptions < 1000, "a sequence never finds room"
    assert cache.pool.num_held == 0
    return num_resumed_within


@pytest.mark.parametrize("window", [5, 37, 120])
def test_no_chunk_ends_within_an_image_and_something_always_advances(window):
    config, num_resumed_within = cache_config(window), 0
    for rng in map(random.Random, range(40)):
        budget, num_pages = rng.choice([3, 30, 64, 300]), int(config.peak_pages(LONGEST) * rng.choice([1, 1, 1.4, 3]))
        num_resumed_within += run(config, num_pages, budget, [random_record(rng) for _ in range(6)])
    assert num_resumed_within > 0


def test_a_sequence_preempts_for_an_image_whose_room_others_took_while_its_window_moved():
    image = Image(hash=b"", rows=1, columns=LARGEST_IMAGE, pixels=b"", levels=b"")
    config, finished = cache_config(5), []
    cache = KVCacheManager(config, config.peak_pages(LONGEST), 16)
    scheduler = Scheduler(cache, max_num_seqs=4, max_num_batched_tokens=16, vision=VISION)
    scheduler.submit(first := replace(record([1] * 590, 1), images=(ImageSpan(480, image),)))
    for turn in range(100):
        if turn in (20, 21, 22):
            scheduler.submit(record([turn] * 4, 400))
        step = scheduler.schedule()
        assert finished or first.id in {chunk.sequence_id for chunk in step.chunks}, "the oldest sequence waits"
        progress = scheduler.commit(step, [Result(2 if chunk.samples else None) for chunk in step.chunks])
        finished += [each.id for each in progress if each.finish]
    assert finished == [first.id]
    assert scheduler.load().preemptions > 0


@pytest.mark.parametrize(("num_images", "num_admitted"), [(12, 3), (1, 12)])
def test_a_step_admits_few_sequences_that_resume_within_different_images(num_images, num_admitted):
    """Each computes 9 tokens, and may have 100 encoded."""
    config = cache_config(120)
    cache = KVCacheManager(config, 20 * config.peak_pages(LONGEST), 256)
    scheduler = Scheduler(cache, max_num_seqs=16, max_num_batched_tokens=256, vision=VISION)

    def ask(number, question):
        image = Image(hash=bytes([number % num_images]), rows=1, columns=LARGEST_IMAGE, pixels=b"", levels=b"")
        scheduler.submit(replace(record([1] * LARGEST_IMAGE + [question] * 5, 1), images=(ImageSpan(0, image),)))

    for number in range(num_images):
        ask(number, 2)
        scheduler.commit(scheduler.schedule(), [Result(2)])
    for number in range(12):
        ask(number, 3 + number)
    assert [(chunk.start, chunk.end) for chunk in scheduler.schedule().chunks] == [(96, 105)] * num_admitted
