"""Adapters from Python: what is refused, what a name stands for, and PEFT's logprobs through real processes."""

import asyncio
import gc
import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

from relight import LLM, AsyncLLM, InvalidRequestError, JournalError, LoRARequest, SamplingParams, StartupError
from relight.core.options import EngineOptions
from relight.core.structured import StructuredOutputsParams
from relight.front.adapters import copies
from relight.front.adapters.base_model import find_base_model
from tests.support.adapters import PeftOracle, Reader, edited_adapter, request_for, save_adapter, save_kinds
from tests.support.checkpoints import SMOL, byte_level_tokenizer, ids
from tests.support.families import save_variant
from tests.support.faults import hit
from tests.support.oracle import NEAR_TIE
from tests.support.processes import wait_until
from tests.support.quantized import FORMATS, quantized_copy

GREEDY = SamplingParams(temperature=0, logprobs=0, max_tokens=6, ignore_eos=True)
Q = "base_model.model.model.layers.0.self_attn.q_proj"
TEMPLATE = "{% for message in messages %}<<{{ message.content }}>>{% endfor %}"


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny, root / name, seed) for seed, name in enumerate(["one", "two"])]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", kv_cache_tokens=4096, enable_lora=True, max_loras=1) as shared:
        yield shared


def generate(llm, lora_request, prompt=ids(40), **settings):  # noqa: B008
    return llm.generate([prompt], GREEDY, use_tqdm=False, lora_request=lora_request, **settings)[0]


def difference(base, folder, output):
    """Return the largest difference of an output's logprobs from PEFT's."""
    [sample] = output.outputs
    found = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
    expected = PeftOracle(base, folder).chosen(output.prompt_token_ids, list(sample.token_ids))
    return float((torch.tensor(found) - torch.as_tensor(expected)).abs().max())


def with_tensor(name, *shape, value=1.0):
    return {"tensors": lambda stored: stored.update({name: torch.full(shape, value)})}


