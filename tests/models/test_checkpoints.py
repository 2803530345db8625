"""Layouts and settings that load and equal transformers, and checkpoints that are refused."""

import pytest
import torch

from relight import StartupError
from tests.support.checkpoints import edited_copy, ids, save_llama
from tests.support.engines import LocalEngine, record
from tests.support.oracle import Oracle

HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def check_equals_transformers(folder, reference=None):
    LocalEngine(folder).check_greedy(Oracle(reference or folder), [ids(5), ids(150)])


@pytest.mark.parametrize(
    "settings",
    [
        {"shard_size": "100KB"},
        {"tie_word_embeddings": True},
        {"dtype": torch.bfloat16},
        {"attention_bias": True, "mlp_bias": True},
        {"mlp_bias": True, "dtype": torch.float16},
        {"num_key_value_heads": 6, "head_dim": 24},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_variant_equals_transformers(tmp_path, settings):
    check_equals_transformers(save_llama(tmp_path, **settings))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)


def test_the_old_spelling_of_rope_is_read(tiny, tmp_path):
    old = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}
    new = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3}
    check_equals_transformers(edited_copy(tiny, tmp_path / "old", **old), edited_copy(tiny, tmp_path / "new", **new))


def test_a_tied_head_may_be_stored_twice(tmp_path):
    tied = save_llama(tmp_path / "tied", tie_word_embeddings=True)
    twice = edited_copy(tied, tmp_path / "twice", tensors=lambda t: t.update({HEAD: t[EMBEDDING].clone()}))
    check_equals_transformers(twice, tied)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"tensors": lambda t: t.pop(HEAD)}, "lacks lm_head.weight"),
        ({"tensors": lambda t: t.update(extra=torch.ones(1))}, "unknown tensors: extra"),
        ({"tensors": lambda t: t.update({NORM: torch.ones(1)})}, r"has shape \[1\], but the config implies \[96\]"),
        ({"tensors": lambda t: t.update({NORM: t[NORM].char()})}, "stored as torch.int8"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
        ({"rope_parameters": {"rope_type": "mrope", "rope_theta": 1e4, "factor": 2.0}}, "RoPE type 'mrope'"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"vocab_size": 2**31 - 1}, "the weights need"),
    ],
)
def test_a_checkpoint_that_does_not_add_up_is_refused(tiny, tmp_path, edit, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(edited_copy(tiny, tmp_path, **edit))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(tiny, tmp_path, name):
    file = edited_copy(tiny, tmp_path) / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(StartupError, match=f"cannot read .*{name}"):
        LocalEngine(tmp_path)
    file.unlink()
    with pytest.raises(StartupError, match=f"has no {name}"):
        LocalEngine(tmp_path)


def test_dummy_weights_need_only_a_config_and_follow_the_seed(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    runs = [LocalEngine(tmp_path, load_format="dummy", seed=seed).run([record(ids(9))])[0] for seed in (0, 0, 1)]
    assert runs[0].logprobs == runs[1].logprobs != runs[2].logprobs
