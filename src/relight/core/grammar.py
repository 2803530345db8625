"""Grammars as llguidance runs them: in the process that checks a request's grammar, and then in the engine."""

import llguidance
import msgspec

DEAD_END = "the grammar cannot be followed further"
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary(msgspec.Struct, frozen=True):
    """What a grammar has to know about the tokens."""

    tokenizer: str  # as in tokenizer.json
    size: int  # the model's or the tokenizer's, whichever is larger
    eos_ids: list[int]  # any of these may end a complete reply

    def load(self) -> llguidance.LLTokenizer:
        """Takes about a second. A ValueError if llguidance cannot read this kind of tokenizer."""
        return llguidance.LLTokenizer(self.tokenizer, self.size, self.eos_ids)


def compile_grammar(tokens: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """A matcher at the start of a reply. It never raises: `problem` tells what has gone wrong."""
    return llguidance.LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)


def problem(matcher: llguidance.LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    first_line = matcher.get_error().partition("\n")[0][:300]
    return "no token of this model can come next" if first_line.startswith("NoExtension") else first_line
