"""Each RoPE scaling against transformers, below the native length, across it and beyond it."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from relight import LLM
from relight.dropin.beam_search import BeamSearchParams
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine
from tests.support.families import check_as_close_as_transformers, run_and_score, save_variant, wandering
from tests.support.oracle import NEAR_TIE, GeneratingOracle, Oracle

NATIVE = 48


def scalings(native, waves):
    original = {"original_max_position_embeddings": native}
    factors = {
        "short_factor": [1 + wave / waves for wave in range(waves)],
        "long_factor": [1 + 8 * wave / waves for wave in range(waves)],
    }
    yarn = {"rope_type": "yarn", "factor": 4.0} | original
    return {
        "linear": {"rope_type": "linear", "factor": 4.0},
        "dynamic": {"rope_type": "dynamic", "factor": 4.0},
        "yarn": yarn,
        "yarn-tuned": yarn | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3},
        "yarn-mscale": yarn | {"mscale": 2.0, "mscale_all_dim": 0.5},
        "llama3": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | original,
        "longrope": {"rope_type": "longrope"} | factors | original,
    }


def save_scaled(folder, kind, native=NATIVE, dtype=torch.float32):
    """LongRoPE is Phi-4-mini's, which rotates 96 of 128 dimensions; the dynamic kind is a Falcon's."""
    settings = {"rope_parameters": scalings(native, 48)[kind], "max_position_embeddings": native}
    if kind in ("llama3", "longrope"):
        settings["max_position_embeddings"] = 4 * native
    if kind == "longrope":
        settings["original_max_position_embeddings"] = native
    name = {"dynamic": "falcon-40b", "longrope": "phi4-mini"}.get(kind, "mistral-nemo")
    return save_variant(folder, name, dtype, **settings)


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    made = {}

    def folder_and_oracle(kind):
        if kind not in made:
            folder = save_scaled(tmp_path_factory.mktemp(kind), kind)
            made[kind] = folder, (GeneratingOracle if kind in ("dynamic", "longrope") else Oracle)(folder)
        return made[kind]

    return folder_and_oracle


def worst_error(oracle, records, outcomes):
    """Of the tokens that came after each record's own."""
    worst = 0.0
    for each, outcome in zip(records, outcomes, strict=True):
        assert len(each.output + outcome.tokens) == each.sampling.max_tokens
        expected = oracle.chosen(each.prompt, each.output + outcome.tokens)[len(each.output) :]
        worst = max(worst, (expected - torch.tensor(outcome.logprobs)).abs().max().item())
    return worst


@pytest.mark.parametrize("kind", scalings(NATIVE, 1))
def test_a_scaling_equals_transformers_with_chunks_shared_prefixes_and_preemption(scaled, kind):
    folder, oracle = scaled(kind)
    sizes = {"max_num_batched_tokens": 19, "kv_cache_tokens": 128, "max_model_len": 128}
    engine = LocalEngine(folder, platform={"steps_in_flight": 2}, **sizes)
    text = ids(4 * NATIVE)  # each prompt is a prefix of the next, so any block that may not be shared is on offer
    records = [wandering(text[:length], 20) for length in (30, NATIVE - 5, NATIVE, 20, NATIVE + 1, 75, 75, 100)]
    outcomes = engine.run(records)
    print(f"{kind}: worst logprob error {(error := worst_error(oracle, records, outcomes)):.1e}")
    assert error < NEAR_TIE
    assert engine.scheduler.load().preemptions > 0
    assert any(outcome.progress[0].num_cached for outcome in outcomes)
    assert engine.engine.runner.model.spec.max_positions == 4 * NATIVE


