"""Finds a checkpoint's files: in a folder, or on the Hugging Face hub."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from relight.core.checkpoint import KINDS, file_names
from relight.core.errors import StartupError, brief
from relight.core.options import EngineOptions

logger = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
TRAINING_LOGS = ["*_results.json", "*trainer_state.json"]  # of no use here, and a mirror may leave them out
DOWNLOADS_AT_ONCE = 8


def model_folder(options: EngineOptions) -> Path:
    """A folder with the model's configs and tokenizer. Weights come later, once the model is known to be supported."""
    return _fetch("model", options.model, options.revision, options)


def tokenizer_folder(options: EngineOptions, model: Path) -> Path:
    if options.tokenizer in (None, options.model) and options.tokenizer_revision is None:
        return model
    return _fetch("tokenizer", options.tokenizer or options.model, options.tokenizer_revision, options)


def fetch_weights(options: EngineOptions, folder: Path) -> None:
    """Download the first kind of file that the hub has."""
    if Path(options.model).expanduser().is_dir():
        return
    for kind in KINDS[options.load_format]:
        if missing := [name for name in file_names(folder, kind) if not (folder / name).exists()]:
            # A snapshot's folder is named after its commit. Asking for that gives the weights of the config just read.
            _fetch("model", options.model, folder.name, options, missing)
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


def _fetch(what: str, name: str, revision: str | None, options: EngineOptions, weights: Sequence[str] = ()) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.resolve()
    if path.is_file():
        raise StartupError(f"{what} {name!r} is a file; give the checkpoint's folder")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"cannot find {what} {name!r}: there is no such folder")
    try:
        return _download(name, revision, options, weights).resolve()
    except Exception as error:  # the hub's client and its HTTP library have many kinds
        raise StartupError(
            f"cannot find {what} {name!r}: it is not a folder, and the Hugging Face hub did not give it "
            f"({brief(error.__cause__ or error)}). Check the name; a gated or private model needs --hf-token"
        ) from None


def _download(name: str, revision: str | None, options: EngineOptions, weights: Sequence[str]) -> Path:
    """File by file, as transformers does.

    `snapshot_download` needs a route that some mirrors lack, and then returns what is cached without saying so.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    api, cache = HfApi(token=options.hf_token), options.download_dir
    patterns = [*SMALL_FILES, *weights, *(["*.py"] if options.trust_remote_code else [])]
    try:
        listed = [file.rfilename for file in api.model_info(name, revision=revision).siblings or []]
    except Exception as error:
        try:
            kept = api.snapshot_download(
                name,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=TRAINING_LOGS,
                local_files_only=True,
            )
        except LocalEntryNotFoundError:
            raise error from None
        if not isinstance(error, OfflineModeIsEnabled):
            logger.warning("the hub did not list %r (%s); using only the files downloaded before", name, brief(error))
        return Path(kept)

    def get(file: str, revision: str | None) -> Path:
        bar = None if weights else NoBar  # only weights take long enough for one
        return Path(api.hf_hub_download(name, file, revision=revision, cache_dir=cache, tqdm_class=bar))

    files = list(filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns=TRAINING_LOGS))
    if not files:
        raise FileNotFoundError("it has no config and no tokenizer")
    # Asked for by its branch, the first file makes the cache note the commit, which a start without the hub needs.
    folder = get(files[0], revision).parents[files[0].count("/")]
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(lambda file: get(file, folder.name), files[1:]))
    return folder
