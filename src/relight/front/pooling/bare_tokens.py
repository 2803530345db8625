"""Tokenizes many texts at once, without special tokens, and finds the special tokens that go around them."""

import copy
from typing import NamedTuple

from tokenizers import normalizers

from relight.core.errors import InvalidRequestError
from relight.front.inputs.tokenization import (
    MAX_BYTES_PER_POSITION,
    MAX_TEXT_BYTES,
    TOKENIZED_AT_ONCE,
    TOKENS_NEAR_A_CUT,
)
from relight.text.tokenizer import Tokenizer


class Frame(NamedTuple):
    """The special tokens around one text, or around two."""

    leading: list[int] = []  # noqa: RUF012
    middle: list[int] = []  # noqa: RUF012
    trailing: list[int] = []  # noqa: RUF012
    # If the second text has another token type: how many of `middle` still have the first's.
    first_type_in_middle: int | None = None

    @property
    def size(self) -> int:
        return len(self.leading) + len(self.middle) + len(self.trailing)


class BareTokenizer:
    """It has a copy of the tokenizer, since transformers leaves each caller's truncation and padding set on that."""

    def __init__(self, tokenizer: Tokenizer, max_len: int, *, lower_case: bool) -> None:
        self._tokenizer, self._max_len, self._lower_case = tokenizer, max_len, lower_case
        self.whole_chars = max(8 * max_len, TOKENIZED_AT_ONCE)  # a text up to this long is always tokenized whole
        self._backend = backend = copy.copy(getattr(tokenizer.hf, "backend_tokenizer", None))
        if backend:
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = tokenizer.hf.split_special_tokens
            if lower_case:
                steps = [normalizers.Lowercase(), *([backend.normalizer] if backend.normalizer else [])]
                backend.normalizer = normalizers.Sequence(steps)
        self.frames = {1: self._find_frame("a"), 2: self._find_frame("a", "b")}  # by the number of texts

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts on all cores, during which other threads run."""
        if self._backend:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        lowered = map(str.lower, texts) if self._lower_case else texts
        return [self._tokenizer.encode(text, add_special_tokens=False) for text in lowered]

    def enough_of(self, param: str, text: str, *, keeps_end: bool) -> str:
        """Return a text, or of a far too long one an end that is still too long, which spares tokenizing the rest."""
        size, max_chars = self.whole_chars, max(MAX_TEXT_BYTES, MAX_BYTES_PER_POSITION * self._max_len)
        while size < len(text):
            part = text[-size:] if keeps_end else text[:size]
            if len(self.encode([part])[0]) >= self._max_len + TOKENS_NEAR_A_CUT:
                return part
            size *= 2
            if size > max_chars < len(text):
                sizes = f"it has {len(text)} characters, and the limit is {max_chars}"
                raise InvalidRequestError(
                    f"the text is too long to tokenize: {sizes}", param, "context_length_exceeded"
                )
        return text

    def _find_frame(self, *texts: str) -> Frame:
        hf = self._tokenizer.hf
        encoded = hf(*texts, return_special_tokens_mask=True, verbose=False)
        ids, types = encoded["input_ids"], encoded.get("token_type_ids") or []
        own = [index for index, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
        first_end = own[0] + len(self.encode([texts[0]])[0])
        second_start = next((index for index in own if index >= first_end), first_end)
        in_middle = types.index(1) - first_end if len(texts) == 2 and 1 in types else None
        return Frame(ids[: own[0]], ids[first_end:second_start], ids[own[-1] + 1 :], in_middle)
