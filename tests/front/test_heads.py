"""The checks on draft heads. None of these starts an engine."""

import contextlib
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from relight import LLM, StartupError
from relight.bench.workloads import SHAPES
from relight.core.options import EngineOptions
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.draft import Draft
from relight.front.checkpoint.mtp import with_mtp
from relight.front.checkpoint.weights import pin_weights
from relight.models import weights
from relight.ops import reference
from tests.dropin.commands import checked
from tests.support.checkpoints import edited_copy
from tests.support.engines import describe
from tests.support.families import save_variant
from tests.support.heads import HEADS, save_pair
from tests.support.published import folder_of, needs_published


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {head: save_pair(tmp_path_factory.mktemp(head), head) for head in HEADS}


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    """transformers keeps the config's word of the head, and drops its tensors."""
    return save_variant(tmp_path_factory.mktemp("fine-tune"), "qwen3.5", mtp_num_hidden_layers=1)


@pytest.mark.parametrize(
    ("head", "given", "count"), [("mtp", None, 3), ("assistant", None, 4), ("dflash", None, 5), ("dflash2", 2, 2)]
)
def test_each_head_has_its_own_default_length(pairs, head, given, count):
    target, drafter = pairs[head]
    options, spec = describe(target, {"speculative_model": drafter, "num_speculative_tokens": given})
    assert options.max_drafts == count
    assert spec.draft_head.as_head.block_size == (1 + count if head.startswith("dflash") else 0)


@pytest.mark.parametrize("given", [{"num_speculative_tokens": 2}, {"adaptive_drafting": False}], ids=str)
def test_an_option_of_drafting_asks_for_the_models_own_head(pairs, tiny, fine_tune, given):
    options, spec = describe(pairs["mtp"][0], given)
    assert (options.speculative_model, spec.draft.as_head.method) == ("mtp", "mtp")
    [name] = given
    with pytest.raises(StartupError, match=f"^{name} needs a speculative_model, since LlamaForCausalLM has no MTP"):
        describe(tiny, given)
    with pytest.raises(StartupError, match=f"^{name} needs a speculative_model, since the checkpoint has no tensors"):
        describe(fine_tune, given)


def test_an_index_without_the_head_refuses_it_before_any_weights_are_fetched(fine_tune, tmp_path, monkeypatch):
    file = edited_copy(fine_tune, tmp_path) / "model.safetensors"
    index = {"weight_map": dict.fromkeys(load_file(file), "model-1-of-1.safetensors")}
    file.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    file.unlink()
    monkeypatch.setattr(hub, "fetch_weights", lambda *_: pytest.fail("weights were fetched"))
    with pytest.raises(StartupError, match="speculative_model is 'mtp', but the checkpoint has no tensors of an MTP"):
        LLM(tmp_path, speculative_config={"method": "mtp"}, device="cpu", skip_tokenizer_init=True)


def test_an_mtp_head_shares_its_models_pinned_files(pairs):
    options, spec = describe(pairs["mtp"][0], {"speculative_model": "mtp"})
    with contextlib.ExitStack() as files:
        pinned = pin_weights(spec, options, files)
    assert pinned.draft.weight_files == pinned.weight_files != []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers is 2"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings is True"),
        ({"layer_types": ["full_attention"] * 4}, "the model has no DeltaNet layer"),
    ],
)
def test_an_mtp_head_of_another_make_is_refused(pairs, tmp_path, changes, words):
    with pytest.raises(StartupError, match=f"^cannot use the model's MTP head: {words}"):
        describe(edited_copy(pairs["mtp"][0], tmp_path, **changes), {"speculative_model": "mtp"})


@pytest.mark.parametrize("head", ["mtp", "dflash"])
@pytest.mark.parametrize("option", ["pipeline_parallel_size", "decode_pipeline_parallel_size"])
def test_a_head_is_refused_with_pipeline_stages(pairs, head, option):
    with pytest.raises(StartupError, match=f"a head does not work with {option} 2"):
        describe(pairs[head][0], {"speculative_model": pairs[head][1], option: 2})


OWN = {"mask_token_id": 1, "target_layer_ids": [0]}


