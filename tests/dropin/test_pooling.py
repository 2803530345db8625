"""`LLM.embed`, `classify`, `score` and `encode`, with adapters, over several ranks, and on a GPU."""

import json
import random
import warnings

import numpy as np
import pytest
import torch

from relight import LLM, EngineError, InvalidRequestError, LoRARequest, PoolingParams, StartupError
from tests.support.checkpoints import edited_copy, ids
from tests.support.faults import hit
from tests.support.pooling import (
    POSITIONS,
    TEXTS,
    Reference,
    add_modules,
    check_close,
    pooled_by,
    save_model,
    unit,
)

PROMPTS = [ids(length) for length in (1, 9, 70, POSITIONS)]
SPOILT = 2  # the id of a token whose embedding is not finite


def vectors(outputs):
    return np.array([each.outputs.data for each in outputs])


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    def spoil(stored):
        stored["embed_tokens.weight"][SPOILT] = torch.nan

    root = tmp_path_factory.mktemp("decoder")
    folder = edited_copy(save_model(root / "whole", "Qwen3Model"), root / "spoilt", tensors=spoil)
    with LLM(folder, device="cpu", kv_cache_tokens=1024, max_model_len=100) as llm:
        yield llm, Reference(folder)


def test_embed_returns_vllms_outputs(decoder):
    llm, reference = decoder
    prompts = [TEXTS[0], {"prompt": TEXTS[3]}, {"prompt_token_ids": ids(70)}]
    outputs = llm.embed(prompts, pooling_params=[PoolingParams(), PoolingParams(dimensions=5), PoolingParams()])
    assert [each.prompt_token_ids for each in outputs] == [
        *reference.tokenizer([TEXTS[0], TEXTS[3]]).input_ids,
        ids(70),
    ]
    for output, size in zip(outputs, (48, 5, 48), strict=True):
        check_close(output.outputs.embedding, unit(reference.hidden(output.prompt_token_ids)[-1, :size]))
    [again] = llm.encode(ids(70), PoolingParams(use_activation=False), pooling_task="embed")
    check_close(again.outputs.data, reference.hidden(ids(70))[-1])
    assert (again.num_cached_tokens >= 64, llm.embed([])) == (True, [])
    [scored] = llm.score(TEXTS[0], TEXTS[0])
    assert scored.outputs.score == pytest.approx(1)


def test_below_the_models_own_limit_a_text_is_cut_only_if_that_is_asked_for(decoder):
    llm, _ = decoder
    with pytest.raises(
        InvalidRequestError, match=r"prompt 1: .*maximum context length is 100 .*truncate_prompt_tokens"
    ):
        llm.embed(["a", TEXTS[5]])
    for how in {"truncate_prompt_tokens": -1}, {"tokenization_kwargs": {"truncate_prompt_tokens": 100}}:
        assert len(llm.embed(TEXTS[5], **how)[0].prompt_token_ids) == 100


def test_a_call_that_fails_has_its_finished_outputs(decoder):
    llm, reference = decoder
    with pytest.raises(EngineError, match=r"prompt 1: .*not finite") as caught:
        llm.embed([ids(5), [7, SPOILT, 8], ids(6)])
    assert caught.value.unfinished == [1]
    check_close(vectors(caught.value.outputs), [unit(reference.hidden(ids(count))[-1]) for count in (5, 6)])
    many = [ids(40, seed) for seed in range(60)]  # They take every block, the one with NaN too.
    check_close(vectors(llm.embed(many)), [unit(reference.hidden(prompt)[-1]) for prompt in many])


def test_a_call_in_several_groups_keeps_its_order_and_ends_at_a_refused_prompt(decoder, monkeypatch):
    llm, reference = decoder
    monkeypatch.setattr("relight.dropin.llm_pooling.FIRST_GROUP", 2)
    prompts = [ids(3 + seed, seed) for seed in range(20)]
    expected = [unit(reference.hidden(prompt)[-1]) for prompt in prompts]
    check_close(vectors(llm.embed(prompts)), expected)
    with pytest.raises(InvalidRequestError, match="prompt 20: ") as caught:
        llm.embed([*prompts, ids(101)])
    finished = [index for index in range(21) if index not in caught.value.unfinished]
    assert [each.prompt_token_ids for each in caught.value.outputs] == [prompts[index] for index in finished]
    assert (llm.status()["running"], llm.status()["waiting"]) == (0, 0)


