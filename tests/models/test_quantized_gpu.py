"""Quantized models through the kernels and graphs, against their dequantized twins in float32 under transformers.

The yardstick is the same checkpoint through the reference operations on the CPU, with the same types.
"""

import pytest
import torch

from relight import LLM, SamplingParams
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.families import errors, run_and_score, save_variant
from tests.support.faults import hit, pid_of
from tests.support.oracle import Oracle
from tests.support.quantized import FORMATS, STAYS_PACKED, quantized_copy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]

DEVICE = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024, "swap_space": 0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_variant(tmp_path_factory.mktemp("llama"), "llama-2", intermediate_size=576)


def check_as_close_as_the_reference(label, runs, info, packed, twin, options):
    """Rounding may send a token to another expert in either, so the close bound is on errors cut off at a cap."""
    peer = LocalEngine(packed, platform=STAYS_PACKED | {"fp8_gemms": info.fp8_activations}, **options)
    scored = peer.run([record([*prompt, *tokens], 0, prompt_logprobs=0) for prompt, tokens, _ in runs])
    peer_runs = [
        (p, tokens, each.prompt_logprobs[-len(tokens) :]) for (p, tokens, _), each in zip(runs, scored, strict=True)
    ]
    oracle = Oracle(twin)
    ours, theirs = errors(oracle, runs), errors(oracle, peer_runs)
    print(f"{label}, {info.types}: mean error {ours.mean():.4f}, and {theirs.mean():.4f} with the reference")
    most = 6 * theirs.median()
    assert theirs.median() < 0.25  # unrelated logits would differ by more than 1
    assert ours.clamp(max=most).mean() < 1.6 * theirs.clamp(max=most).mean()
    assert ours.median() < 2 * theirs.median()


def check(label, packed, twin, options, **device):
    engine = LocalEngine(packed, **DEVICE | options | device)
    assert engine.ready.num_graphs
    check_as_close_as_the_reference(
        label, run_and_score(engine, [1, 5, 70, 150], 30), engine.ready, packed, twin, options
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_format(llama, tmp_path, name):
    packed, twin, options = quantized_copy(llama, tmp_path, FORMATS[name])
    check(name, packed, twin, options | {"dtype": "float16" if name.startswith(("gptq-", "awq")) else "bfloat16"})


@pytest.mark.parametrize("name", ["gptq-4-act-order", "fp8-block", "modelopt-nvfp4", "compressed-mxfp4"])
def test_a_mixture_of_experts(tmp_path, name):
    dense = save_variant(tmp_path / "dense", "mixtral", intermediate_size=192)
    packed, twin, options = quantized_copy(dense, tmp_path, FORMATS[name])
    check(f"mixtral, {name}", packed, twin, options | {"dtype": "float16"})


@pytest.mark.parametrize("scaled", [False, True], ids=["unscaled", "scaled"])
def test_the_fp8_cache(llama, tmp_path, scaled):
    pairs = [("k_scale", 0.03), ("v_scale", 0.4)] * scaled
    scales = {f"model.layers.{n}.self_attn.{kind}": torch.tensor(scale) for n in (0, 1) for kind, scale in pairs}
    folder = edited_copy(llama, tmp_path, tensors=lambda tensors: tensors.update(scales))
    check("scaled" if scaled else "unscaled", folder, llama, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"})


def test_a_standby_takes_over_the_keepers_quantized_weights_and_cache(llama, tmp_path):
    packed, twin, options = quantized_copy(llama, tmp_path, FORMATS["gptq-4-act-order"])
    options |= {"dtype": "float16", "kv_cache_dtype": "fp8"}
    params = SamplingParams(temperature=50.0, seed=1, max_tokens=60, logprobs=0, ignore_eos=True)

    def generate():
        outputs = llm.generate([ids(length) for length in (1, 5, 70, 150)], params, use_tqdm=False)
        samples = [(each.prompt_token_ids, each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]
        return [
            (p, list(out), [ranks[t].logprob for t, ranks in zip(out, found, strict=True)]) for p, out, found in samples
        ]

    with LLM(packed, standby=True, skip_tokenizer_init=True, **DEVICE | options) as llm:
        before, standby = generate(), pid_of(llm, "standby")
        hit(llm, "engine")
        after = generate()
        assert pid_of(llm, "engine") == standby
    for label, runs in ("first engine", before), ("standby", after):
        check_as_close_as_the_reference(label, runs, llm.engine_info, packed, twin, options)