@pytest.mark.parametrize(
    ("head", "changes", "words"),
    [
        ("dflash", {"hidden_size": 32}, "its hidden_size is 32 and the model's is 96"),
        ("dflash", {"vocab_size": 400}, "its vocab_size is 400 and the model's is 320"),
        ("dflash", {"num_attention_heads": 3, "num_key_value_heads": 1}, "tensor_parallel_size 2 cannot divide"),
        ("dflash", {"dflash_config": OWN | {"target_layer_ids": [0, 1]}}, "target_layer_ids has 1, .* layers 0 to 0"),
        ("dflash", {"dflash_config": OWN | {"target_layer_ids": []}}, "target_layer_ids must be at least one"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id must be an integer"),
        ("dflash", {"dflash_config": OWN | {"use_swa": True}}, "dflash_config has use_swa, which is not supported"),
        ("dflash", {"is_neox_style": False}, "is_neox_style must be True"),
        ("dflash", {"draft_vocab_size": 100}, "draft_vocab_size must be 320"),
        ("dflash", {"speculators_model_type": "dflash"}, "the layout of the speculators library"),
        ("dflash2", {"dflash_config": OWN}, "conv_kernel_size must be an integer"),
        ("assistant", {"backbone_hidden_size": 64}, "its backbone_hidden_size is 64 and the model's is 96"),
        ("assistant", {"sliding_window": 9}, "its sliding_window is 9 and the model's is 37"),
        ("assistant", {"num_key_value_heads": 1}, "its number of KV heads in sliding_attention is 1"),
        ("assistant", {"use_ordered_embeddings": True, "num_centroids": 7}, "num_centroids 7 does not divide"),
    ],
)
def test_a_head_that_does_not_suit_is_refused_by_name(pairs, tmp_path, head, changes, words):
    target, drafter = pairs[head]
    options = EngineOptions(
        target, speculative_model=edited_copy(Path(drafter), tmp_path, **changes), tensor_parallel_size=2
    )
    with pytest.raises(StartupError, match=f"^cannot use the draft model .*{words}"):
        Draft(options, describe_model(target), None)


@pytest.mark.parametrize(
    "changes", [{"model_type": "gpt_oss"}, {"draft_vocab_size": 320}, {"dflash_config": OWN | {"num_target_layers": 2}}]
)
def test_what_a_dflash_config_only_repeats_of_its_target_changes_nothing(pairs, tmp_path, changes):
    target, drafter = pairs["dflash"]
    plain, noted = (
        describe(target, {"speculative_model": edited_copy(Path(drafter), tmp_path / name, **settings)})[1].draft
        for name, settings in {"plain": {"dflash_config": OWN}, "noted": {"dflash_config": OWN} | changes}.items()
    )
    assert (noted.layers, noted.mlps, noted.as_head) == (plain.layers, plain.mlps, plain.as_head)


def test_a_head_needs_a_target_of_its_own_kind(pairs, tiny):
    with pytest.raises(StartupError, match="an assistant of Gemma 4, and the model is LlamaForCausalLM"):
        describe(tiny, {"speculative_model": pairs["assistant"][1]})
    with pytest.raises(StartupError, match="cannot draft for LlamaForCausalLM, which runs through transformers"):
        describe(tiny, {"speculative_model": pairs["dflash"][1], "model_impl": "transformers"})


@pytest.mark.parametrize(
    ("method", "head", "other"),
    [("dflash", "dflash2", "assistant"), ("mtp", "assistant", "dflash"), ("gemma4_mtp", "assistant", "dflash")],
)
def test_a_method_takes_only_its_own_kind_of_head(pairs, tiny, method, head, other):
    def draft(target, drafter, method=method):
        flags = [f"--speculative-config={json.dumps({'method': method, 'model': str(drafter)})}"]
        return Draft(checked(flags, target).engine, describe_model(target), None).spec

    assert draft(*pairs[head]) == draft(*pairs[head], "draft_model")
    for pair in (tiny, pairs["dflash"][0]), pairs[other]:
        with pytest.raises(StartupError, match=f"it is a \\w+, and the speculative method '{method}' takes "):
            draft(*pair)


@pytest.mark.parametrize("head", ["assistant", "dflash"])
def test_a_head_that_is_given_as_the_model_is_told_its_place(pairs, head):
    with pytest.raises(StartupError, match=r"is a draft head and cannot run by itself; .* as speculative_model"):
        describe_model(Path(pairs[head][1]))


def test_a_head_needs_no_tokenizer(pairs):
    target, drafter = pairs["dflash"]
    assert Draft(EngineOptions(target, speculative_model=drafter), describe_model(target), None).notices == []


@needs_published
@pytest.mark.parametrize(("name", "num_taken"), [("Qwen3.8-27B", 5), ("Qwen3.6-35B-A3B", 8)])
def test_a_published_dflash2_head_suits_its_model_and_has_the_size_that_dflash_gives_it(name, num_taken):
    options, spec = describe(folder_of(name), {"speculative_model": folder_of(f"{name}-DFlash2")})
    assert (options.max_drafts, len(spec.draft.as_head.inner_layers)) == (7, num_taken)
    assert {(layer.cache.window, layer.bidirectional_tokens) for layer in spec.draft.layers} == {(2048, 8)}
    package, head = pytest.importorskip("dflash.model"), weights.build(spec.draft, reference)
    with head.device:
        theirs = package.DFlash2DraftModel(package.Qwen3Config.from_pretrained(spec.draft.folder))
    assert weights.count(head) - head.model.context.weight.numel() == theirs.num_parameters()


@needs_published
@pytest.mark.parametrize("name", ["Qwen3.8-27B", "Qwen3.6-35B-A3B"])
def test_a_built_in_shape_has_the_published_mtp_head(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name.lower()]))
    options = EngineOptions(name, load_format="dummy")
    ours, published = (with_mtp(options, describe_model(each))[1].draft for each in (tmp_path, folder_of(name)))
    assert (ours.layers, ours.mlps) == (published.layers, published.mlps)
    assert ours.config["mtp_num_hidden_layers"] == published.config["mtp_num_hidden_layers"]
