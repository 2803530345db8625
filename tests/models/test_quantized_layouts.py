"""Checkpoints that the formats' own libraries wrote load to the matrices that those libraries say they hold."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from relight.models.layers.linear import Linear
from tests.support.engines import LocalEngine
from tests.support.quantized import STAYS_PACKED

LAYOUTS = Path(__file__).parent / "layouts"  # `write.py` there makes them


@pytest.mark.parametrize("name", sorted(file.parent.name for file in LAYOUTS.glob("*/config.json")))
@torch.inference_mode()
def test_a_librarys_checkpoint_multiplies_as_it_says(name):
    model = LocalEngine(LAYOUTS / name, platform=STAYS_PACKED).engine.runner.model
    expected = load_file(LAYOUTS / name / "products.safetensors")
    probe = expected.pop("probe")
    for path, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.quantized:
            layer.activation, layer.gated = None, False
            products = torch.cat([expected.pop(module) for module in layer.stored_modules(path)])
            torch.testing.assert_close(layer(probe[: layer.in_features].T).T, products, atol=2e-6, rtol=0)
    assert not expected


def test_the_cache_scales_that_compressed_tensors_wrote_are_read():
    model = LocalEngine(LAYOUTS / "compressed-tensors-fp8-static", kv_cache_dtype="fp8").engine.runner.model
    assert model.model.layers[0].self_attn.attn.cache_scales.tolist() == [0.25, 0.5]


def test_a_notice_says_that_the_activations_of_w8a8_are_not_rounded():
    notices = LocalEngine(LAYOUTS / "compressed-tensors-w8a8").ready.notices
    assert any(notice.startswith("only the weights are 8-bit integers") for notice in notices)