def with_update(module):
    factors = {f"base_model.model.{module}.lora_{side}.weight": torch.ones(8, 8) for side in "AB"}
    return {"tensors": lambda stored: stored.update(factors)}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"use_dora": True}, "it has DoRA"),
        ({"modules_to_save": ["lm_head"]}, r"whole saved modules \(modules_to_save\)"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "adapters on experts"),
        ({"trainable_token_indices": [1]}, "trained embeddings"),
        ({"bias": "all"} | with_tensor(f"{Q}.base_layer.bias", 96), "trained biases"),
        ({"peft_type": "IA3"}, "the peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "changes the model's weights"),
        ({"use_something_new": True}, "the setting 'use_something_new'"),
        ({"r": "eight"}, r"cannot read .*adapter_config.json.*\$\.r"),
        ({"rank_pattern": {"(": 1}}, "cannot read .*adapter_config.json"),
        ({"r": 4}, "q_proj has rank 8, but the adapter's config says 4"),
        (with_update("lm_head"), "it adapts the embeddings or the head"),
        (with_tensor("base_model.model.model.embed_tokens.lora_embedding_A", 8, 8), "it adapts the embeddings"),
        (with_update("model.layers.0.mlp.experts.0.up_proj"), "it adapts experts"),
        (with_update("model.layers.99.mlp.up_proj"), "layers.99.*is it made for another one"),
        (with_tensor(f"{Q}.lora_A.weight", 8, 65), r"q_proj.*65"),
        (with_tensor(f"{Q}.lora_A.weight", 8, 96, value=torch.nan), "q_proj has values that are not finite"),
        ({"tensors": lambda stored: stored.pop(f"{Q}.lora_B.weight")}, "q_proj.lora_"),
        ({"tensors": dict.clear}, "it has no matrix for any projection"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(llm, folders, tmp_path, edits, message):
    with pytest.raises(InvalidRequestError, match=f"cannot use the adapter 'bad': .*{message}") as caught:
        generate(llm, request_for(edited_adapter(folders[0], tmp_path / "bad", **edits)))
    assert caught.value.param == "lora_request"


@pytest.mark.parametrize(
    "edits",
    [
        {"bias": "all"},  # The model has no biases, so none were trained.
        {"corda_config": {"corda_method": "ipm"}},  # PEFT keeps these when it converts an adapter to plain LoRA.
        {"lora_ga_config": {"direction": "ArB2r"}},
        {"enable_lora": None, "merge_weights": False},  # as the first releases of PEFT wrote
    ],
    ids=str,
)
def test_a_setting_that_changes_nothing_is_no_cause_to_refuse(llm, folders, tmp_path, edits):
    edited = edited_adapter(folders[0], tmp_path / "edited", **edits)
    assert llm.adapters.resolve(request_for(edited)).adapter is llm.adapters.resolve(request_for(folders[0])).adapter


def test_the_revision_that_unsloth_wrote_is_no_revision_of_the_base_model(folders, tmp_path):
    for written, taken in ("unsloth", None), ("v2", "v2"):
        folder = edited_adapter(folders[0], tmp_path / written, revision=written)
        assert find_base_model(EngineOptions(str(folder))).options.revision == taken


def test_what_is_no_adapter_is_refused_with_the_cause(llm, tiny, folders, tmp_path):
    cut, bare = (edited_adapter(folders[0], tmp_path / name) for name in ("cut", "bare"))
    os.truncate(cut / "adapter_model.safetensors", 3000)
    (bare / "adapter_model.safetensors").unlink()
    for folder, message in [
        (cut, "adapter_model.safetensors"),
        (bare, "has no adapter_model.safetensors or adapter_model.bin"),
        (tiny, "has no adapter_config.json"),
        (tmp_path / "absent", "absent"),
        (save_adapter(tiny, tmp_path / "large", r=17), "its rank is 17, and max_lora_rank is 16"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            generate(llm, request_for(folder))
    with pytest.raises(InvalidRequestError, match="no slots for adapters; start it with enable_lora"):
        Reader(tiny, enable_lora=False)(folders[0])
    with pytest.raises(StartupError, match="LoRA cannot be used with LlamaForCausalLM while it runs through"):
        Reader(tiny, model_impl="transformers")


def test_each_prompt_takes_its_own_adapter_and_no_cache_is_shared_between_them(llm, tiny, folders):
    chosen, prompt = [*folders, None], ids(40, "shared")
    for num_cached in 0, 39:
        outputs = llm.generate([prompt] * 3, GREEDY, use_tqdm=False, lora_request=list(map(request_for, chosen)))
        assert [each.lora_request for each in outputs] == list(map(request_for, chosen))
        assert [each.num_cached_tokens for each in outputs] == [num_cached] * 3
        assert max(difference(tiny, *pair) for pair in zip(chosen, outputs, strict=True)) < NEAR_TIE


def test_an_adapter_is_its_content_and_not_its_name(llm, tiny, folders, tmp_path):
    folder, prompt = edited_adapter(folders[0], tmp_path / "changing"), ids(40, "content")
    generate(llm, request_for(folders[0]), prompt)
    assert generate(llm, request_for(folder), prompt).num_cached_tokens == 39

    shutil.copyfile(folders[1] / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    generate(llm, request_for(folders[1]))  # It takes the only slot, so that the engine reads the first again.
    assert difference(tiny, folders[0], generate(llm, request_for(folder), prompt)) < NEAR_TIE

    again = generate(llm, LoRARequest(folder.name, 1, folder, load_inplace=True), prompt)
    assert (again.num_cached_tokens, difference(tiny, folders[1], again) < NEAR_TIE) == (0, True)
    scaled = edited_adapter(folders[0], tmp_path / "scaled", lora_alpha=5)
    assert difference(tiny, scaled, generate(llm, request_for(scaled), prompt)) < NEAR_TIE


def test_weights_in_half_precision_and_in_torchs_own_format_are_read(llm, tiny, folders, tmp_path):
    folder = edited_adapter(folders[0], tmp_path / "old")
    stored = load_file(folder / "adapter_model.safetensors")
    torch.save({name: each.bfloat16() for name, each in stored.items()}, folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    assert difference(tiny, folder, generate(llm, request_for(folder))) < NEAR_TIE


def test_a_chat_takes_the_template_that_was_saved_with_its_adapter(llm, folders, tmp_path):
    folder = edited_adapter(folders[0], tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    chats, loras = [[{"role": "user", "content": "Hi"}]] * 3, [request_for(folder), request_for(folders[0]), None]
    own, *others = (each.prompt for each in llm.chat(chats, GREEDY, False, loras))
    assert own == "<<Hi>>" != others[0] == others[1]


@pytest.mark.parametrize("in_files", [True, False])
def test_a_chat_with_tools_takes_the_adapters_template_for_them(llm, folders, tmp_path, in_files):
    folder, for_tools = edited_adapter(folders[0], tmp_path / "tools"), "{{ tools | tojson }}" + TEMPLATE
    if in_files:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    else:
        named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": for_tools}]
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    chat, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "f"}}]
    plain, shown = (llm.chat(chat, GREEDY, False, request_for(folder), tools=each)[0].prompt for each in (None, tools))
    assert (plain, shown) == ("<<Hi>>", json.dumps(tools) + "<<Hi>>")


@pytest.fixture
def own_end(llm, folders, tmp_path):
    """An adapter whose end token is not the model's, and that token."""
    text, token = next(each for each in llm.tokenizer.added_ids.items() if each[1] not in llm._inputs._eos_ids)
    folder = edited_adapter(folders[0], tmp_path / "ends")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": text}}))
    return request_for(folder), token


def test_a_reply_ends_at_the_adapters_own_end_token(llm, folders, own_end):
    def finish_reason(lora_request, **settings):
        params = SamplingParams(max_tokens=3, allowed_token_ids=[token], **settings)
        return llm.generate("a", params, lora_request=lora_request)[0].outputs[0].finish_reason

    own, token = own_end
    reasons = finish_reason(own), finish_reason(own, ignore_eos=True), finish_reason(request_for(folders[0]))
    assert reasons == ("stop", "length", "length")
    with pytest.raises(InvalidRequestError, match="a token that neither bad_words nor min_tokens can ban"):
        finish_reason(own, min_tokens=2)


def ending_at(folder, target, eos_token):
    folder = edited_adapter(folder, target)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos_token}))
    return request_for(folder)


@pytest.mark.parametrize(("eos_token", "text"), [("x", "x"), ("Ċ", "\n"), ("\n", "\n")])
def test_an_ordinary_token_can_be_an_adapters_end_token(llm, folders, tmp_path, eos_token, text):
    [token] = llm.tokenizer.encode(text, add_special_tokens=False)
    assert token not in llm.tokenizer.added_ids.values()
    params = SamplingParams(max_tokens=3, allowed_token_ids=[token])
    [sample] = llm.generate("a", params, lora_request=ending_at(folders[0], tmp_path / "ends", eos_token))[0].outputs
    assert (list(sample.token_ids), sample.text, sample.finish_reason) == ([token], "", "stop")


@pytest.mark.parametrize("eos_token", ["<|unheard_of|>", "two words"])
def test_an_end_token_that_is_not_one_token_is_refused_at_load(llm, folders, tmp_path, eos_token):
    with pytest.raises(InvalidRequestError, match=r"cannot use the adapter 'bad': its eos_token .* is not one token"):
        llm.adapters.load(ending_at(folders[0], tmp_path / "bad", eos_token))


def test_an_end_token_past_the_models_vocabulary_is_refused_at_load(llm, folders, tmp_path, monkeypatch):
    monkeypatch.setitem(llm.tokenizer.added_ids, "<|late|>", llm.spec.vocab_size)
    with pytest.raises(InvalidRequestError, match=r"cannot use the adapter 'bad': its eos_token .* is not one token"):
        llm.adapters.load(ending_at(folders[0], tmp_path / "bad", "<|late|>"))


def test_without_a_tokenizer_the_log_says_that_an_end_token_has_no_effect(tiny, folders, tmp_path, caplog):
    assert Reader(tiny).adapters.resolve(ending_at(folders[0], tmp_path / "ends", "x")).eos_id is None
    assert "the eos_token 'x' of the adapter 'ends' has no effect" in caplog.text


def test_the_prompts_of_a_call_share_the_stop_ids_with_an_adapters_end_token(llm, own_end):
    lora, checked = llm.adapters.resolve(own_end[0]), llm._inputs.check_params(SamplingParams())
    first, second = (llm._inputs.process(text, checked, text, 0, lora).result().samples[0].record for text in "ab")
    assert own_end[1] in first.sampling.stop_ids
    assert first.sampling.stop_ids is second.sampling.stop_ids


def test_a_grammar_allows_the_adapters_end_token_once_the_reply_is_complete(llm, folders, own_end):
    def complete(lora_request, **settings):
        bias = dict.fromkeys(llm._inputs._eos_ids, -100) | {token: 100}
        digits = StructuredOutputsParams(regex="[0-9]{3,}")
        params = SamplingParams(max_tokens=8, logit_bias=bias, structured_outputs=digits, **settings)
        [sample] = llm.generate("a", params, lora_request=lora_request)[0].outputs
        assert sample.text.isdigit()
        return len(sample.text), sample.finish_reason

    own, token = own_end
    assert complete(own) == complete(None, stop_token_ids=[token]) == (3, "stop")
    assert complete(own, min_tokens=5) == (5, "stop")
    assert complete(request_for(folders[0])) == (8, "length")


def test_an_ordinary_end_token_does_not_cut_structured_output_short(llm, folders, tmp_path):
    params = SamplingParams(max_tokens=8, structured_outputs=StructuredOutputsParams(regex="1\n2"))
    [sample] = llm.generate("a", params, lora_request=ending_at(folders[0], tmp_path / "ends", "\n"))[0].outputs
    assert (sample.text, sample.finish_reason) == ("1\n2", "stop")


def test_an_added_end_token_ends_structured_output_only_if_it_is_not_text(tiny, folders, tmp_path):
    """Gemma adds runs of newlines as tokens, and some fine-tunes do not mark their own end token as special."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["\n\n", "<|turn|>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    def complete(eos_token, regex):
        bias = {tokenizer.eos_token_id: -100, tokenizer.convert_tokens_to_ids(eos_token): 100}
        params = SamplingParams(max_tokens=8, logit_bias=bias, structured_outputs=StructuredOutputsParams(regex=regex))
        adapter = ending_at(folders[0], tmp_path / str(len(eos_token)), eos_token)
        [sample] = llm.generate("a", params, lora_request=adapter)[0].outputs
        return sample.text, sample.finish_reason

    with LLM(tiny, tokenizer=tmp_path / "tokenizer", device="cpu", kv_cache_tokens=4096, enable_lora=True) as llm:
        assert complete("\n\n", "1\n\n2") == ("1\n\n2", "stop")
        assert complete("<|turn|>", "1+") == ("1", "stop")


def test_a_broken_template_and_an_impossible_path_are_refused_at_load(llm, folders, tmp_path):
    folder = edited_adapter(folders[0], tmp_path / "broken")
    (folder / "chat_template.jinja").write_text("{% for %}")
    for path, words in (
        (folder, "not valid Jinja: line 1"),
        ("~nobody-at-all/a", "no such"),
        ("/" + "a" * 300, "no such"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            generate(llm, LoRARequest("bad", 1, str(path)))


def test_a_journal_belongs_to_its_adapters(llm, folders, tmp_path):
    first = generate(llm, request_for(folders[0]), journal=tmp_path / "journal")
    assert generate(llm, request_for(folders[0]), journal=tmp_path / "journal").outputs == first.outputs
    for other in folders[1], None:
        with pytest.raises(JournalError, match="other adapters: that of prompt 0 differs"):
            generate(llm, request_for(other), journal=tmp_path / "journal")


def test_a_copy_is_deleted_a_while_after_its_last_use(tiny, folders, monkeypatch):
    read = Reader(tiny, max_cpu_loras=1)
    held, count = read(folders[0]), lambda: read.adapters._copies.sweep() or len(read.adapters._copies._copies)
    read(folders[1])
    monkeypatch.setattr(copies, "GRACE", 0.01)
    assert (count(), time.sleep(0.02), count()) == (2, None, 2)
    del held
    gc.collect()
    assert (count(), time.sleep(0.02), count()) == (2, None, 1)


def test_an_adapter_as_the_model_needs_its_base_model(folders, tmp_path):
    for base, message in (None, "has no base_model_name_or_path"), (str(tmp_path / "gone"), "gone"):
        with pytest.raises(StartupError, match=f"cannot serve the adapter .*{message}.*--lora-modules NAME=PATH"):
            LLM(edited_adapter(folders[0], tmp_path / "orphan", base_model_name_or_path=base), device="cpu")


@pytest.mark.slow
def test_an_adapter_as_the_model_is_applied_to_every_request_that_names_none(tiny, folders, tmp_path):
    async def last(llm, lora_request):
        return [each async for each in llm.generate(ids(20), GREEDY, lora_request=lora_request)][-1]

    large = save_adapter(tiny, tmp_path / "large", r=40)
    with AsyncLLM(large, device="cpu", kv_cache_tokens=4096) as llm:
        assert difference(tiny, large, asyncio.run(last(llm, None))) < NEAR_TIE
        assert difference(tiny, folders[0], asyncio.run(last(llm, request_for(folders[0])))) < NEAR_TIE


def check_alone_mixed_and_across_a_kill(base, twin, folders, **options):
    chosen = [*folders, None]
    prompts, loras = [ids(9 + 7 * number) for number in range(len(chosen))], list(map(request_for, chosen))
    with LLM(base, device="cpu", kv_cache_tokens=4096, enable_lora=True, max_lora_rank=32, **options) as llm:
        outputs = [generate(llm, loras[0], ids(12, "alone"))]
        outputs += llm.generate(prompts, GREEDY, use_tqdm=False, lora_request=loras)
        hit(llm, "engine")
        outputs += llm.generate(prompts, GREEDY, use_tqdm=False, lora_request=loras)
        assert wait_until(lambda: llm.status()["restarts"]) == 1
    worst = max(difference(twin, *pair) for pair in zip([folders[0], *chosen, *chosen], outputs, strict=True))
    print(f"largest difference from PEFT: {worst:.1e}")
    assert worst < NEAR_TIE < difference(twin, None, outputs[0]) / 10


@pytest.fixture(scope="module")
def smol_adapters(tmp_path_factory):
    return save_kinds(SMOL, tmp_path_factory.mktemp("smol"), strength=0.05)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("options", [{"max_loras": 8}, {"max_loras": 3, "tensor_parallel_size": 3}], ids=str)
def test_a_real_model_equals_peft(smol_adapters, options):
    check_alone_mixed_and_across_a_kill(SMOL, SMOL, smol_adapters, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 8, "standby": True},
        {"max_loras": 3, "tensor_parallel_size": 2},
        {"max_loras": 2, "pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_a_hybrid_model_equals_peft(tmp_path, options):
    base = save_variant(tmp_path / "base", "qwen3.5")
    byte_level_tokenizer().save_pretrained(base)
    check_alone_mixed_and_across_a_kill(base, base, save_kinds(base, tmp_path), **options)


@pytest.mark.slow
def test_ranks_whose_weights_have_their_own_order_of_inputs_equal_peft(tiny, tmp_path):
    packed, twin, options = quantized_copy(tiny, tmp_path, FORMATS["gptq-4-act-order"])
    folders = [save_adapter(twin, tmp_path / "adapter")]
    check_alone_mixed_and_across_a_kill(packed, twin, folders, tensor_parallel_size=2, tokenizer=tiny, **options)
