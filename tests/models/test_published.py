"""The published configs of Gemma 4 and gpt-oss, and the names of their tensors."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from relight.bench.workloads import SHAPES
from relight.core.shard import Shard
from relight.engine.kv.layout import CacheLayout, Itemsizes
from relight.front.checkpoint.config import describe_model
from relight.models import weights
from relight.ops import reference
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine
from tests.support.families import wandering
from tests.support.published import folder_of, needs_published, stored_names

pytestmark = needs_published
SHAPE_OF = {"gemma-4-31B-it": "gemma4-31b", "gemma-4-26B-A4B": "gemma4-26b-a4b"}
SHAPE_OF |= {name: name for name in ("gpt-oss-20b", "gpt-oss-120b")}

# A layer's tensors in the published checkpoints, but with the experts one by one, as the loader takes them apart.
NORMS = [f"{norm}_layernorm.weight" for norm in ("input", "post_attention")]
ATTENTION = [f"self_attn.{part}_proj.weight" for part in "qkvo"]
MLP = [f"{part}_proj.weight" for part in ("gate", "up", "down")]
GEMMA = [*NORMS, *ATTENTION, "self_attn.q_norm.weight", "self_attn.k_norm.weight", "layer_scalar"]
GEMMA += [*(f"mlp.{name}" for name in MLP), *(f"{when}_feedforward_layernorm.weight" for when in ("pre", "post"))]
GEMMA_EXPERTS = [
    *(f"experts.N.{name}" for name in MLP),
    "router.proj.weight",
    "router.scale",
    "router.per_expert_scale",
]
GEMMA_EXPERTS += [f"{when}_feedforward_layernorm_{n}.weight" for when, n in [("pre", 2), ("post", 1), ("post", 2)]]
BIASED = [*ATTENTION, "mlp.router.weight", *(f"mlp.experts.N.{name}" for name in MLP)]
GPT_OSS = [*NORMS, "self_attn.sinks", *BIASED, *(name.replace(".weight", ".bias") for name in BIASED)]


@pytest.mark.parametrize("name", SHAPE_OF)
def test_a_model_has_the_published_tensors_and_the_size_that_transformers_gives_it(name):
    model, is_gemma = weights.build(describe_model(folder_of(name)), reference), "gemma" in name
    layer = GEMMA + GEMMA_EXPERTS * ("A4B" in name) if is_gemma else GPT_OSS
    text = ["embed_tokens.weight", "norm.weight", *(f"layers.N.{each}" for each in layer)]
    published = ["lm_head.weight", *(f"model.{'language_model.' * is_gemma}{each}" for each in text)]
    assert {re.sub(r"\.\d+\.", ".N.", each) for each in stored_names(model)} == set(map(model.rename, published))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder_of(name)).get_text_config())
    assert weights.count(model) == theirs.num_parameters() + model.spec.num_layers * is_gemma  # its scalars are buffers


def test_the_shape_of_qwen3s_mixture_is_the_published_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"]))
    ours, published = describe_model(tmp_path), describe_model(folder_of("Qwen--Qwen3-30B-A3B-FP8"))
    for field in "layers", "mlps", "vocab_size", "hidden_size", "max_positions", "tied_head":
        assert getattr(ours, field) == getattr(published, field), field


@pytest.mark.parametrize(("name", "kib_per_token"), [*zip(SHAPE_OF, [880, 220, 48, 72], strict=True)])
def test_a_built_in_shape_is_the_published_model_and_wastes_little_cache(tmp_path, name, kib_per_token):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[SHAPE_OF[name]]))
    ours, published = describe_model(tmp_path), describe_model(folder_of(name))
    for field in "layers", "mlps", "vocab_size", "hidden_size", "max_positions", "tied_head", "quantization":
        assert getattr(ours, field) == getattr(published, field), field
    assert Shard(published).kv_bytes_per_token(2) == kib_per_token * 1024
    layout = CacheLayout(Shard(published), 64, Itemsizes(2, 2))
    assert 1 <= layout.page_bytes * layout.config.pages_per_block / (64 * kib_per_token * 1024) < 1.03


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPE_OF)
def test_a_model_starts_with_dummy_weights_and_fewer_layers(name):
    fewer = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "vocab_size": 1024}
    if name == "gpt-oss-120b":  # the CPU holds experts in 16 bits, which is 6 GB a layer
        fewer |= {"num_hidden_layers": 1}
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 256}
    engine = LocalEngine(folder_of(name), load_format="dummy", dtype="bfloat16", hf_overrides=fewer, **sizes)
    [outcome] = engine.run([wandering(ids(20), 3)])
    assert len(outcome.tokens) == 3
    assert all(-70 < logprob <= 0 for logprob in outcome.logprobs)
