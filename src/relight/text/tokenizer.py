"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import copy
import re
from pathlib import Path

from relight.core.grammar import Vocabulary
from relight.text.tokenizer_files import load_tokenizer

# The library caches the first words that it sees, 10,000 by default, which looks like a leak of megabytes for as long
# as that takes. A fifth of them is as fast.
CACHED_WORDS = 2000
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others as U+0100 and up, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class Tokenizer:
    """A model's vocabulary is often padded past its tokenizer's. Such an id has no name, no bytes and no text."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.hf = load_tokenizer(folder, trust_remote_code)
        model = getattr(getattr(self.hf, "backend_tokenizer", None), "model", None)
        if resize_cache := getattr(model, "_resize_cache", None):  # BPE and Unigram have one
            resize_cache(CACHED_WORDS)
        self.special_ids = frozenset(self.hf.all_special_ids) | {
            token_id for token_id, token in self.hf.added_tokens_decoder.items() if token.special
        }
        self.added_ids = {token.content: token_id for token_id, token in self.hf.added_tokens_decoder.items()}
        # The tokenizers library passes over an id that it lacks. SentencePiece, and classes written in Python, raise.
        self._known_ids: frozenset[int] | None = None
        if not hasattr(self.hf, "backend_tokenizer"):
            self._known_ids = frozenset([*range(self.hf.vocab_size), *self.hf.added_tokens_decoder])
        # transformers' own decoding of SentencePiece strips spaces, and leaves the names of bytes in the text.
        self._is_sentencepiece = hasattr(self.hf, "sp_model")
        self._bytes: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        if self._is_sentencepiece:
            text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
            adds_space = self.token_bytes(self._anchor[0]).startswith(b" ")  # to the start of each text that it encodes
            return text.removeprefix(" ") if adds_space else text
        if self._known_ids is not None:
            ids = [token for token in ids if token in self._known_ids]
        return str(self.hf.decode(ids, clean_up_tokenization_spaces=False))

    def vocabulary(self, model_size: int, eos_ids: frozenset[int]) -> Vocabulary | None:
        """None where no grammar can be followed: with a tokenizer written in Python, or with no token to end on."""
        end_ids = self.without_text(eos_ids) or eos_ids  # Text can still end a free reply.
        if not end_ids or not (backend := copy.copy(getattr(self.hf, "backend_tokenizer", None))):
            return None
        backend.no_padding()
        backend.no_truncation()
        return Vocabulary(backend.to_str(), max(model_size, len(self.hf)), sorted(end_ids))

    def without_text(self, ids: frozenset[int]) -> frozenset[int]:
        """Leave out the tokens that a grammar reads as text, such as a newline.

        llguidance also counts an added token as special if it stands in angle brackets.
        """

        def is_text(name: str) -> bool:
            return bool(name) and not (name in self.added_ids and name.startswith("<") and name.endswith(">"))

        return frozenset(token for token in ids if token in self.special_ids or not is_text(self.token_name(token)))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character. Ids past the vocabulary add nothing."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_name(self, token: int) -> str:
        """The token as the vocabulary writes it."""
        if self._known_ids is not None and token not in self._known_ids:
            return ""
        return str(self.hf.convert_ids_to_tokens(token) or "")

    def find_token(self, text: str) -> int | None:
        """Return the id of the one token that has this name in the vocabulary or spells this text, if there is one."""
        if text in self.added_ids:
            return self.added_ids[text]
        named = self.hf.convert_tokens_to_ids(text)  # An unknown name gives the unknown token, or None.
        if isinstance(named, int) and self.token_name(named) == text:
            return named
        ids = self.encode(text, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and self.token_text(ids[0]) == text else None

    def _spell(self, token: int) -> bytes:
        if not (name := self.token_name(token)):
            return b""
        if self._is_sentencepiece:
            if name in self.added_ids:
                return name.encode()
            match = BYTE_TOKEN.fullmatch(name)
            return bytes.fromhex(match[1]) if match else name.replace("▁", " ").encode()
        # After another token, because a SentencePiece decoder drops the space at the start of a text.
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            if match := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in BYTE_LEVEL_ALPHABET for character in name):
                return bytes(BYTE_LEVEL_ALPHABET[character] for character in name)
        return text.encode()
