"""Whatever happens to a sequence with images, its output stays the same, and no image is encoded without need."""

import contextlib
import functools
import itertools
import random

import pytest
import torch
from msgspec.structs import replace

from relight.core.errors import StartupError
from relight.core.images import Image
from relight.engine import loop
from relight.engine.runner import images
from relight.engine.runner.images import FeatureRing, ImageRunner
from relight.engine.startup import memory
from relight.engine.startup.warm_up import profile_run
from tests.support.engines import MODES, LocalEngine, describe
from tests.support.handover import Pair
from tests.support.heads import add_tensors, edit_text_config, mtp_tensors, save_assistant, save_dflash
from tests.support.keeper import OPTIONS, Keeper
from tests.support.samplings import blurred_copy, check_same
from tests.support.split_engine import split_engine
from tests.support.vision import Prompts, draw, save_vision_variant, words

OUTPUT = 24
CAT, DOG = draw(88, 72, 1), draw(88, 72, 2)
STEM = words(37)
PROMPTS = [
    [STEM, CAT, words(50)],
    [STEM, DOG, words(50)],
    [STEM, CAT, words(7, 1)],
    [draw(30, 90, 3), draw(120, 20, 4), words(18), CAT],
    [words(45, 2)],
]
ROOMY = {"kv_cache_tokens": 16384}
DRAFTING = {"adaptive_drafting": False, "num_speculative_tokens": 3}


