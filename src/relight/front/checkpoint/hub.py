"""Finds a checkpoint's files: in a folder, or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from relight.core.checkpoint import KINDS, file_names
from relight.core.errors import StartupError, brief
from relight.core.options import EngineOptions

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def model_folder(options: EngineOptions) -> Path:
    """A folder with the model's configs and tokenizer. Weights come later, once the model is known to be supported."""
    return _fetch("model", options.model, options.revision, SMALL_FILES, options)


def tokenizer_folder(options: EngineOptions, model: Path) -> Path:
    if options.tokenizer in (None, options.model) and options.tokenizer_revision is None:
        return model
    return _fetch("tokenizer", options.tokenizer or options.model, options.tokenizer_revision, SMALL_FILES, options)


def fetch_weights(options: EngineOptions, folder: Path) -> None:
    """Download the first kind of file that the hub has."""
    if Path(options.model).expanduser().is_dir():
        return
    for kind in KINDS[options.load_format]:
        if missing := [name for name in file_names(folder, kind) if not (folder / name).exists()]:
            # A snapshot's folder is named after its commit. Asking for that gives the weights of the config just read.
            _fetch("model", options.model, folder.name, missing, options)
        if any((folder / name).exists() for name in file_names(folder, kind)):
            return


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {file}: it does not hold a JSON object")
    return content


def _fetch(what: str, name: str, revision: str | None, patterns: list[str], options: EngineOptions) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.resolve()
    if path.is_file():
        raise StartupError(f"{what} {name!r} is a file; give the checkpoint's folder")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"cannot find {what} {name!r}: there is no such folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns + (["*.py"] if options.trust_remote_code else []),
            cache_dir=options.download_dir,
            token=options.hf_token,
            tqdm_class=NoBar if patterns is SMALL_FILES else None,  # only weights take long enough for a bar
        )
    except Exception as error:  # the hub's client and its HTTP library have many kinds
        raise StartupError(
            f"cannot find {what} {name!r}: it is not a folder, and the Hugging Face hub did not give it "
            f"({brief(error)}). Check the name; a gated or private model needs --hf-token"
        ) from None
    return Path(folder).resolve()
