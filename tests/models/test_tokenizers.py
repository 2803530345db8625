"""Tokenizers as old checkpoints have them, and checkpoints that bring code of their own."""

import json

import pytest
import sentencepiece

from relight import StartupError
from relight.front.checkpoint.config import describe_model
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import CORPUS, byte_level_tokenizer, edited_copy

TEXTS = "The sky is blue, and the sea is green.", "two  spaces,\na new line and 雪🦊"


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "CodeLlamaTokenizer"])
def test_a_sentencepiece_model_alone_is_a_tokenizer(tiny, tmp_path, kind):
    like_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=310,
            remove_extra_whitespaces=False,
            minloglevel=2,
            **like_llama,
        )
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, "add_bos_token": True}))
    tokenizer, own = Tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in TEXTS:
        tokens = own.encode(text)
        assert tokenizer.encode(text) == [own.bos_id(), *tokens]
        assert tokenizer.decode(tokens) == text
        assert b"".join(map(tokenizer.token_bytes, tokens)) == f" {text}".encode()
    assert tokenizer.vocabulary(320, frozenset([own.eos_id()]))


def test_a_tokenizer_loads_beside_a_config_in_phi_3s_first_spelling(tiny, tmp_path):
    scaling = {"type": "su", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    copy = edited_copy(tiny, tmp_path, model_type="phi3", rope_parameters=None, rope_scaling=scaling)
    assert Tokenizer(copy).encode(TEXTS[0]) == byte_level_tokenizer().encode(TEXTS[0])


def test_a_broken_sentencepiece_model_is_named(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<un")
    with pytest.raises(StartupError, match=r"cannot load the tokenizer in .*tokenizer\.model"):
        Tokenizer(tmp_path)


@pytest.fixture
def with_code(tiny, tmp_path, monkeypatch):
    """A checkpoint whose code leaves a file behind, and a user who would say yes if asked."""
    monkeypatch.setattr("builtins.input", lambda _="": "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder, marker = edited_copy(tiny, tmp_path / "model", auto_map=own), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, PreTrainedTokenizerFast\n"
        "class Config(LlamaConfig): pass\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    return folder, marker


@pytest.mark.parametrize("model_type", ["llama", "RefinedWebModel"])
def test_a_checkpoints_model_code_is_neither_needed_nor_run(with_code, tmp_path, model_type):
    folder, marker = with_code
    folder = edited_copy(folder, tmp_path / "copy", model_type=model_type)
    assert describe_model(folder).hidden_size == 96
    assert Tokenizer(folder).encode(TEXTS[0]) == byte_level_tokenizer().encode(TEXTS[0])
    assert not marker.exists()


def test_a_checkpoints_tokenizer_code_runs_only_when_trusted(with_code):
    folder, marker = with_code
    file = folder / "tokenizer_config.json"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Tokenizer(folder)
    assert not marker.exists()
    assert type(Tokenizer(folder, trust_remote_code=True).hf).__name__ == "Own"
    assert marker.exists()
