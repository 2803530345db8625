"""Vision checkpoints as people have them, and those that are served as text alone."""

import contextlib
import json
import re
import shutil

import PIL.Image
import pytest
import torch

from relight.core.errors import InvalidRequestError, StartupError
from relight.core.options import EngineOptions
from relight.front.checkpoint.config import describe_served
from relight.front.checkpoint.pictures import PictureProcessor
from relight.front.checkpoint.weights import pin_weights
from relight.models import weights
from relight.ops import reference
from tests.support.checkpoints import edited_copy
from tests.support.engines import LocalEngine, describe
from tests.support.published import folder_of, needs_published
from tests.support.quantized import FORMATS, MATRIX, quantized_copy
from tests.support.samplings import check_same
from tests.support.vision import QWEN, VISION_VARIANTS, Prompts, draw, save_vision_variant, words

PARTS = [words(5), draw(61, 47), words(9)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_vision_variant(tmp_path_factory.mktemp("qwen"), "qwen3-vl")


def outcomes(folder, maker, parts=PARTS, **options):
    return LocalEngine(folder, **options).run([maker.record(parts)])


def pinned(folder, **options):
    options, spec = describe(folder, options)
    with contextlib.ExitStack() as files:
        return pin_weights(spec, options, files)


def renamed(pattern, replacement):
    def rename(tensors):
        moved = {re.sub(pattern, replacement, name): tensors.pop(name) for name in list(tensors)}
        tensors.update(moved)

    return rename


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.visual.merger.norm.bias"), "lacks merger.norm.bias"),
        (lambda tensors: tensors.update({"model.visual.more": torch.ones(1)}), "unknown tensors: model.visual.more"),
        (lambda tensors: tensors.update({"model.visual.pos_embed.weight": torch.ones(9, 32)}), r"has shape \[9, 32\]"),
    ],
)
def test_a_tower_that_does_not_match_its_config_is_left_out_with_a_warning(qwen, edit, message, tmp_path, caplog):
    folder = edited_copy(qwen, tmp_path, tensors=edit)
    spec = pinned(folder)
    assert (spec.vision, "do not match its config" in spec.why_no_vision) == (None, True)
    assert re.search(message, caplog.text)
    assert LocalEngine(folder, language_model_only=True).engine.runner.model.tower is None


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e4b", "gemma4-12b", "qwen2.5-vl", "smolvlm"])
def test_a_tower_that_matches_its_config_is_kept(name, tmp_path):
    assert pinned(save_vision_variant(tmp_path, name)).vision


def test_why_a_model_takes_no_images(qwen, tmp_path):
    def strip(tensors):
        for name in [name for name in tensors if ".visual." in name]:
            del tensors[name]

    def why(name, options=None, **edits):
        spec = pinned(edited_copy(qwen, tmp_path / name, **edits), **options or {})
        assert spec.vision is None
        return spec.why_no_vision

    tower = json.loads((qwen / "config.json").read_text())["vision_config"]
    assert pinned(qwen).vision
    assert "turns them off" in why("off", {"limit_mm_per_prompt": {"image": 0}})
    assert "need a tokenizer" in why("untokenized", {"skip_tokenizer_init": True})
    assert "sets language_model_only" in why("exported", language_model_only=True)
    assert "no tensors of a tower" in why("stripped", tensors=strip)
    assert "quantized (model.visual.blocks.0" in why(
        "packed", tensors=renamed(r"(\.0\.attn\.qkv)\.weight", r"\1.qweight")
    )
    assert "activation 'mish'" in why("odd", vision_config=tower | {"hidden_act": "mish"})
    assert "patch_size is 4, but the tower needs 8" in why("mixed", vision_config=tower | {"patch_size": 8})
    assert "not among the 320" in why("foreign", image_token_id=320)
    (edited_copy(qwen, tmp_path / "bare") / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in pinned(tmp_path / "bare").why_no_vision


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fps": 2}, "has 'fps'; this model takes only min_pixels, max_pixels, size"),
        ({"max_pixels": "many"}, "a bad max_pixels: Expected `int`"),
        ({"min_pixels": 10**6}, "min_pixels 1000000 exceeds max_pixels 8192"),
    ],
)
def test_bad_mm_processor_kwargs_stop_the_start(qwen, given, message):
    with pytest.raises(StartupError, match=message):
        describe(qwen, {"mm_processor_kwargs": given})


@pytest.mark.parametrize("given", [{}, {"min_pixels": 8192}, {"max_pixels": 64}])
def test_no_picture_that_the_processor_takes_exceeds_the_planned_size(qwen, given):
    spec = describe(qwen, {"mm_processor_kwargs": given})[1]
    processor = PictureProcessor(spec)
    sizes = [(width, height) for width in (1, 7, 33, 199) for height in (1, 9, 200)] + [(1990, 10), (700, 700)]
    counts = [processor.process(PIL.Image.new("RGB", size)).images[0].num_tokens for size in sizes]
    assert spec.vision.max_image_tokens / 2 < max(counts) <= spec.vision.max_image_tokens
    with pytest.raises(InvalidRequestError, match=r"201 x 1 pixels: .*aspect ratio"):
        processor.process(PIL.Image.new("RGB", (201, 1)))


