"""Each vision family against transformers."""

import json

import pytest
import torch
import transformers
from msgspec.structs import replace

from relight.models.vision import layers
from tests.support.checkpoints import edited_copy
from tests.support.engines import LocalEngine
from tests.support.families import check_as_close_as_transformers
from tests.support.vision import IMAGE, VISION_VARIANTS, Prompts, VisionOracle, draw, save_vision_variant, words

PROMPTS = [
    [words(40)],
    [words(5), draw(61, 47), words(9)],
    [words(21), draw(33, 90, 1), words(2), draw(200, 23, 2), words(50), draw(1, 1, 3), words(3)],
]
TEXT_ONLY = tuple(range(3, IMAGE))  # transformers would look for an image behind a sampled image token


def run(engine, maker, prompts=PROMPTS, max_tokens=6):
    """Return each prompt's ids with its pictures, its output, and the output's logprobs."""
    records = [maker.record(parts, max_tokens, allowed_ids=TEXT_ONLY) for parts in prompts]
    return [
        ((record.prompt, [part for part in parts if not isinstance(part, list)]), outcome.tokens, outcome.logprobs)
        for parts, record, outcome in zip(prompts, records, engine.run(records), strict=True)
    ]


class Judge:
    """Takes a prompt with its pictures, so that the helpers for text can use it."""

    def __init__(self, *arguments, **processor_kwargs):
        self._oracle = VisionOracle(*arguments, **processor_kwargs)

    def chosen(self, prompt, output):
        return self._oracle.chosen(prompt[0], output, prompt[1])

    def worst_error(self, runs):
        return max(float((self.chosen(prompt, out) - torch.tensor(found)).abs().max()) for prompt, out, found in runs)


@pytest.mark.parametrize("name", VISION_VARIANTS)
def test_logprobs_equal_transformers_with_no_image_one_and_several(name, tmp_path, monkeypatch):
    folder = save_vision_variant(tmp_path, name)
    maker, judge = Prompts(folder), Judge(folder)
    for budget, part_patches in (512, 8192), (13, 50):  # chunks end within images, and a tower works in parts
        monkeypatch.setattr(layers, "PART_PATCHES", part_patches)
        error = judge.worst_error(run(LocalEngine(folder, max_num_batched_tokens=budget), maker))
        print(f"{name}, steps of {budget} tokens: worst error {error:.1e}")
        assert error < 1e-3


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_a_prompts_own_logprobs_equal_transformers_when_it_ends_within_an_image(name, tmp_path):
    folder, picture = save_vision_variant(tmp_path, name), draw(61, 47)
    made = Prompts(folder).record([words(5), picture, words(9), picture], 3, prompt_logprobs=0, allowed_ids=TEXT_ONLY)
    made = replace(made, prompt=made.prompt[: made.images[-1].end])
    [outcome] = LocalEngine(folder, max_num_batched_tokens=13).run([made])
    tokens = made.prompt[1:] + outcome.tokens
    expected = VisionOracle(folder).logprobs(made.prompt, outcome.tokens, [picture] * 2, num_scored=len(tokens))
    assert outcome.prompt_logprobs + outcome.logprobs == pytest.approx(expected[range(len(tokens)), tokens], abs=1e-3)


def test_m_rope_with_yarn_past_the_native_length(tmp_path):
    saved = save_vision_variant(tmp_path / "saved", "qwen3-vl")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    text = json.loads((saved / "config.json").read_text())["text_config"]
    text["rope_parameters"] |= yarn
    engine = LocalEngine(saved, hf_overrides={"rope_scaling": yarn})
    judge = Judge(edited_copy(saved, tmp_path / "scaled", text_config=text))
    assert judge.worst_error(run(engine, Prompts(saved), [[words(100), draw(61, 47), words(30)]])) < 1e-3


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "qwen2.5-vl", "gemma3", "gemma4", "gemma4-12b", "smolvlm"])
def test_in_bfloat16_a_family_is_as_close_to_float32_as_in_transformers(name, device, tmp_path):
    folder = save_vision_variant(tmp_path, name, torch.bfloat16)
    engine = LocalEngine(folder, device=device, dtype="bfloat16", max_num_seqs=4, max_num_batched_tokens=100)
    runs = run(engine, Prompts(folder), PROMPTS[1:], 60)
    check_as_close_as_transformers(name, runs, Judge(folder, device), Judge(folder, device, torch.bfloat16))


PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}


@pytest.mark.parametrize(
    ("name", "given", "theirs", "num_tokens"),
    [
        ("qwen3-vl", {"max_pixels": 1024}, {"max_pixels": 1024}, [12]),
        ("gemma3", PAN_AND_SCAN, PAN_AND_SCAN | {"pan_and_scan_max_num_crops": 4}, [49] * 4),
        ("smolvlm", {"do_image_splitting": False}, {"do_image_splitting": False}, [25]),
    ],
)
def test_mm_processor_kwargs_reach_the_processor(name, given, theirs, num_tokens, tmp_path):
    folder, parts = save_vision_variant(tmp_path, name), [words(3), draw(150, 50), words(3)]
    maker, engine = Prompts(folder, mm_processor_kwargs=given), LocalEngine(folder, mm_processor_kwargs=given)
    assert [span.image.num_tokens for span in maker.record(parts).images] == num_tokens
    more = {"pan_and_scan_min_ratio_to_activate": 1.2} if name == "gemma3" else {}
    assert Judge(folder, **theirs | more).worst_error(run(engine, maker, [parts])) < 1e-3


@pytest.mark.parametrize("size", [(150, 50), pytest.param((90, 100), marks=pytest.mark.slow)])
def test_a_placeholder_becomes_the_text_that_transformers_writes(size, tmp_path):
    """Only these two families' whole processors work without torchvision. The others write one run of tokens."""
    special = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    for name, kind, options, tokens, length, placeholder in [
        ("gemma3", "Gemma3Processor", PAN_AND_SCAN, special, {"image_seq_length": 49}, "<start_of_image>"),
        ("smolvlm", "Idefics3Processor", {}, {}, {"image_seq_len": 25}, "<image>"),
    ]:
        folder, picture = save_vision_variant(tmp_path / name, name), draw(*size)
        maker = Prompts(folder, mm_processor_kwargs=options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
        theirs = getattr(transformers, kind)(VisionOracle(folder).processor, tokenizer, **length)
        [expected] = theirs(images=[picture], text=placeholder, add_special_tokens=False, **options)["input_ids"]
        assert maker.record([picture]).prompt == list(expected)
