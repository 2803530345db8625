"""Images on an H100, at the real widths with random weights: no batch changes a bit of any output."""

import random

import pytest
from msgspec.structs import replace

from benchmarks.towers import save_with_tower
from relight.core.images import find_spans
from relight.front.checkpoint.pictures import PictureProcessor
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine, describe, record
from tests.support.tensors import on_hopper
from tests.support.vision import draw

pytestmark = [pytest.mark.gpu, on_hopper, pytest.mark.usefixtures("_leave_the_card_empty")]

VOCAB = 32768
TEXT = {
    "qwen3.8-27b": {"num_hidden_layers": 4},
    "gemma4-31b": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}
OPTIONS = {"device": "cuda", "load_format": "dummy", "max_model_len": 5000, "max_num_seqs": 16, "swap_space": 0}
OPTIONS |= {"kv_cache_tokens": 100_000}
SIZES = (1024, 1024), (640, 333), (90, 700), (1, 1), (1500, 1500)  # the last has more patches than one part
LONGEST_TEXT = 1400  # longer than Gemma's window


def make_records(spec):
    """Some have no image and some have two. Pairs of them differ only in the question after the last image."""
    rng, processor = random.Random(0), PictureProcessor(spec)
    pictures, records = [processor.process(draw(*size, seed)) for seed, size in enumerate(SIZES)], []
    for number in range(8):
        own, prompt = [pictures[(number + index) % len(pictures)] for index in range(number % 3)], []
        for picture in own:
            prompt += [token + 10 for token in ids(rng.randint(1, LONGEST_TEXT), number, 10_000)] + picture.pieces
        spans = find_spans(prompt, [image for picture in own for image in picture.images], spec.vision.image_token)
        for turn in range(2):
            made = record(prompt + ids(5 + number, turn), 16, temperature=float(turn), seed=number, logprobs=2)
            records.append(replace(made, images=spans))
    return records


def bits(outcomes):
    return [(each.tokens, each.logprobs, [item.token_logprobs for item in each.progress]) for each in outcomes]


def salted(records, salt):
    return [replace(each, salt=salt) for each in records]


@pytest.mark.parametrize("shape", TEXT)
def test_the_same_bits_alone_in_a_batch_in_chunks_from_the_cache_with_drafts_and_under_preemption(shape, tmp_path):
    folder = save_with_tower(tmp_path, shape, TEXT[shape] | {"vocab_size": VOCAB})
    records, engine = make_records(describe(folder, OPTIONS)[1]), LocalEngine(folder, **OPTIONS)
    expected = bits(engine.run([replace(each, salt=bytes([number]))])[0] for number, each in enumerate(records))
    assert all(len(tokens) == 16 for tokens, _, _ in expected)
    assert bits(engine.run([replace(records[2], images=(), salt=b"blind")])) != expected[2:3]

    assert bits(engine.run(salted(records, b"batch"))) == expected
    outcomes = [engine.run([each])[0] for each in salted(records, b"in turn")]
    assert bits(outcomes) == expected
    hits = [
        (each.images[-1], out.progress[0].num_cached)
        for each, out in zip(records, outcomes, strict=True)
        if each.images
    ]
    assert any(span.start < num_cached < span.end for span, num_cached in hits)

    drafting = {"speculative_model": "mtp" if shape.startswith("qwen") else "ngram", "adaptive_drafting": False}
    cramped = OPTIONS | drafting | {"max_num_batched_tokens": 200, "enforce_eager": shape.startswith("gemma")}
    engine = LocalEngine(folder, **cramped)
    advance, scheduler, turns = engine.engine.advance, engine.scheduler, iter(range(10**9))

    def advance_and_preempt():
        if next(turns) % 11 == 10 and scheduler._running.sequences:
            scheduler._running.preempt(scheduler._running.sequences[-1])
        return advance()

    engine.engine.advance = advance_and_preempt
    assert bits(engine.run(records)) == expected
    assert scheduler.load().preemptions >= 3
    assert scheduler.load().draft_tokens > 0 or shape.startswith("gemma")