def test_a_call_that_the_model_cannot_serve_says_so(decoder, llm):
    pooling, _ = decoder
    for call, words in [
        (lambda: pooling.generate("a"), "does not generate.*--runner generate"),
        (lambda: pooling.add_request("0", "a"), "does not generate"),
        (lambda: pooling.classify("a"), "does not classify"),
        (lambda: pooling.encode("a", pooling_task="token_embed"), "pooling_task must be"),
        (lambda: pooling.embed("a", tokenization_kwargs={"padding": True}), "has 'padding'"),
        (lambda: pooling.embed({"prompt": "a", "multi_modal_data": {"image": "b"}}), "takes text or token ids"),
        (lambda: llm.embed("a"), "does not embed.*--convert embed"),
        (lambda: llm.score("a", "b"), "does not score"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"])
@pytest.mark.parametrize("family", ["XLMRoberta", "Qwen3"])
def test_several_ranks_classify_as_one(tmp_path, family, layout):
    reference = Reference(save_model(tmp_path, f"{family}ForSequenceClassification", num_labels=3))
    prompts = [prompt[: POSITIONS - 1] for prompt in PROMPTS] * 3
    with LLM(tmp_path, device="cpu", max_num_batched_tokens=64, **{layout: 2}) as llm:
        found = [each.outputs.probs for each in llm.classify(prompts)]
        with pytest.raises(InvalidRequestError, match="this one has 3"):
            llm.score("a", "b")
    check_close(found, [torch.tensor(reference.logits(prompt)).softmax(0).numpy() for prompt in prompts])


@pytest.mark.slow
def test_a_reranker_of_two_tokens_takes_vllms_overrides_and_a_template(tmp_path):
    reference = Reference(save_model(tmp_path, "Qwen3ForCausalLM"))
    overrides = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    overrides["architectures"] = ["Qwen3ForSequenceClassification"]
    template = "{{ instruction | default('Judge') }}|{{ messages[-2].content }}|{{ messages[-1].content }}|Answer:"
    with LLM(tmp_path, device="cpu", hf_overrides=overrides, chat_template=template) as llm:
        outputs = llm.score("sky", TEXTS) + llm.score("sky", "blue", instruction="Rank")
    texts = [reference.tokenizer.decode(each.prompt_token_ids) for each in outputs]
    assert (texts[0], texts[-1]) == (f"Judge|sky|{TEXTS[0]}|Answer:", "Rank|sky|blue|Answer:")
    assert (len(outputs[5].prompt_token_ids), texts[5].endswith("|Answer:")) == (POSITIONS, True)
    no, yes = reference.tokenizer.convert_tokens_to_ids(["n", "y"])
    logits = np.array([reference.logits(each.prompt_token_ids)[-1] for each in outputs])
    check_close([each.outputs.score for each in outputs], 1 / (1 + np.exp(logits[:, no] - logits[:, yes])))


def adapted_reference(base, folder, seed, **settings):
    """Save an adapter by PEFT, and return the reference that has it."""
    import peft

    reference = Reference(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4 + seed, "target_modules": "all-linear", "init_lora_weights": False} | settings)
    reference.model = peft.get_peft_model(reference.model, config).eval()
    with warnings.catch_warnings(action="ignore"):  # about the hub
        reference.model.save_pretrained(folder)
    return reference


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "pooling", "ranks"), [("BertModel", "MEAN", 1), ("BertModel", "CLS", 2), ("Qwen3Model", "LAST", 1)]
)
def test_adapters_equal_peft_in_one_batch_with_fewer_slots(tmp_path, architecture, pooling, ranks):
    base = save_model(tmp_path / "base", architecture)
    references = [Reference(base), *(adapted_reference(base, tmp_path / str(seed), seed) for seed in (1, 2, 3))]
    loras = [None, *(LoRARequest(str(seed), seed, str(tmp_path / str(seed))) for seed in (1, 2, 3))]
    take = {"MEAN": lambda x: x.mean(0), "CLS": lambda x: x[0], "LAST": lambda x: x[-1]}[pooling]
    expected = [unit(take(reference.hidden(prompt))) for prompt in PROMPTS for reference in references]
    assert np.abs(expected[4] - expected[5]).max() > 0.01
    options = {"max_loras": 2, "pooler_config": {"pooling_type": pooling}, "tensor_parallel_size": ranks}
    with LLM(base, device="cpu", enable_lora=True, **options) as llm:
        for _ in range(2):
            outputs = llm.embed([prompt for prompt in PROMPTS for _ in loras], lora_request=loras * len(PROMPTS))
            check_close(vectors(outputs), expected)
            hit(llm, "engine")


@pytest.mark.slow
def test_an_adapter_that_changes_the_head_or_the_pooling_is_refused(tmp_path):
    classifier = save_model(tmp_path / "classifier", "BertForSequenceClassification")
    adapted_reference(classifier, tmp_path / "head", 1, target_modules=["query", "pooler.dense"])
    adapted_reference(classifier, tmp_path / "saved", 1, target_modules=["query"], task_type="SEQ_CLS")
    adapted_reference(classifier, tmp_path / "mean", 1, target_modules=["query"])
    add_modules(tmp_path / "mean", pooled_by("mean"))
    with LLM(classifier, device="cpu", enable_lora=True) as llm:
        for name, words in (
            ("head", "adapts the embeddings or the head"),
            ("saved", "modules_to_save"),
            ("mean", "by mean"),
        ):
            with pytest.raises(InvalidRequestError, match=words):
                llm.classify("a", lora_request=LoRARequest(name, 1, str(tmp_path / name)))
    adapted_reference(save_model(tmp_path / "decoder", "Qwen3ForCausalLM"), tmp_path / "last", 1)
    with pytest.raises(StartupError, match="made for a pooling model"):
        LLM(add_modules(tmp_path / "last", pooled_by("lasttoken")), device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 2048}, "MEAN"),
        ({"architectures": ["Qwen3Model"], "model_type": "qwen3", "num_key_value_heads": 8}, "LAST"),
        ({"architectures": ["Qwen3Model"], "model_type": "qwen3", "num_key_value_heads": 8}, "MEAN"),
    ],
)
def test_on_an_h100_a_vectors_bits_do_not_depend_on_the_batch_or_a_crash(tmp_path, config, pooling):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other cards use cuBLAS, whose sums depend on the batch")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    rng = random.Random(0)
    prompts = [ids(rng.choice([1, 7, 64, 65, 300, 2048]), seed) for seed in range(200)]
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "pooler_config": {"pooling_type": pooling}}
    if config["model_type"] != "bert":  # an encoder has no cache
        options["kv_cache_tokens"] = 30_000
    with LLM(tmp_path, device="cuda", max_model_len=2048, max_num_batched_tokens=3000, **options) as llm:
        alone = np.concatenate([vectors(llm.embed(prompt, use_tqdm=False)) for prompt in prompts])
        llm.reset_prefix_cache()
        assert np.array_equal(vectors(llm.embed(prompts)), alone)
        hit(llm, "engine")
        assert np.array_equal(vectors(llm.embed(prompts[::-1]))[::-1], alone)
