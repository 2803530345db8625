"""The checks on a draft model. None of these starts an engine."""

import json

import pytest

from relight import LLM, StartupError
from relight.core.options import EngineOptions
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.draft import Draft
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import VOCAB, byte_level_tokenizer, edited_copy
from tests.support.families import save_variant


def check(target, folder, *, tokenize=True, **options):
    served = EngineOptions(target, speculative_model=folder, **options)
    return Draft(served, describe_model(target), Tokenizer(target) if tokenize else None)


def with_added(source, folder, names, **config):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(names, special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = names[-1], names[0]
    tokenizer.save_pretrained(edited_copy(source, folder, **config))
    return folder


def test_a_familys_padding_and_its_own_added_tokens_are_no_difference(tiny, tmp_path):
    one = with_added(tiny, tmp_path / "one", ["<|reserved_0|>"])
    other = with_added(tiny, tmp_path / "other", ["<|pad|>", "<|tool|>"], vocab_size=VOCAB + 64)
    for target, folder, size in (one, other, VOCAB + 64), (other, one, VOCAB):
        draft = check(target, folder)
        assert (draft.spec.vocab_size, draft.notices) == (size, [])


def test_a_tokenizer_that_differs_is_refused_before_any_weights_are_fetched(tiny, tmp_path, monkeypatch):
    file = edited_copy(tiny, tmp_path) / "tokenizer.json"
    stored = json.loads(file.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(stored))
    monkeypatch.setattr(hub, "fetch_weights", lambda *_: pytest.fail("weights were fetched"))
    with pytest.raises(StartupError, match=f"draft model .*token id {vocabulary['b']} is 'b' in the draft and 'a' in"):
        LLM(tiny, speculative_model=tmp_path, device="cpu")


def test_without_a_tokenizer_only_the_sizes_are_compared(tiny, tmp_path):
    (edited_copy(tiny, tmp_path, vocab_size=VOCAB - 16) / "tokenizer.json").unlink()
    assert "because it has no tokenizer" in check(tiny, tmp_path).notices[0]
    assert "because skip_tokenizer_init" in check(tiny, tiny, tokenize=False).notices[0]
    with pytest.raises(StartupError, match=f"draft model .* 32000 tokens and the model's {VOCAB}"):
        check(tiny, edited_copy(tiny, tmp_path, vocab_size=32000), tokenize=False)


@pytest.mark.parametrize(
    ("name", "config", "options", "words"),
    [
        ("d", {"architectures": ["LlamaForCausalLMEagle3"]}, {}, "it is a head"),
        ("d", {"medusa_num_heads": 5}, {}, "it is a head"),
        ("EAGLE-LLaMA3", {"num_hidden_layers": 1}, {}, "it is a head"),
        ("eagle-7b", {"architectures": ["RwkvForCausalLM"]}, {}, "architecture 'RwkvForCausalLM'"),
        ("d", {}, {"speculative_model_quantization": "awq"}, "quantization 'awq' needs a checkpoint"),
        ("d", {}, {"speculative_max_model_len": 1025}, "speculative_max_model_len 1025 exceeds its 1024"),
    ],
)
def test_a_refusal_says_that_it_concerns_the_draft(tiny, tmp_path, name, config, options, words):
    with pytest.raises(StartupError, match=f"^cannot use the draft model '.*{name}': {words}"):
        check(tiny, edited_copy(tiny, tmp_path / name, **config), **options)


def test_a_draft_model_with_recurrent_layers_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"cannot use the draft model .* recurrent layers.* or with 'ngram'"):
        check(tiny, save_variant(tmp_path, "qwen3.5"))