def test_the_processors_settings_may_lie_in_processor_config(qwen, tmp_path):
    (edited_copy(qwen, tmp_path) / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": QWEN.processor}))
    assert Prompts(tmp_path).record(PARTS).images == Prompts(qwen).record(PARTS).images


def test_every_tile_of_a_picture_has_a_hash_of_the_whole(tmp_path):
    maker, picture = Prompts(save_vision_variant(tmp_path, "smolvlm")), PIL.Image.new("RGB", (84, 84))
    first = maker.processor.process(picture).images
    picture.putpixel((83, 83), (255, 0, 0))
    second = maker.processor.process(picture).images
    assert first[0].pixels == first[1].pixels == second[0].pixels
    assert len({image.hash for image in first + second}) == 10


@pytest.mark.parametrize("format", ["awq", "fp8-at-load"])
def test_a_quantized_checkpoint_keeps_its_dense_tower(qwen, format, tmp_path):
    def choose(module):
        return ".visual." not in module and MATRIX.fullmatch(f"{module}.weight") and FORMATS[format]

    packed, twin, options = quantized_copy(qwen, tmp_path, FORMATS[format], choose=choose)
    for folder in packed, twin:
        shutil.copy(qwen / "preprocessor_config.json", folder)
    assert pinned(packed, **options).vision
    check_same(outcomes(packed, Prompts(qwen), **options), outcomes(twin, Prompts(qwen)))


def test_with_dummy_weights_an_image_counts_and_text_is_as_without_the_tower(tmp_path):
    folder = save_vision_variant(tmp_path, "gemma4-e4b")
    maker, engine = Prompts(folder), LocalEngine(folder, load_format="dummy")
    cat, dog, text = engine.run([maker.record(parts) for parts in ([draw(9, 9, 1)], [draw(9, 9, 2)], [words(9)])])
    assert cat.logprobs != pytest.approx(dog.logprobs, abs=1e-3)
    check_same([text], outcomes(folder, maker, [words(9)], load_format="dummy", language_model_only=True))


def test_qwen2_5_vl_as_it_is_published(tmp_path):
    """Its config is flat and names M-RoPE as a type, and its tensors have no `language_model`."""
    saved = save_vision_variant(tmp_path / "saved", "qwen2.5-vl")
    folder = edited_copy(saved, tmp_path / "published", tensors=renamed(r"language_model\.|^model\.(?=visual)", ""))
    config = json.loads((saved / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    (folder / "config.json").write_text(json.dumps(config))
    check_same(outcomes(folder, Prompts(folder)), outcomes(saved, Prompts(saved)))


def test_an_overflow_of_float16_in_qwen2_5_vls_last_block_does_not_fail_the_request(tmp_path):
    def enlarge(tensors):
        [name] = [name for name in tensors if name.endswith("visual.blocks.2.mlp.down_proj.weight")]
        tensors[name][0] = 6e4

    saved = save_vision_variant(tmp_path / "saved", "qwen2.5-vl")
    [outcome] = outcomes(edited_copy(saved, tmp_path / "large", tensors=enlarge), Prompts(saved), dtype="float16")
    assert (len(outcome.tokens), outcome.progress[-1].error) == (6, None)


@pytest.mark.parametrize("expert_size", [40, 48, 96])
def test_qwen3_vl_has_its_experts_stacked_either_way(expert_size, tmp_path, monkeypatch):
    """With the hidden size of 96, one of the two stacks may be square."""
    monkeypatch.setitem(VISION_VARIANTS["qwen3-vl-moe"][1], "moe_intermediate_size", expert_size)

    def transpose(tensors):
        stacks = [name for name, tensor in tensors.items() if tensor.dim() == 3]
        assert len(stacks) == 4
        tensors.update({name: tensors[name].mT.contiguous() for name in stacks})

    saved = save_vision_variant(tmp_path / "saved", "qwen3-vl-moe")
    folder = edited_copy(saved, tmp_path / "turned", tensors=transpose)
    check_same(outcomes(folder, Prompts(saved)), outcomes(saved, Prompts(saved)))


@needs_published
@pytest.mark.parametrize(
    ("name", "processor", "max_image_tokens"),
    [
        ("Qwen3.8-27B", {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}, 16384),
        ("Qwen3-VL-8B-Instruct", {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}, 16384),
        ("gemma-4-31B-it", {"max_soft_tokens": 280}, 280),
    ],
)
def test_a_published_tower_has_the_tensors_of_transformers(name, processor, max_image_tokens, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    shutil.copy(folder_of(name) / "config.json", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    spec = describe_served(tmp_path, EngineOptions(str(tmp_path)))
    assert spec.vision.max_image_tokens == max_image_tokens
    tower = weights.build(spec, reference).tower
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path)).state_dict()
    expected = {tower.rename(name): tensor.shape for name, tensor in theirs.items() if tower.rename(name)}
    assert {name: parameter.shape for name, parameter in tower.named_parameters()} == expected
