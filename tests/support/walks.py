"""Random replies, made by following a grammar's masks with no model."""

import random

import numpy as np

from relight.core.grammar import compile_grammar, problem
from tests.support.checkpoints import EOS

ENDINGS = b'"]}),:@.'  # a reply in which these are not favoured hardly ever ends


class Walker:
    def __init__(self, vocabulary):
        self.tokens = vocabulary.load()
        spelled = [self.tokens.decode_bytes([token]) for token in range(vocabulary.size)]
        self._endings = np.array([len(text) == 1 and text in ENDINGS for text in spelled])
        self._endings[EOS] = True

    def replies(self, grammar, count, seed=0):
        start, rng = compile_grammar(self.tokens, grammar), random.Random(seed)
        return [self._reply(start.deep_copy(), rng) for _ in range(count)]

    def accepts(self, grammar, text):
        matcher = compile_grammar(self.tokens, grammar)
        assert not problem(matcher)
        return matcher.consume_tokens(self.tokens.tokenize_str(text)) and matcher.is_accepting()

    def _reply(self, matcher, rng):
        reply, haste = [], rng.choice([0.05, 0.2, 0.5])
        while reply[-1:] != [EOS]:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
            assert not problem(matcher), (problem(matcher), self.tokens.decode_bytes(reply))
            assert len(reply) < 5000
            endings = allowed & self._endings
            hurries = endings.any() and rng.random() < min(haste + len(reply) / 500, 0.9)
            reply.append(int(rng.choice(np.flatnonzero(endings if hurries else allowed))))
            matcher.consume_token(reply[-1])
        return self.tokens.decode_bytes(reply[:-1]).decode()
