"""Finds a checkpoint's files: in a folder, or on the Hugging Face hub."""

import functools
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from relight.core.checkpoint import KINDS, file_names
from relight.core.errors import StartupError, brief
from relight.core.options import EngineOptions

logger = logging.getLogger(__name__)

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", NAMED_TEMPLATES]
TRAINING_LOGS = ["*_results.json", "*trainer_state.json"]  # of no use here, and a mirror may leave them out
WEIGHT_SUFFIXES = ".safetensors", ".bin"
DOWNLOADS_AT_ONCE = 8
COMMIT = re.compile("[0-9a-f]{40}")
# Without one of these the outputs would change in silence, so a cache must have those that the repository has. Of the
# files of vocabularies and weights only one kind is read, and their readers name what is missing.
CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS = "adapter_config.json", ["adapter_model.safetensors", "adapter_model.bin"]
IMAGE_PROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
# The files of sentence-transformers. Its first releases named the Transformer module's after the architecture.
MODULES_FILE, MODEL_SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
ADAPTER_FILES = [
    ADAPTER_CONFIG_FILE,
    "chat_template.jinja",
    NAMED_TEMPLATES,
    "tokenizer_config.json",
    MODULES_FILE,
    MODEL_SETTINGS_FILE,
]
QUANTIZATION_KEYS = "quantization_config", "compression_config"  # in the config
# Checkpoints from before transformers knew their method have the settings in a file, and neither key in the config.
MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", MODELOPT_FILE: "modelopt"}
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    NAMED_TEMPLATES,
]


def model_folder(options: EngineOptions) -> Path:
    """Return a folder with the model's configs and tokenizer. Weights are fetched once the model proves supported."""
    needed = [CONFIG_FILE, "generation_config.json", MODULES_FILE, MODEL_SETTINGS_FILE, *TRANSFORMER_FILES]
    if _has_own_tokenizer(options) and not options.skip_tokenizer_init:
        needed += TOKENIZER_FILES
    return _fetch("model", options.model, options.revision, options, _small_files(options), needed)


def draft_folder(options: EngineOptions) -> Path:
    """Return a folder with a draft model's configs. Its tokenizer is only compared, so a cache may lack that."""
    return _fetch("model", options.model, options.revision, options, _small_files(options), [CONFIG_FILE])


def tokenizer_folder(options: EngineOptions, model: Path) -> Path:
    if _has_own_tokenizer(options):
        return model
    name = options.tokenizer or options.model
    return _fetch("tokenizer", name, options.tokenizer_revision, options, _small_files(options), TOKENIZER_FILES)


def fetch_weights(options: EngineOptions, folder: Path, below: str = "") -> None:
    """Download the first kind of file that the hub has: in the model's folder, or in one `below` it."""
    if Path(options.model).expanduser().is_dir():
        return
    for kind in KINDS[options.load_format]:
        fetch_files(options, folder, [str(Path(below, name)) for name in file_names(folder / below, kind)])
        if any((folder / below / name).exists() for name in file_names(folder / below, kind)):
            return


def adapter_folder(name: str, options: EngineOptions) -> Path:
    """Return a folder with an adapter's config and any chat template."""
    return _fetch("adapter", name, None, options, ADAPTER_FILES, ADAPTER_FILES)


def fetch_adapter_weights(name: str, folder: Path, options: EngineOptions) -> Path:
    """Return the first kind of file that an adapter's folder or repository has."""
    for file in (folder / each for each in ADAPTER_WEIGHTS):
        if not file.exists():
            _fetch("adapter", name, folder.name, options, wanted=[ADAPTER_CONFIG_FILE, file.name], needed=[])
        if file.is_file():
            return file
    raise StartupError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}")


def fetch_files(options: EngineOptions, folder: Path, names: list[str]) -> None:
    """Download those of these files that the model's folder lacks and the hub has."""
    missing = [name for name in names if not (folder / name).exists()]
    if missing and not Path(options.model).expanduser().is_dir():
        # A snapshot's folder is named after its commit. Asking for that gives the files of the config just read.
        # The config is cached. Naming it keeps a repository that has none of these from counting as empty.
        _fetch("model", options.model, folder.name, options, wanted=[CONFIG_FILE, *missing], needed=[])


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {file}: it does not hold a JSON object")
    return content


