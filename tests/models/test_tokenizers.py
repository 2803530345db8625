"""Tokenizers as old checkpoints have them, and checkpoints that bring code of their own."""

import codecs
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

from relight import LLM, SamplingParams, StartupError
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.generation import read_generation_config
from relight.text.chat import Conversation, find_end_ids, read_template, render
from relight.text.detokenizer import Detokenizer
from relight.text.formats.gemma4 import GEMMA4
from relight.text.formats.harmony import HARMONY
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import CORPUS, TEMPLATE, VOCAB, byte_level_tokenizer, edited_copy

TEXTS = "The sky is blue, and the sea is green.", "two  spaces,\na new line and 雪🦊"
HELLO = [{"role": "user", "content": "Hello"}]
PIECES = 310  # fewer than the tiny model's ids


def save_sentencepiece(folder, kind):
    like_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=PIECES,
            remove_extra_whitespaces=False,
            minloglevel=2,
            **like_llama,
        )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, "add_bos_token": True}))
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "CodeLlamaTokenizer"])
def test_a_sentencepiece_model_alone_is_a_tokenizer(tiny, tmp_path, kind):
    shutil.copy(tiny / "config.json", save_sentencepiece(tmp_path, kind))
    tokenizer, own = Tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in TEXTS:
        tokens = own.encode(text)
        assert tokenizer.encode(text) == [own.bos_id(), *tokens]
        assert tokenizer.decode(tokens) == text
        assert b"".join(map(tokenizer.token_bytes, tokens)) == f" {text}".encode()
    assert tokenizer.vocabulary(320, frozenset([own.eos_id()]))


@pytest.mark.parametrize("kind", ["SentencePieceBackend", "LlamaTokenizer"])
def test_a_padded_id_decodes_to_nothing(tmp_path, kind):
    tokenizer, padded = Tokenizer(save_sentencepiece(tmp_path, kind)), VOCAB - 1
    assert (tokenizer.token_bytes(padded), tokenizer.token_text(padded), tokenizer.token_name(padded)) == (b"", "", "")
    first, *rest = tokenizer.encode(TEXTS[0], add_special_tokens=False)
    assert tokenizer.decode([padded, first, padded, *rest]) == tokenizer.decode([first, *rest])
    assert tokenizer.token_name(PIECES - 1)


def test_sentencepieces_own_backend_streams_spaces_and_bytes(tmp_path):
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, "SentencePieceBackend"))
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=True)
    assert "".join(map(detokenizer.push, tokenizer.encode(TEXTS[1], add_special_tokens=False))) == f" {TEXTS[1]}"


@pytest.mark.parametrize("text", [*TEXTS, " spaces at both ends ", "\nlines\n"])
@pytest.mark.parametrize("legacy", [True, False], ids=["adds a space", "adds none"])
def test_sentencepieces_own_backend_decodes_what_it_encoded(tmp_path, text, legacy):
    config = save_sentencepiece(tmp_path, "SentencePieceBackend") / "tokenizer_config.json"
    edit_json(config, legacy=legacy, unk_token="<unk>", eos_token="</s>")
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert tokenizer.decode(tokens) == text
    assert tokenizer.decode([*tokens, tokenizer.hf.sp_model.eos_id()]) == f"{text}</s>"


@pytest.mark.parametrize("eos_token", ["</s>", "[END]", "x"])
def test_the_front_and_llguidance_agree_on_which_tokens_are_text(tmp_path, eos_token):
    saved = byte_level_tokenizer()
    saved.add_tokens(["\n\n", "[END]", "<|turn|>", "<open", "<>"])
    saved.add_tokens(["[MARKED]"], special_tokens=True)
    saved.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=eos_token)
    tokenizer = Tokenizer(tmp_path)
    every = frozenset(range(VOCAB)) - {tokenizer.find_token("ÿ")}  # llguidance marks special tokens with this byte
    theirs = tokenizer.vocabulary(VOCAB, frozenset(find_end_ids(tokenizer))).load()
    assert tokenizer.without_text(every) == set(filter(theirs.is_special_token, every))


