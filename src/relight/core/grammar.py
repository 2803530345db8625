"""Compiles grammars with llguidance, under the same limits in the checker's process and in the engine."""

import re

import llguidance
import msgspec

DEAD_END = "the grammar cannot be followed further"
MAX_OPTIONAL_PROPERTIES = 1000  # in a row, in one object of a schema; each takes up to four of the parser's items
LIMITS = llguidance.LLParserLimits(max_items_in_row=4 * MAX_OPTIONAL_PROPERTIES + 96, verbose_errors=False)
NO_TOKEN = "no token of this model can come next"
# What llguidance says when it reaches one of its limits, and what that means to the author of a schema.
LIMIT_ERRORS = {
    "Current row has": "too many alternatives (optional properties, branches of anyOf, or rules) are open at one "
    "point of the reply; use fewer, or nest them",
    "Too many items": "it has too many ways to read one token; join its single characters into longer terminals",
    "lexer error": "its patterns are too complex; use fewer, or shorter repetitions",
}


class Vocabulary(msgspec.Struct, frozen=True):
    """What a grammar has to know about the tokens."""

    tokenizer: str  # as in tokenizer.json
    size: int  # the model's or the tokenizer's, whichever is larger
    eos_ids: list[int]  # any of these may end a complete reply

    def load(self) -> llguidance.LLTokenizer:
        """Build llguidance's tokenizer, which takes about a second. Raise `ValueError` for a kind it cannot read."""
        return llguidance.LLTokenizer(self.tokenizer, self.size, self.eos_ids)


def compile_grammar(tokens: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """Compile a grammar into a matcher at the start of a reply. This never raises; ask `problem` for the error."""
    return llguidance.LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)


def problem(matcher: llguidance.LLMatcher) -> str | None:
    """Say why a matcher has failed, if it has."""
    return explain(matcher.get_error()) if matcher.is_error() else None


def explain(error: str) -> str:
    """Put one of llguidance's errors into one line, in the terms of a grammar's author."""
    error = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", error)
    first_line = error.partition("\n")[0][:300]
    if cause := re.search(r"regex parse error:\n.*?^error: ([^\n]*)", error, re.DOTALL | re.MULTILINE):
        where = first_line.partition("regex parse error:")[0]
        return f"{where if len(where) < 200 else ''}{cause[1]}"
    if first_line.startswith("NoExtension"):
        return NO_TOKEN
    reason = first_line.removeprefix("Parser Error: ")
    return next((ours for theirs, ours in LIMIT_ERRORS.items() if reason.startswith(theirs)), first_line)
