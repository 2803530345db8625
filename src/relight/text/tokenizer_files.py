"""Loads a folder's tokenizer through transformers, as its files describe it, whatever else is installed."""

import codecs
import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from relight.core.errors import StartupError, brief
from relight.models import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
)
PROCESSOR_TEMPLATE = "chat_template.json"
TEXT_SUFFIXES = ".json", ".txt", ".jinja"


class _Decoder(msgspec.Struct):
    type: str = ""
    decoders: "list[_Decoder]" = []

    @property
    def is_byte_level(self) -> bool:
        return self.type == "ByteLevel" or any(each.is_byte_level for each in self.decoders)


class _TokenizerJson(msgspec.Struct):
    decoder: _Decoder | None = None


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    # Given a config alone, transformers would make up an empty vocabulary.
    if not trust_remote_code and not has_tokenizer(folder):
        raise StartupError(
            f"{folder} has no tokenizer; name one with --tokenizer, or send token ids with --skip-tokenizer-init"
        )
    try:
        with _without_byte_order_marks(folder) as readable:
            tokenizer = _load(readable, trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise StartupError(f"cannot load the tokenizer in {folder}: {_cause(folder, error)}") from None
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _load(folder: Path, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer, TokenizersBackend

    settings: dict[str, Any] = {}
    if (folder / "tekken.json").exists():  # some conversions of it to tokenizer.json split words by another pattern
        settings["fix_mistral_regex"] = True
        if not (folder / "tokenizer.json").exists():  # transformers converts it, and gives no token a role
            settings |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    # With mistral_common installed, transformers would prefer a class that has no chat template and no added tokens.
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        folder, config=_bare_config(folder), trust_remote_code=trust_remote_code, mistral_format=False, **settings
    )
    if _is_mislabelled(tokenizer, folder / "tokenizer.json"):
        tokenizer = TokenizersBackend.from_pretrained(folder, **settings)
    tokenizer.chat_template = tokenizer.chat_template or read_processor_template(folder)
    return tokenizer


def read_processor_template(folder: Path) -> str | None:
    """Read the template of a multimodal model such as Mistral Small 3.1, which transformers gives no tokenizer."""
    file = folder / PROCESSOR_TEMPLATE
    if not file.exists():
        return None
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=_ProcessorTemplate).chat_template
    except msgspec.DecodeError as error:
        raise ValueError(f"{file.name}: {error}") from None


def _is_mislabelled(tokenizer: "PreTrainedTokenizerBase", file: Path) -> bool:
    """Say whether a class of transformers has put a byte-level vocabulary into a pipeline that is not byte-level.

    Classes such as `LlamaTokenizer` take only the vocabulary from the file, and would drop every space of a text.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not file.exists() or not type(tokenizer).__module__.startswith("transformers."):
        return False
    if backend.decoder and msgspec.json.decode(backend.decoder.__getstate__(), type=_Decoder).is_byte_level:
        return False
    stored = msgspec.json.decode(file.read_bytes(), type=_TokenizerJson).decoder
    return stored is not None and stored.is_byte_level


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a stand-in if a file has a byte order mark: transformers takes no encoding for its files."""
    texts = [file for file in folder.iterdir() if file.suffix in TEXT_SUFFIXES and file.is_file()]
    marked = [file for file in texts if _has_byte_order_mark(file)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="relight-") as temporary:
        for file in folder.iterdir():
            if file in marked:
                Path(temporary, file.name).write_text(file.read_text("utf-8-sig"), "utf-8")
            else:
                Path(temporary, file.name).symlink_to(file.absolute())
        yield Path(temporary)


def _has_byte_order_mark(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return opened.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except PermissionError:  # it may be no file of the tokenizer's
        return False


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
