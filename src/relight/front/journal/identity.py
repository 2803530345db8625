"""Names the model and the settings that a journal belongs to, so that it is never continued with others.

What changes only where or how fast tokens are computed is left out: the device, the parallel sizes, the cache's size,
the limits of a step, and drafting.
"""

import hashlib
import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from relight.core.errors import JournalRefusedError
from relight.core.messages import Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.checkpoint.generation import GenerationConfig
from relight.front.inputs.tokenization import PromptTokenizer
from relight.front.journal.values import read_meta, write_meta

MAX_SHOWN_CHARS = 100  # a longer value is kept as its digest
DIGEST = "sha256:"


class Identity(NamedTuple):
    """Each value is as `brief` gives it. Only those that a journal has are compared, so later releases may add some."""

    name: str  # of the model; it is only shown, so a model's folder may move
    model: dict[str, str]
    settings: dict[str, str]

    def with_settings(self, **settings: object) -> "Identity":
        return self._replace(settings=self.settings | {name: brief(value) for name, value in settings.items()})


def brief(value: object) -> str:
    """Return a value as JSON, or the digest of that if it is long."""
    text = json.dumps(value, default=_plain)
    return text if len(text) <= MAX_SHOWN_CHARS else digest(value)


def digest(value: object) -> str:
    return DIGEST + hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()[:32]


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def describe(
    options: EngineOptions,
    config_file: dict[str, Any],
    spec: ModelSpec,
    engine: Ready,
    prompts: PromptTokenizer,
    generation: GenerationConfig,
) -> Identity:
    """Describe a front that has started. `config_file` is as it was stored, without transformers' defaults."""
    tokenizer = prompts.tokenizer
    weights = [[file.stamp.size, file.checksums] for file in spec.weight_files]
    model = {
        "weights": digest(weights or f"dummy weights of seed {options.seed}"),
        "config.json": digest(sorted(item for item in config_file.items() if item[0] != "transformers_version")),
        "tokenizer": digest(tokenizer and sorted(tokenizer.hf.get_vocab().items())),
    }
    return Identity(options.model, model, {}).with_settings(
        dtype=engine.dtype,
        kv_cache_dtype=engine.cache_dtype,
        quantization=None if spec.quantization else options.quantization,
        hf_overrides=dict(sorted((options.hf_overrides or {}).items())),
        mm_processor_kwargs=dict(sorted((options.mm_processor_kwargs or {}).items())),
        max_model_len=options.max_model_len,
        chat_template=prompts.chat_template or (tokenizer and tokenizer.hf.chat_template),
        pooling=msgspec.to_builtins(spec.pooler),
        eos_token_id=sorted(generation.eos_ids),
        generation_config=generation.sampling | {"max_new_tokens": [generation.max_tokens, generation.max_tokens_cap]},
    )


def check_use(db: sqlite3.Connection, path: Path, use: str) -> None:
    """Refuse a journal that serves another use than this one, such as "relight serve"."""
    saved = read_meta(db, "use")
    if saved not in (None, use):
        raise JournalRefusedError(f"the journal {path} belongs to {saved}, and not to {use}; give another path")


def saved_identity(db: sqlite3.Connection) -> Identity | None:
    saved = read_meta(db, "identity")
    return saved and Identity(*saved)


def save_identity(db: sqlite3.Connection, identity: Identity) -> None:
    write_meta(db, "identity", identity)


def bind(db: sqlite3.Connection, path: Path, use: str, identity: Identity) -> None:
    """Give a new journal its use and its identity, and refuse one that has others."""
    check_use(db, path, use)
    saved = saved_identity(db)
    if saved is None:
        write_meta(db, "use", use)
        save_identity(db, identity)
    elif whose := mismatch(saved, identity):
        raise refusal(path, whose)


def mismatch(saved: Identity, now: Identity) -> str | None:
    """Say what a journal belongs to, if that is not the model and the settings of this run."""
    if names := [name for name, value in saved.model.items() if now.model.get(name) != value]:
        return f"another model, {saved.name!r}: {now.name!r} differs from it in its {' and '.join(names)}"
    changes = differences(saved.settings, now.settings)
    return f"other settings: {changes}" if changes else None


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Name the saved values that have changed, and show those that are short."""
    changes = []
    for name, before in saved.items():
        if (after := now.get(name, "not given")) != before:
            is_shown = not before.startswith(DIGEST) and not after.startswith(DIGEST)
            changes.append(f"{name} was {before} and is {after}" if is_shown else f"{name} differs")
    return ", ".join(changes)


def refusal(path: Path, whose: str) -> JournalRefusedError:
    return JournalRefusedError(
        f"the journal {path} belongs to {whose}. It is unchanged; go on with what it was made for, give another "
        "path, or delete it to start anew"
    )
