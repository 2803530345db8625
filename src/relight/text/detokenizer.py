"""Turns tokens into text as they come, at a constant cost per token."""

import codecs

from relight.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The pieces that it returns join into the same text however they are read: no character is ever split."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], *, skip_special_tokens: bool, space_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special_tokens
        self._space_special = space_special_tokens
        self._after_special = False
        self._utf8 = Utf8Decoder("replace")
        for token in prompt[-3:]:  # a prompt given as ids may end inside a character
            self.push(token)

    def push(self, token: int) -> str:
        special = token in self._tokenizer.special_ids
        joined, self._after_special = special and self._after_special and not self._space_special, special
        if special and self._skip_special:
            return ""
        data = self._tokenizer.token_name(token).encode() if joined else self._tokenizer.token_bytes(token)
        return self._utf8.decode(data)

    def flush(self) -> str:
        """A replacement mark if the text ends inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