class Subject:
    def __init__(self, folder, name):
        self.name, self.folder = name, save_vision_variant(folder, name)
        self.prompts = Prompts(self.folder)

    def records(self, **sampling):
        """At a high temperature the shared noise decides, so that a drafter with random weights is often right."""
        own = {"temperature": 6.0} | sampling
        return [self.prompts.record(parts, OUTPUT, seed=seed, **own) for seed, parts in enumerate(PROMPTS)]

    def alone(self, records):
        """Run each record in one chunk, with nothing cached."""
        engine = LocalEngine(self.folder, **ROOMY, num_speculative_tokens=0)
        return [engine.run([replace(each, salt=bytes([number]))])[0] for number, each in enumerate(records)]

    @functools.cached_property
    def expected(self):
        return self.alone(self.records())

    def check(self, engine):
        check_same(engine.run(self.records()), self.expected)
        return engine.scheduler.load()


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return functools.cache(lambda name: Subject(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture(
    params=["qwen3.5", "gemma4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3-vl", "gemma3"))]
)
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture(params=["overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
def mode(request):
    return MODES[request.param]


@pytest.fixture(autouse=True)
def _count_encodings(monkeypatch):
    def count(runner, image):
        runner.num_encoded += bool(image.pixels)  # On a GPU, the start makes one up.
        return encode(runner, image)

    encode = ImageRunner._encode
    monkeypatch.setattr(ImageRunner, "num_encoded", 0, raising=False)
    monkeypatch.setattr(ImageRunner, "_encode", count)


def images_of(engine):
    return engine.engine.runner.forward.images


def test_prompts_that_differ_only_in_an_image_share_no_block_past_its_start(subject):
    engine, (cat, dog, *_) = LocalEngine(subject.folder, **ROOMY), subject.records()
    assert cat.prompt == dog.prompt
    engine.run([cat])
    engine.run([replace(dog, seed=cat.seed)])
    [outcome] = engine.run([subject.prompts.record([STEM, draw(88, 72, 5), words(50)], seed=cat.seed)])
    assert outcome.progress[0].num_cached == 32 < cat.images[0].start
    [again] = engine.run([replace(dog, id=cat.id)])
    assert again.progress[0].num_cached > dog.images[0].end
    check_same([again], subject.expected[1:2])


def test_a_second_turn_finds_the_images_blocks_and_encodes_nothing(subject):
    engine, first = LocalEngine(subject.folder, **ROOMY), subject.records()[0]
    [reply] = engine.run([first])
    images_of(engine).ring.clear()
    second = replace(first, prompt=first.prompt + reply.tokens + words(20, 3))
    check_same(engine.run([second]), subject.alone([second]))
    assert images_of(engine).num_encoded == 1


def test_other_questions_resume_within_the_image_and_encode_nothing(subject, mode):
    engine = LocalEngine(subject.folder, **mode | ROOMY)
    records = [subject.prompts.record([words(35), CAT, words(4, seed)]) for seed in range(3)]
    outcomes = [engine.run([each])[0] for each in records]
    [span] = records[0].images
    assert span.start < outcomes[-1].progress[0].num_cached < span.end
    check_same(outcomes, subject.alone(records))
    assert images_of(engine).num_encoded == 1


def test_another_salt_shares_no_features(subjects):
    subject = subjects("qwen3.5")
    engine, first = LocalEngine(subject.folder), subject.records()[0]
    engine.run([first])
    engine.run([replace(first, salt=b"another tenant")])
    assert images_of(engine).num_encoded == 2


def test_in_chunks_that_are_shorter_than_an_image(subject, mode, passes):
    engine = LocalEngine(subject.folder, **mode | ROOMY | {"max_num_batched_tokens": 19})
    assert subject.expected
    passes.clear()
    subject.check(engine)
    assert images_of(engine).num_encoded == 4
    largest, vision = max(each.num_tokens for each in passes if not each.graph), subject.prompts.spec.vision
    assert 19 <= largest <= 19 + 2 * (vision.min_chunk - 1)


def test_features_that_were_overwritten_are_encoded_again(subject, monkeypatch):
    monkeypatch.setattr(images, "SPARE_TOKENS", 0)
    engine = LocalEngine(subject.folder, **ROOMY, max_num_batched_tokens=150)
    subject.check(engine)
    assert images_of(engine).num_encoded > 4


def test_the_ring_never_names_rows_that_another_image_has_taken():
    rng, ring, rows = random.Random(0), FeatureRing(100), [None] * 100
    pool = [Image(hash=bytes([n]), rows=1, columns=rng.randint(1, 60), pixels=b"", levels=b"") for n in range(12)]
    num_found = 0
    for image in rng.choices(pool, k=2000):
        slot, is_new = ring.place(b"", image)
        own = [(image.hash, index) for index in range(image.num_tokens)]
        if is_new:
            rows[slot : slot + len(own)] = own
        assert (rows[slot : slot + len(own)], len(rows)) == (own, 100)
        num_found += not is_new
    assert num_found > 200


def test_under_preemption(subject, mode):
    engine = LocalEngine(subject.folder, **mode, kv_cache_tokens=208, swap_space=0)
    records = [subject.prompts.record([words(3, seed), draw(60, 30, seed), words(3)], 40) for seed in range(5)]
    check_same(engine.run(records), subject.alone(records))
    assert engine.scheduler.load().preemptions > 0


def test_an_images_blocks_come_back_from_the_host_tier_and_serve_no_other_image(subjects):
    subject = subjects("gemma4")
    engine, (cat, dog, *_) = LocalEngine(subject.folder, kv_cache_tokens=512, swap_space=0.05), subject.records()
    engine.run([cat])
    for seed in range(8):
        engine.run([subject.prompts.record([words(200, 10 + seed)], 1)])
    images_of(engine).ring.clear()
    check_same([engine.run([each])[0] for each in (cat, dog)], subject.expected[:2])
    assert engine.scheduler.load().restored_tokens > 0
    assert images_of(engine).num_encoded == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_whole_images_in_a_small_cache(subjects, seed):
    """Each is longer than two windows."""
    subject, rng = subjects("gemma4"), random.Random(seed)
    options = {"kv_cache_tokens": 240, "max_num_batched_tokens": rng.choice([1, 9, 80, 200]), "max_num_seqs": 4}
    engine = LocalEngine(subject.folder, **MODES["overlapped"], **options)
    parts = [[words(rng.randrange(40), n), CAT, words(rng.randrange(40)), draw(40, 9 + n, n)] for n in range(4)]
    records = [subject.prompts.record(each, 8) for each in parts]
    assert max(len(each.prompt) for each in records) + 8 <= engine.ready.max_model_len
    check_same(engine.run(records), subject.alone(records))


def save_drafter(subject, folder, drafter):
    """Return the folder of a model that equals the subject's, and its `speculative_model`."""
    if drafter == "mtp":
        add_tensors(save_vision_variant(folder, subject.name), mtp_tensors(folder))
        edit_text_config(folder, mtp_num_hidden_layers=1)
        return folder, drafter
    savers = {
        "dflash": lambda: save_dflash(folder, subject.folder),
        "assistant": lambda: save_assistant(folder, "gemma4-26b-a4b"),
        "model": lambda: blurred_copy(subject.folder, folder),
    }
    return subject.folder, str(savers[drafter]())


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("qwen3.5", "mtp"),
        ("gemma4", "assistant"),
        *(pytest.param("qwen3-vl", drafter, marks=pytest.mark.slow) for drafter in ("dflash", "model")),
    ],
)
def test_with_drafts(subjects, name, drafter, mode, tmp_path):
    subject = subjects(name)
    folder, speculative_model = save_drafter(subject, tmp_path, drafter)
    options = mode | ROOMY | DRAFTING | {"speculative_model": speculative_model, "max_num_batched_tokens": 61}
    load = subject.check(LocalEngine(folder, **options))
    assert 10 < load.accepted_tokens < load.draft_tokens


