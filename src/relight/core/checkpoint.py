"""Which files of a checkpoint's folder hold its weights."""

from pathlib import Path

import msgspec

from relight.core.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_file_names(folder: Path) -> list[str]:
    """The shards that the index names, if there is one. Other files may be a second copy in another layout."""
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return [SINGLE_FILE]
    try:
        return sorted(set(msgspec.json.decode(index.read_text("utf-8-sig"), type=_Index).weight_map.values()))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {index}: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in weight_file_names(folder)]
    for file in files:
        if not file.is_file():
            raise StartupError(
                f"{folder} has no {file.name}; weights must be in safetensors files "
                "(--load-format dummy runs without any)"
            )
    return files
