"""The model on which `benchmarks.tiles` times its candidates."""

import pytest

from benchmarks import local, tiles
from relight.bench.workloads import SHAPES

CONFIGS = SHAPES | {"gpt2": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_positions": 1024}}


@pytest.mark.parametrize("name", ["llama-8b", "llama-13b", "opt-6.7b", "gpt2", "qwen3.8-27b", "gemma4-31b"])
def test_a_model_of_any_context_length_is_cut_to_a_few_layers_that_take_the_largest_step(name):
    spec = local.describe(tiles.few_layers(CONFIGS[name]))
    assert len(spec.layers) == tiles.LAYERS
    assert spec.max_positions > max(tiles.GEMM_ROWS)