def read_optional_json(file: Path) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if there is no such file."""
    return read_json(file) if file.is_file() else {}


def quantization_settings(config: dict[str, Any]) -> Any:
    """Return what a config says of its quantization, under either name."""
    return next((config[key] for key in QUANTIZATION_KEYS if config.get(key)), None)


def _states_quantization(file: Path, options: EngineOptions) -> bool:
    config = read_optional_json(file) | (options.hf_overrides or {})
    return any(quantization_settings(part) for part in (config, config.get("text_config")) if isinstance(part, dict))


def _has_own_tokenizer(options: EngineOptions) -> bool:
    return options.tokenizer in (None, options.model) and options.tokenizer_revision is None


def _small_files(options: EngineOptions) -> list[str]:
    return [*SMALL_FILES, "*.py"] if options.trust_remote_code else SMALL_FILES


def _fetch(
    what: str, name: str, revision: str | None, options: EngineOptions, wanted: list[str], needed: list[str]
) -> Path:
    path = os.path.expanduser(name)  # Unlike pathlib's, these functions raise nothing for a name that cannot be a path.
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.isfile(path):
        raise StartupError(f"{what} {name!r} is a file; give the checkpoint's folder")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"cannot find {what} {name!r}: there is no such folder")
    try:
        return _download(name, revision, options, wanted, needed).resolve()
    except StartupError:
        raise
    except Exception as error:  # the hub's client and its HTTP library have many kinds
        raise StartupError(
            f"cannot find {what} {name!r}: it is not a folder, and the Hugging Face hub did not give it "
            f"({brief(error.__cause__ or error)}). Check the name; a gated or private model needs --hf-token"
        ) from None


def _download(name: str, revision: str | None, options: EngineOptions, wanted: list[str], needed: list[str]) -> Path:
    """Download the files that match `wanted`. Without the hub, a cached snapshot with those of `needed` will do."""
    from huggingface_hub import HfApi, hf_hub_url
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    api = HfApi(token=options.hf_token)
    try:
        listed = [file.rfilename for file in api.model_info(name, revision=revision).siblings or []]
        files = [file for file in listed if _matches(file, wanted) and not _matches(file, TRAINING_LOGS)]
        commit = revision
        if files and not COMMIT.fullmatch(revision or ""):
            # A mirror's listing may name another commit than its files do, and the cache goes by the files'.
            commit = api.get_hf_file_metadata(url=hf_hub_url(name, files[0], revision=revision)).commit_hash
    except Exception as error:
        return _find_cached(name, revision, options, needed, error)

    def download(file: str, revision: str | None) -> Path:
        bar = None if file.endswith(WEIGHT_SUFFIXES) else NoBar
        return Path(api.hf_hub_download(name, file, revision=revision, cache_dir=options.download_dir, tqdm_class=bar))

    if not files:
        raise FileNotFoundError("it has no config and no tokenizer")
    # `snapshot_download` needs a route that some mirrors lack, and then returns what is cached without saying so.
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        first, *_ = pool.map(functools.partial(download, revision=commit), files)
    # Asking by branch makes the cache note the commit. It comes last, so no offline start finds half a download.
    download(files[0], revision)
    return first.parents[files[0].count("/")]


def _find_cached(name: str, revision: str | None, options: EngineOptions, needed: list[str], error: Exception) -> Path:
    """Return a cached snapshot that has the `needed` files, after asking the hub has failed with `error`."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    api = HfApi(token=options.hf_token)
    snapshot = functools.partial(api.snapshot_download, name, revision=revision, cache_dir=options.download_dir)
    is_offline = isinstance(error, OfflineModeIsEnabled)
    try:
        cached = Path(str(snapshot(allow_patterns=needed, local_files_only=True)))
        if CONFIG_FILE in needed and not _states_quantization(cached / CONFIG_FILE, options):
            snapshot(allow_patterns=list(QUANTIZATION_FILES), local_files_only=True)
    except LocalEntryNotFoundError as missing:
        if not is_offline:
            raise error from None
        lack = brief(missing).partition(". ")[0]  # The rest is advice for a program that calls the client.
        raise FileNotFoundError(f"{lack}; unset HF_HUB_OFFLINE to download it") from None
    if not is_offline:
        logger.warning("the hub did not list %r (%s); using only the files downloaded before", name, brief(error))
    return cached


def _matches(file: str, patterns: list[str]) -> bool:
    """Say whether a pattern names the file. `*` matches no `/`, which leaves out folders such as `original/`."""
    return any(fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)