def test_a_model_may_sample_padded_ids(tiny, tmp_path):
    padded = list(range(PIECES + 4, VOCAB))
    with LLM(tiny, tokenizer=save_sentencepiece(tmp_path, "SentencePieceBackend"), device="cpu") as llm:
        params = SamplingParams(max_tokens=4, allowed_token_ids=padded, logprobs=0, prompt_logprobs=0)
        [output] = llm.generate({"prompt_token_ids": padded}, params, use_tqdm=False)[0].outputs
    assert (output.text, len(output.token_ids)) == ("", 4)
    assert {entry.decoded_token for step in output.logprobs for entry in step.values()} == {""}


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "CodeLlamaTokenizerFast", "GemmaTokenizerFast"])
def test_a_byte_level_tokenizer_is_right_whatever_class_it_names(tiny, tmp_path, model_type, label):
    """transformers gets the first label wrong up to 5.21 at least, and the others in later releases too."""
    edit_json(edited_copy(tiny, tmp_path, model_type=model_type) / "tokenizer_config.json", tokenizer_class=label)
    tokenizer = Tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == byte_level_tokenizer().encode(text)
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
    assert render(tokenizer, Conversation(HELLO)) == "<s>[user] Hello\n[assistant] "


def mark(file):
    """Save it again as Windows' editors do."""
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json", "config.json", "generation_config.json"]
)
def test_a_byte_order_mark_in_a_file_changes_nothing(tiny, tmp_path, name):
    def read(folder):
        tokenizer, spec = Tokenizer(folder), describe_model(folder)
        prompt = render(tokenizer, Conversation(HELLO))
        return prompt, tokenizer.encode(prompt), tokenizer.hf.chat_template, spec.config, read_generation_config(spec)

    expected = read(edited_copy(tiny, tmp_path))
    mark(tmp_path / name)
    assert read(tmp_path) == expected


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
def test_a_byte_order_mark_in_a_vocabulary_of_two_files_changes_nothing(tmp_path, name):
    byte_level_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    mark(tmp_path / name)
    assert Tokenizer(tmp_path).encode(TEXTS[0]) == byte_level_tokenizer().encode(TEXTS[0], add_special_tokens=False)


@pytest.mark.parametrize("source", ["file", "text", "named template", "tokenizer_config.json"])
def test_a_byte_order_mark_reaches_no_prompt(tiny, tmp_path, source):
    (edited_copy(tiny, tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "additional_chat_templates").mkdir()
    file = tmp_path / ("additional_chat_templates/default.jinja" if source == "named template" else "own.template")
    file.write_text(TEMPLATE, "utf-8-sig")
    if source == "tokenizer_config.json":
        edit_json(tmp_path / source, chat_template=file.read_text("utf-8"))
    given = {"file": read_template(str(file)), "text": read_template(file.read_text("utf-8"))}.get(source)
    assert render(Tokenizer(tmp_path), Conversation(HELLO), given) == "<s>[user] Hello\n[assistant] "


@pytest.mark.parametrize("has_own", [False, True])
def test_a_processors_template_serves_a_tokenizer_that_has_none(tiny, tmp_path, has_own):
    (edited_copy(tiny, tmp_path) / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}?"}')
    if not has_own:
        (tmp_path / "chat_template.jinja").unlink()
    assert render(Tokenizer(tmp_path), Conversation(HELLO)) == (
        "<s>[user] Hello\n[assistant] " if has_own else "Hello?"
    )


def test_a_broken_template_of_a_processor_is_named(tiny, tmp_path):
    (edited_copy(tiny, tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": 3}')
    with pytest.raises(StartupError, match=r"cannot load the tokenizer in .*chat_template\.json"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ([*GEMMA4.markers, "<|tool_response>", "<tool_response|>"], {"<|tool_response>"}),
        (HARMONY.markers, {"<|call|>"}),
        (["<|call|>", "<|tool_response>"], set()),  # another model may mean anything by them
    ],
)
def test_the_token_after_a_formats_calls_ends_a_reply(tmp_path, added, ends):
    saved = byte_level_tokenizer()
    saved.add_tokens(list(added), special_tokens=True)
    saved.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert set(map(tokenizer.token_name, find_end_ids(tokenizer))) == {saved.eos_token, *ends}


def test_mistral_common_is_not_used_for_a_folder_with_tekken_json(tiny, tmp_path, monkeypatch):
    """The tests do not install that package, so transformers is only told that it is there."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    (edited_copy(tiny, tmp_path, model_type="mistral") / "tekken.json").write_text("{}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXTS[0]) == byte_level_tokenizer().encode(TEXTS[0])
    assert render(tokenizer, Conversation(HELLO)) == "<s>[user] Hello\n[assistant] "


def test_tekken_json_alone_gives_mistrals_own_tokens(tmp_path):
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    file = shutil.copy(Path(tekken.__file__).parents[2] / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    tokenizer, own = Tokenizer(tmp_path), tekken.Tekkenizer.from_file(file)
    assert [tokenizer.encode(text) for text in TEXTS] == [own.encode(text, bos=True, eos=False) for text in TEXTS]
    assert tokenizer.hf.eos_token_id == own.eos_id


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
