"""The configs of published Qwen3.5 models, from the folder that `RELIGHT_TEST_REAL` names."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from relight.bench.workloads import SHAPES
from relight.core.model import Recurrent
from relight.front.checkpoint.config import describe_model
from relight.models import weights
from relight.ops import reference
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine
from tests.support.families import wandering
from tests.support.published import folder_of, needs_published, stored_names

pytestmark = needs_published
MODELS = "Qwen3.8-27B", "Qwen3.6-35B-A3B", "Qwen3.5-35B-A3B"

# A layer's tensors in the published checkpoints' indexes, with the experts one by one as in the quantized ones.
LAYER = [
    *(f"{norm}_layernorm.weight" for norm in ("input", "post_attention")),
    *(f"linear_attn.{name}" for name in ("A_log", "dt_bias", "conv1d.weight", "norm.weight", "out_proj.weight")),
    *(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")),
    *(f"self_attn.{name}.weight" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
]
MLP = [f"{part}_proj.weight" for part in ("gate", "up", "down")]
DENSE = [f"mlp.{name}" for name in MLP]
SPARSE = [f"mlp.{expert}.{name}" for expert in ("experts.N", "shared_expert") for name in MLP]
SPARSE += ["mlp.gate.weight", "mlp.shared_expert_gate.weight"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_published_tensors_and_the_size_that_transformers_gives_it(name):
    model = weights.build(describe_model(folder_of(name)), reference)
    text = ["embed_tokens.weight", "norm.weight"]
    text += [f"layers.N.{each}" for each in LAYER + (SPARSE if "A3B" in name else DENSE)]
    published = ["lm_head.weight", *(f"model.language_model.{each}" for each in text)]
    assert {re.sub(r"\.\d+\.", ".N.", each) for each in stored_names(model)} == set(map(model.rename, published))
    assert not any(map(model.rename, ["mtp.layers.0.self_attn.q_proj.weight", "model.visual.blocks.0.attn.qkv.weight"]))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder_of(name)).text_config)
    assert weights.count(model) == theirs.num_parameters()


@pytest.mark.parametrize(("name", "state_mib"), [("Qwen3.8-27B", 144), ("Qwen3.6-35B-A3B", 60)])
def test_a_built_in_shape_is_the_published_model(tmp_path, name, state_mib):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name.lower()]))
    ours, published = describe_model(tmp_path), describe_model(folder_of(name))
    for field in "layers", "mlps", "vocab_size", "hidden_size", "max_positions", "tied_head", "stored_dtype":
        assert getattr(ours, field) == getattr(published, field), field
    states = [layer.cache for layer in published.layers if isinstance(layer.cache, Recurrent)]
    assert sum(state.kv_heads * state.matrix_bytes for state in states) == state_mib * 2**20
    assert published.rope.width(published.head_dim) == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_starts_with_dummy_weights_and_fewer_layers(name):
    fewer = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "vocab_size": 1024}
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 256, "kv_cache_tokens": 16384}
    engine = LocalEngine(folder_of(name), load_format="dummy", dtype="bfloat16", hf_overrides=fewer, **sizes)
    [outcome] = engine.run([wandering(ids(20), 3)])
    assert len(outcome.tokens) == 3
    assert all(-15 < logprob < 0 for logprob in outcome.logprobs)