@pytest.mark.parametrize("kind", scalings(NATIVE, 1))
def test_the_comparison_notices_a_missing_scaling(scaled, kind):
    folder, oracle = scaled(kind)
    engine = LocalEngine(folder, hf_overrides={"rope_scaling": None, "max_position_embeddings": 4 * NATIVE})
    records = [wandering(ids(75), 4)]
    assert worst_error(oracle, records, engine.run(records)) > 10 * NEAR_TIE


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.parametrize("prompt_len", [NATIVE - 4, NATIVE + 10])
def test_a_record_with_output_goes_on_as_if_never_stopped(scaled, kind, prompt_len):
    folder, oracle = scaled(kind)
    engine, prompt = LocalEngine(folder), ids(prompt_len)
    [whole] = engine.run([wandering(prompt, 9)])
    assert worst_error(oracle, [wandering(prompt, 9)], [whole]) < NEAR_TIE
    for salt in b"", b"cold":
        for count in range(1, 9):
            [rest] = engine.run([wandering(prompt, 9, output=whole.tokens[:count], salt=salt and bytes([count]))])
            assert rest.tokens == whole.tokens[count:]
            assert rest.logprobs == pytest.approx(whole.logprobs[count:], abs=NEAR_TIE)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.parametrize("prompt_len", [NATIVE, NATIVE + 1])
def test_a_prompt_is_scored_once_with_the_frequencies_for_its_length(scaled, kind, prompt_len):
    folder, oracle = scaled(kind)
    engine, prompt = LocalEngine(folder, max_num_batched_tokens=19), ids(prompt_len)
    records = [wandering(prompt, 3, prompt_logprobs=0, seed=seed) for seed in (0, 1)]
    outcomes = engine.run(records)
    with torch.no_grad():
        expected = copy.deepcopy(oracle.model)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    for outcome in outcomes:
        assert outcome.prompt_logprobs == pytest.approx(expected[range(prompt_len - 1), prompt[1:]], abs=NEAR_TIE)
    assert worst_error(oracle, records, outcomes) < NEAR_TIE


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_the_host_tier_keeps_blocks_of_different_frequencies_apart(scaled, kind):
    folder, oracle = scaled(kind)
    engine, text = LocalEngine(folder, kv_cache_tokens=80, swap_space=0.01), ids(70)
    records = [wandering(prompt, 2) for prompt in [text[:40], ids(75), text, ids(76), text[:40], text] * 2]
    outcomes = [engine.run([each])[0] for each in records]
    assert worst_error(oracle, records, outcomes) < NEAR_TIE
    assert engine.scheduler.cache.num_restored_pages > 0


def test_below_the_native_length_dynamic_scaling_changes_nothing(scaled):
    folder, records = scaled("dynamic")[0], [wandering(ids(NATIVE - 8), 8)]
    plain, dynamic = (LocalEngine(folder, hf_overrides=each).run(records)[0] for each in ({"rope_scaling": None}, {}))
    assert dynamic.logprobs == plain.logprobs


def test_beams_cross_the_native_length_under_a_scaling_given_as_an_option(tmp_path):
    folder = save_variant(tmp_path, "llama-2", max_position_embeddings=NATIVE, eos_token_id=None)
    scaling, prompt = scalings(NATIVE, 64)["longrope"] | {"factor": 2.0}, ids(NATIVE - 3)
    with LLM(folder, device="cpu", skip_tokenizer_init=True, rope_scaling=scaling, max_model_len=2 * NATIVE) as llm:
        [found] = llm.beam_search([{"prompt_token_ids": prompt}], BeamSearchParams(beam_width=3, max_tokens=7))
    model = AutoModelForCausalLM.from_pretrained(folder, rope_parameters=scaling | {"rope_theta": 1e4})
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 7, "use_cache": False}
    assert [beam.tokens for beam in found.sequences] == model.generate(torch.tensor([prompt]), **search).tolist()


def check_in_bfloat16(folder, kind, device):
    save_scaled(folder, kind, 256, torch.bfloat16)
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 640, "kv_cache_tokens": 4096}
    engine = LocalEngine(folder, device=device, dtype="bfloat16", **sizes)
    assert bool(engine.ready.num_graphs) == (device == "cuda")
    *decoded, scored = run_and_score(engine, [5, 240, 256, 257, 700], 30)
    dtypes = torch.float32, torch.bfloat16
    check_as_close_as_transformers(kind, decoded, *(GeneratingOracle(folder, device, dtype) for dtype in dtypes))
    check_as_close_as_transformers(f"{kind} prompt", [scored], *(Oracle(folder, device, dtype) for dtype in dtypes))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_in_bfloat16_on_a_gpu_a_scaling_is_as_close_to_float32_as_in_transformers(tmp_path, kind):
    check_in_bfloat16(tmp_path, kind, "cuda")
