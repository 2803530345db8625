import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relight.text.detokenizer import Detokenizer
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, EOS, VOCAB, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    request.param().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


def continuation(tokenizer, prompt, output, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, output)) + detokenizer.flush()


@settings(derandomize=True, deadline=None)
@given(*[st.text("The sky is blue\n雪🦊é.", min_size=1)] * 2)
def test_the_prompt_and_the_text_make_the_decoding_of_all_ids(tokenizer, first, second):
    tokens = tokenizer.encode("T" + first + second, add_special_tokens=False)
    for cut in range(2, len(tokens)):
        if "\ufffd" not in (prompt := tokenizer.decode(tokens[:cut])):
            assert prompt + continuation(tokenizer, tokens[:cut], tokens[cut:]) == "T" + first + second


def test_a_character_that_the_prompt_began_is_completed(tokenizer):
    tokens = tokenizer.encode("a🦊")
    assert continuation(tokenizer, tokens[:-1], tokens[-1:]) == "🦊"


def test_text_that_ends_inside_a_character_gets_one_mark(tokenizer):
    tokens = tokenizer.encode("a🦊")
    assert continuation(tokenizer, tokens[:-4], tokens[-4:-1]) == "\ufffd"


def test_special_tokens_are_shown_on_request_and_padding_ids_never(tokenizer):
    assert continuation(tokenizer, [BOS], [EOS, VOCAB - 1]) == ""
    assert continuation(tokenizer, [BOS], [EOS, VOCAB - 1], skip_special_tokens=False) == "</s>"