def test_with_drafts_that_are_looked_up(subjects, mode):
    subject = subjects("qwen3.5")
    engine = LocalEngine(subject.folder, **mode | ROOMY | DRAFTING, speculative_model="ngram")
    records = subject.records(allowed_ids=(70, 71))
    check_same(engine.run(records), subject.alone(records))
    assert 10 < engine.scheduler.load().accepted_tokens < engine.scheduler.load().draft_tokens


def test_a_head_drafts_at_the_positions_that_follow_its_targets(subjects, tmp_path):
    subject = subjects("qwen3.5")
    folder, _ = save_drafter(subject, tmp_path, "mtp")
    engine = LocalEngine(folder, **ROOMY | DRAFTING, speculative_model="mtp")
    head, seen = engine.engine.runner.draft.forward.model, []
    head.rotaries.register_forward_pre_hook(lambda _, given: seen.append(given[0].tolist()))
    engine.run([record := subject.records()[0]])
    [image] = [span.image for span in record.images]
    end = len(record.prompt) - image.num_tokens + max(image.rows, image.columns)
    assert [seen[0][-1], *seen[1:4]] == [end - 1, [end], [end + 1], [end + 2]]


@pytest.mark.parametrize(
    ("name", "tensor", "stages"),
    [("qwen3.5", 2, 1), ("gemma4", 2, 1), ("qwen3-vl", 1, 3), pytest.param("gemma3", 2, 2, marks=pytest.mark.slow)],
)
def test_on_several_ranks(subjects, name, tensor, stages):
    """Qwen3-VL's second stage adds features of its own, and its third has no tower."""
    subject = subjects(name)
    with split_engine(subject.folder, tensor, stages, **ROOMY, max_num_batched_tokens=61) as engine:
        subject.check(engine)
        assert (engine.engine.runner.model.tower is None) == (stages > 1)


def test_after_a_hand_over_the_decode_engine_encodes_nothing(subject, mode):
    pair = Pair(subject.folder, "mapped", **mode | ROOMY)
    handed = [pair.offer(each) for each in subject.records()[:2]]
    outcomes = pair.decode.run(handed)
    for record, outcome, expected in zip(handed, outcomes, subject.expected, strict=False):
        assert record.output + outcome.tokens == expected.tokens
        assert outcome.logprobs == pytest.approx(expected.logprobs[1:], abs=1e-3)
        assert outcome.progress[0].arrival.error is None
    assert images_of(pair.decode).num_encoded == 0


