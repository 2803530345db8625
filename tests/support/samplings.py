"""Records that use every part of the sampler, for engines that must all give the same outputs."""

import itertools
import json

import pytest
import torch
from llguidance import LLMatcher

from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, VOCAB, edited_copy, ids
from tests.support.engines import record

SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    "minItems": 2,
}
GRAMMARS = [
    LLMatcher.grammar_from_json_schema(json.dumps(SCHEMA)),
    LLMatcher.grammar_from_regex("[a-z ]{5,25}"),
    LLMatcher.grammar_from_lark('start: some "b" some\nsome[stop="a"]: /[a-z]*/'),  # this one cannot be rolled back
]
FEW = tuple(range(70, 76))  # so that tokens repeat, and lookups find something
KINDS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "logprobs": 3, "prompt_logprobs": 1},
    {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    {"allowed_ids": FEW, "frequency_penalty": 0.2, "logit_bias": {70: 1.0}},
    {"logit_bias": dict.fromkeys(FEW, 20.0), "bad_words": ((70, 71), (72, 72, 72), (75,), (73, 74, 70, 70))},
    {"temperature": 1.0, "stop_ids": frozenset(range(0, VOCAB, 6)), "min_tokens": 7},
    *({"temperature": 0.7, "grammar": grammar, "stop_ids": frozenset([EOS])} for grammar in GRAMMARS),
]


def records(salt=b""):
    """Two samples of each kind."""
    pairs = itertools.product(enumerate(KINDS), range(2))
    return [record(ids(9 + 7 * index), 40, seed=seed, salt=salt, **kind) for (index, kind), seed in pairs]


def check_same(outcomes, expected):
    def story(outcome):
        ranked = (
            item.token_logprobs and item.token_logprobs.top_ids for item in outcome.progress if item.token is not None
        )
        return outcome.tokens, list(ranked), outcome.progress[-1].finish, outcome.progress[-1].error

    assert list(map(story, outcomes)) == list(map(story, expected))
    for outcome, other in zip(outcomes, expected, strict=True):
        assert outcome.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert outcome.prompt_logprobs == pytest.approx(other.prompt_logprobs, abs=1e-3)


def vocabulary_of(folder):
    return Tokenizer(folder).vocabulary(VOCAB, frozenset([EOS]))


def blurred_copy(source, target):
    """A draft model that is right about half the time."""

    def blur(tensors):
        generator = torch.Generator().manual_seed(0)
        for tensor in tensors.values():
            tensor += 0.006 * torch.randn(tensor.shape, generator=generator)

    return edited_copy(source, target, tensors=blur)
