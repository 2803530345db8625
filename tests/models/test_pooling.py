"""Encoders and pooling heads equal transformers, however their prompts are cut into steps."""

import numpy as np
import pytest
import torch

from relight.engine.startup.warm_up import profile_forward, profile_run
from relight.engine.step import Step
from relight.models.warm_up import warm_up_gemms
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.pooling import POSITIONS, Reference, add_modules, check_close, pool, pooled_by, save_model
from tests.support.tensors import DEVICE

PROMPTS = [ids(length) for length in (1, 2, 17, 64, 65, 130, POSITIONS - 1)]
SMALL_STEPS = {"max_num_batched_tokens": 48, "max_num_seqs": 3}


def by_every_mode(hidden):
    weights = np.arange(1, len(hidden) + 1)[:, None]
    return {
        "cls": hidden[0],
        "max": hidden.max(0),
        "mean": hidden.mean(0),
        "mean_sqrt_len_tokens": hidden.sum(0) / len(hidden) ** 0.5,
        "weightedmean": (hidden * weights).sum(0) / weights.sum(),
        "lasttoken": hidden[-1],
    }


@pytest.mark.parametrize(
    "architecture", ["BertModel", "BertForMaskedLM", "RobertaModel", "XLMRobertaModel", "Qwen3Model", "MistralModel"]
)
def test_every_mode_of_pooling_equals_transformers(tmp_path, architecture):
    reference = Reference(save_model(tmp_path, architecture))
    prompts = [*PROMPTS, [5, 0, 7, 0, 0, 9]]  # 0 is the padding token, which RoBERTa's positions skip
    expected = [by_every_mode(reference.hidden(prompt)) for prompt in prompts]
    engine = LocalEngine(add_modules(tmp_path, pooled_by(list(expected[0]))), **SMALL_STEPS)
    for _ in range(2):  # The second time, a decoder's cache has blocks that it must not use.
        check_close(pool(engine, prompts), [np.concatenate(list(each.values())) for each in expected])


def test_a_mean_is_right_after_preemption(tmp_path):
    reference = Reference(save_model(tmp_path, "Qwen3Model"))
    options = {"kv_cache_tokens": 192, "max_num_batched_tokens": 24, "pooler_config": {"pooling_type": "MEAN"}}
    engine, prompts = LocalEngine(tmp_path, **options), [ids(150), ids(40), ids(140), ids(30), ids(20)]
    check_close(pool(engine, prompts), [reference.hidden(prompt).mean(0) for prompt in prompts])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("Qwen3ForCausalLM", {"convert": "embed"}), ("MistralForCausalLM", {"runner": "pooling"}), ("Qwen3Model", {})],
)
def test_a_decoder_embeds_by_its_last_token_and_reuses_prefixes(tmp_path, architecture, options):
    reference, engine = Reference(save_model(tmp_path, architecture)), LocalEngine(tmp_path, **options | SMALL_STEPS)
    prompts, computed = [*PROMPTS, ids(POSITIONS)], []
    for _ in range(2):
        check_close(pool(engine, prompts), [reference.hidden(prompt)[-1] for prompt in prompts])
        computed.append(engine.scheduler.num_computed_tokens - sum(computed))
    assert computed[1] < computed[0] / 4


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "Qwen3"])
def test_a_classifier_equals_transformers(tmp_path, family):
    reference = Reference(save_model(tmp_path, f"{family}ForSequenceClassification", num_labels=3))
    starts = [len(prompt) // 2 if family == "Bert" else 0 for prompt in PROMPTS]
    expected = list(map(reference.logits, PROMPTS, starts))
    check_close(pool(LocalEngine(tmp_path, **SMALL_STEPS), PROMPTS, starts), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_reranker_is_made_of_the_logits_of_two_tokens(tmp_path, tied):
    reference = Reference(save_model(tmp_path, "Qwen3ForCausalLM", tie_word_embeddings=tied))
    add_modules(tmp_path, ("LogitScore", {"true_token_id": 7, "false_token_id": 9}), model_type="CrossEncoder")
    logits = np.array([reference.logits(prompt)[-1] for prompt in PROMPTS])
    check_close(pool(LocalEngine(tmp_path), PROMPTS)[:, 0], logits[:, 7] - logits[:, 9])


def test_the_names_of_the_first_bert_checkpoints_are_read(tmp_path):
    def as_of_old(stored):
        for name in [name for name in stored if "LayerNorm" in name]:
            stored[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = stored.pop(name)

    reference = Reference(save_model(tmp_path / "new", "BertModel"))
    old = edited_copy(tmp_path / "new", tmp_path / "old", tensors=as_of_old)
    check_close(pool(LocalEngine(old), PROMPTS), [reference.hidden(prompt)[0] for prompt in PROMPTS])


def test_a_vector_that_is_not_finite_fails_its_prompt_alone(tmp_path):
    def spoil(stored):
        stored["embeddings.word_embeddings.weight"][4] = float("nan")

    reference = Reference(save_model(tmp_path / "whole", "BertModel"))
    engine = LocalEngine(edited_copy(tmp_path / "whole", tmp_path / "spoilt", tensors=spoil))
    bad, good = engine.run([record([5, 4, 6], 0), record([5, 6, 7], 0)])
    assert (bad.progress[-1].finish, "not finite" in bad.progress[-1].error) == ("error", True)
    check_close(np.frombuffer(good.progress[-1].pooled, np.float32), reference.hidden([5, 6, 7])[0])


@pytest.mark.parametrize("architecture", ["XLMRobertaModel", "Qwen3ForSequenceClassification"])
@torch.inference_mode()
def test_the_warm_up_of_a_gpu_runs_without_a_language_models_head(tmp_path, architecture):
    engine = LocalEngine(save_model(tmp_path, architecture), platform={"packs_for_cpu": False}, **SMALL_STEPS)
    runner, before = engine.engine.runner, pool(engine, PROMPTS)
    warm_up_gemms(runner.model, 48, 8)
    profile_run(runner, max_tokens=48, max_model_len=20, max_logprobs=5)
    profile_forward(runner.forward, max_tokens=48, max_num_seqs=3, max_model_len=20)
    assert runner.launch(Step()).wait_results() == []
    check_close(pool(engine, [ids(1)]), before[:1])


@pytest.mark.slow
def test_an_encoder_runs_on_the_kernels(tmp_path):
    from relight.ops import kernels

    reference = Reference(save_model(tmp_path, "BertModel"))
    options = {"device": DEVICE, "dtype": "float16", "pooler_config": {"pooling_type": "MEAN"}}
    engine = LocalEngine(tmp_path, platform={"ops": kernels}, **options)
    check_close(pool(engine, PROMPTS[:5]), [reference.hidden(prompt).mean(0) for prompt in PROMPTS[:5]], 2e-2)