@torch.inference_mode()
def test_across_kills_with_a_keeper(subject):
    keeper = Keeper(subject.folder, **OPTIONS | MODES["overlapped"] | {"kv_cache_tokens": 4096})
    running = {each.id: each for each in subject.records()[:2]}
    outputs, num_encoded = {number: [] for number in running}, []
    while running:
        local = keeper.take_over()
        for each in running.values():
            local.scheduler.submit(replace(each, output=list(outputs[each.id])))
        for progress in itertools.chain.from_iterable(local.engine.advance() for _ in range(12)):
            outputs[progress.id].append(progress.token)
            if progress.finish:
                del running[progress.id]
        num_encoded.append(images_of(local).num_encoded)
    assert list(outputs.values()) == [outcome.tokens for outcome in subject.expected[:2]]
    assert num_encoded[:2] == [2, 0]


@contextlib.contextmanager
def failing_tower(engine, fails):
    """Have the tower run out of memory in each call for whose number `fails` is true."""
    calls = itertools.count()

    def fail(*_):
        if fails(next(calls)):
            torch.empty(2**50, device=engine.store.buffer.device)

    with engine.engine.runner.model.tower.register_forward_pre_hook(fail):
        yield


def test_an_encoder_that_runs_out_of_memory_is_retried(subject, mode):
    engine = LocalEngine(subject.folder, **mode | ROOMY)
    with failing_tower(engine, lambda call: call in (1, 3)):
        assert subject.check(engine).retried_steps == 2


def test_an_image_that_never_fits_ends_the_engine_as_a_token_would(subject, monkeypatch):
    monkeypatch.setattr(loop, "LAST_TRY_PAUSE", 0)
    engine = LocalEngine(subject.folder, **ROOMY)
    engine.scheduler.budget._clock = lambda: 1e6  # so that it never grows back
    with failing_tower(engine, lambda _: True), pytest.raises(RuntimeError, match="allocate"):
        engine.run(subject.records()[:2])
    assert engine.scheduler.num_retried_steps < 2 * loop.LAST_TRIES


@pytest.mark.parametrize("max_num_seqs", [128, 512])
@torch.inference_mode()
def test_the_worst_step_has_the_largest_image(subject, max_num_seqs, passes):
    """With as many sequences as tokens, each chunk is one token."""
    engine, vision, seen = LocalEngine(subject.folder, max_num_seqs=max_num_seqs), subject.prompts.spec.vision, []
    engine.engine.runner.model.tower.register_forward_hook(lambda _, __, features: seen.append(len(features)))
    passes.clear()
    profile_run(engine.engine.runner, max_tokens=512, max_model_len=1000, max_logprobs=2)
    [size], [worst] = seen, passes
    assert 0.9 * vision.max_image_tokens <= size <= vision.max_image_tokens
    assert worst.num_tokens == 512 + 2 * size * bool(vision.bidirectional_layers)
    assert len(worst.images.tokens) > 0.6 * worst.num_tokens or max_num_seqs == 512


def test_a_length_limit_that_the_cache_lowers_names_the_way_to_leave_the_tower_out(subjects, monkeypatch):
    folder, hint = subjects("gemma4").folder, "--language-model-only"
    monkeypatch.setattr(memory, "cpu_room", lambda _, one, __: memory.Room(one // 2, one // 2, ""))
    [notice] = LocalEngine(folder, kv_cache_tokens=None).ready.notices
    assert notice.startswith("max_model_len is lowered")
    assert hint in notice
    with pytest.raises(StartupError, match=f"does not fit the KV cache.*{hint}"):
        LocalEngine(folder, kv_cache_tokens=None, max_model_len=describe(folder, {})[1].max_positions)
    [notice] = LocalEngine(folder, kv_cache_tokens=None, language_model_only=True).ready.notices
    assert hint not in notice


def test_text_takes_the_same_passes_and_gives_the_same_bits_as_without_the_tower(subject, passes):
    def run(**options):
        engine = LocalEngine(subject.folder, **options)
        passes.clear()
        [outcome] = engine.run(subject.records()[-1:])
        arrays = [[array.tolist() for packet in each.packets for array in packet] for each in passes]
        return outcome.tokens, outcome.logprobs, arrays, [(each.images, each.wanted is None) for each in passes]

    assert run() == run(language_model_only=True)
