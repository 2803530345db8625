"""The FP8 cache, against transformers with its keys and values rounded in the same way."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from relight import StartupError
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.families import errors, run_and_score
from tests.support.oracle import Oracle
from tests.support.quantized import FP8

PROMISE = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}


def with_scales(source, target, scales, **config):
    named = {f"model.layers.{layer}.self_attn.{kind}": scale for layer in (0, 1) for kind, scale in scales.items()}
    return edited_copy(source, target, tensors=lambda t: t.update({n: torch.tensor(named[n]) for n in named}), **config)


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({}, (1, 1)),
        ({"k_scale": 0.011, "v_scale": 0.3}, (0.011, 0.3)),  # which clips the largest keys
        ({"kv_scale": [0.7]}, (0.7, 0.7)),
        ({"k_proj.output_scale": 0.3, "v_proj.output_scale": 0.7}, (0.3, 0.7)),
    ],
)
def test_it_equals_transformers_rounding_alike(tiny, tmp_path, monkeypatch, stored, scales):
    def attend(module, queries, keys, values, *others, **settings):
        pairs = zip((keys, values), scales, strict=True)
        rounded = ((part / scale).clamp(-448, 448).to(FP8).float() * scale for part, scale in pairs)
        return plain(module, queries, *rounded, *others, **settings)

    engine = LocalEngine(with_scales(tiny, tmp_path, stored), kv_cache_dtype="fp8", max_num_batched_tokens=24)
    runs, oracle, plain = run_and_score(engine, [5, 40], 8), Oracle(tiny), modeling_llama.eager_attention_forward
    assert errors(oracle, runs).median() > 1e-2
    oracle.model.set_attn_implementation("eager")
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    assert errors(oracle, runs).median() < 1e-4  # a number near the middle of two codes may take either


def test_a_wider_cache_needs_no_scales(tiny, tiny_oracle, tmp_path):
    folder = with_scales(tiny, tmp_path, {"k_scale": 0.001, "v_scale": 9.0}, quantization_config=PROMISE)
    LocalEngine(folder).check_greedy(tiny_oracle, [ids(20)])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "lacks model.layers.0.self_attn.k_scale"),
        ({"k_scale": 1.0}, "lacks model.layers.0.self_attn.v_scale"),
        ({"k_scale": 1.0, "v_scale": 0.0}, "v_scale in .* is 0.0, but a scale must be positive and finite"),
        ({"k_scale": [1.0, 2.0], "v_scale": 1.0}, r"k_scale in .* has shape \[2\]"),
    ],
)
def test_bad_scales_are_refused(tiny, tmp_path, stored, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(with_scales(tiny, tmp_path, stored, quantization_config=PROMISE), kv_cache_dtype="fp8_e4m3")


def test_it_takes_a_byte_for_each_number_on_the_device_and_in_the_host_tier(tiny):
    sizes = {"kv_cache_tokens": None, "kv_cache_memory_bytes": 2**14, "swap_space": 2**-10}
    engine = LocalEngine(tiny, kv_cache_dtype="fp8", **sizes)
    per_token = 2 * 2 * 2 * 16  # layers, keys and values, heads, head size
    assert (engine.ready.cache_tokens, engine.ready.host_tokens) == (2**14 // per_token, 2**20 // per_token)
    assert engine.ready.types == "float32 (fp8 cache)"

    engine.engine.runner.shard.host.grow(10**6)
    first, _, _, again = (engine.run([record(ids(100, seed))])[0] for seed in (0, 1, 2, 0))
    assert again.progress[0].num_cached >= 96  # from the host tier, since the others took the whole cache
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-3)
