"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import copy
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from relight.core.errors import StartupError, brief
from relight.core.grammar import Vocabulary
from relight.models import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others as U+0100 and up, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


def _bare_config(folder: Path) -> "PreTrainedConfig | None":
    """Only what chooses the tokenizer's class, since transformers refuses some RoPE settings that Relight serves."""
    from transformers import AutoConfig

    file = folder / "config.json"
    stored = json.loads(file.read_bytes()) if file.is_file() else {}
    if not any(family.model_type == stored.get("model_type") for family in FAMILIES.values()):
        return None
    return AutoConfig.for_model(**{key: stored[key] for key in ("model_type", "tokenizer_class") if key in stored})


def _cause(folder: Path, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs the checkpoint's own code; read that, and allow it with --trust-remote-code"
    # transformers takes whatever SentencePiece cannot read for a tiktoken file, and reports the second failure alone.
    if "tiktoken" in str(error) and (folder / "tokenizer.model").exists():
        return f"tokenizer.model is no SentencePiece model; if it is damaged, download it again ({brief(error)})"
    return brief(error)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        # Given a config alone, transformers would make up an empty vocabulary.
        if not trust_remote_code and not has_tokenizer(folder):
            raise StartupError(
                f"{folder} has no tokenizer; name one with --tokenizer, or send token ids with --skip-tokenizer-init"
            )
        try:
            self.hf: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                folder, config=_bare_config(folder), trust_remote_code=trust_remote_code
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {_cause(folder, error)}") from None
        self.special_ids = frozenset(self.hf.all_special_ids) | {
            token_id for token_id, token in self.hf.added_tokens_decoder.items() if token.special
        }
        self.added_ids = {token.content: token_id for token_id, token in self.hf.added_tokens_decoder.items()}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self.hf.decode(ids, clean_up_tokenization_spaces=False))

    def vocabulary(self, model_size: int, eos_ids: frozenset[int]) -> Vocabulary | None:
        """None where no grammar can be followed: with a tokenizer written in Python, or with no token to end on."""
        if not eos_ids or not (backend := copy.copy(getattr(self.hf, "backend_tokenizer", None))):
            return None
        backend.no_padding()
        backend.no_truncation()
        return Vocabulary(backend.to_str(), max(model_size, len(self.hf)), sorted(eos_ids))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character. Ids past the vocabulary add nothing."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_name(self, token: int) -> str:
        """The token as the vocabulary writes it."""
        return str(self.hf.convert_ids_to_tokens(token) or "")

    def _spell(self, token: int) -> bytes:
        if not (name := self.token_name(token)):
            return b""
        # After another token, because a SentencePiece decoder drops the space at the start of a text.
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            if match := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in BYTE_LEVEL_ALPHABET for character in name):
                return bytes(BYTE_LEVEL_ALPHABET[character] for character in name)
        return text.encode()
