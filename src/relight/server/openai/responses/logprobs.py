"""Finds the tokens that make up the text of a response, since only that text has logprobs."""

import bisect
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from relight.core.outputs import CompletionOutput
from relight.front.outputs.sample_text import make_detokenizer
from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.openai.token_logprobs import describe_token
from relight.text.tokenizer import Tokenizer


class TextLogprobs:
    """Follows one sample. Tokens are known by their index in it, and offsets count the characters of its whole text.

    The reply's parser gives text and no positions. It is therefore fed one token's text at a time, so that each piece
    that it gives lies at the end of what it has been fed, or just before a marker there.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request, num_top_logprobs: int) -> None:
        has_grammar = request.params.structured_outputs is not None
        self._detokenizer = make_detokenizer(tokenizer, request.params, request.prompt_ids, grammar=has_grammar)
        self._tokenizer = tokenizer
        self._num_top_logprobs = num_top_logprobs
        self._runs: list[Sequence[Any]] = []  # the logprobs of each output
        self._run_starts = array("q")  # the first token of each
        self._offsets = array("q")  # where each token begins
        self._num_decoded = self._num_fed = self._num_placed = 0  # characters
        self._unplaced: list[str] = []  # what has been fed since the last piece of text
        self._next_token = 0

    def segments(self, sample: CompletionOutput) -> Iterator[str]:
        """Add a sample's new tokens, and yield its new text, cut where a token begins."""
        self._runs.append(sample.logprobs or [])
        self._run_starts.append(len(self._offsets))
        for token in sample.token_ids:
            self._offsets.append(self._num_decoded + len(self._detokenizer.flush_before(token)))
            self._num_decoded = self._offsets[-1] + len(self._detokenizer.push(token))
        start, end = self._num_fed, self._num_fed + len(sample.text)
        while self._num_fed < end:
            following = bisect.bisect_right(self._offsets, self._num_fed)
            cut = min(self._offsets[following], end) if following < len(self._offsets) else end
            self._unplaced.append(sample.text[self._num_fed - start : cut - start])
            self._num_fed = cut
            yield self._unplaced[-1]

    def take_tokens(self, text: str, *, continues: bool) -> range:
        """Return the tokens of a piece of text that the parser has just given, less those that earlier pieces have.

        `continues` says that nothing but text has come since the last piece.
        """
        unplaced = "".join(self._unplaced)
        position = 0 if continues and unplaced.startswith(text) else unplaced.rfind(text)
        if position < 0:  # The parser has dropped a marker inside the piece.
            position = max(len(unplaced) - len(text), 0)
        start = self._num_placed + position
        self._num_placed = min(start + len(text), self._num_fed)
        self._unplaced = [unplaced[position + len(text) :]]
        # The tokens of one character all begin at its offset.
        first_offset = self._offsets[bisect.bisect_right(self._offsets, start) - 1]
        first = max(bisect.bisect_left(self._offsets, first_offset), self._next_token)
        self._next_token = max(bisect.bisect_left(self._offsets, self._num_placed), first)
        return range(first, self._next_token)

    def in_part(self, token: int) -> Json:
        """Describe a token as a content part lists it."""
        run = bisect.bisect_right(self._run_starts, token) - 1
        entries = self._runs[run][token - self._run_starts[run]]
        return describe_token(entries, self._num_top_logprobs, self._tokenizer, self._tokenizer.token_text)

    def in_event(self, token: int) -> Json:
        """Describe a token as the events of a text list it, which is without its bytes."""
        described = self.in_part(token)
        top = [{"token": each["token"], "logprob": each["logprob"]} for each in described["top_logprobs"]]
        return {"token": described["token"], "logprob": described["logprob"], "top_logprobs": top}
