"""Finds the weight files in a checkpoint's folder."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from relight.core.errors import StartupError
from relight.core.model import ModelSpec

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
ANY_NAME = "*.safetensors"  # early quantizers put their settings in the name
# The files that each `--load-format` takes, the preferred first. Each may be in shards, which an index names.
KINDS = {"auto": [SAFETENSORS, PICKLE, ANY_NAME], "safetensors": [SAFETENSORS, ANY_NAME], "pt": [PICKLE]}
MTP_TENSOR = re.compile(r"(model\.)?mtp\.")  # starts the name of each tensor of an MTP head


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


def file_names(folder: Path, kind: str) -> list[str]:
    """Return the names of the weight files of one kind, such as `model.safetensors`, whether or not they exist.

    With an index, only the shards that it names count, since other files may be a second copy in another layout.
    """
    if kind == ANY_NAME:
        return sorted(file.name for file in folder.glob(kind)) or [kind]
    return sorted(set(_read_index(folder, kind).values())) or [kind]


def tensors_to_download(folder: Path, load_format: str) -> list[str]:
    """List the tensors of the preferred kind of file that are known by its index, and not yet in the folder."""
    shards = _read_index(folder, KINDS[load_format][0])
    missing = {name for name in set(shards.values()) if not (folder / name).exists()}
    return [tensor for tensor, name in shards.items() if name in missing]


def indexed_tensors(folder: Path, load_format: str) -> list[str]:
    """List all tensors that the index of the preferred kind of file names, if there is one."""
    return list(_read_index(folder, KINDS[load_format][0]))


def _read_index(folder: Path, kind: str) -> dict[str, str]:
    """Return the shard of each tensor, or nothing if files of this kind are not in shards."""
    index = folder / f"{kind}.index.json"
    return {} if (folder / kind).exists() or not index.exists() else _weight_map(index)


def _mtp_files_beside(file: Path) -> list[Path]:
    """List the files that an index names beside the one `file` of a model, and that hold its MTP head alone."""
    try:
        shards = _weight_map(file.with_name(f"{file.name}.index.json"))
    except StartupError:  # a model in one file needs no index
        return []
    others = {shard for tensor, shard in shards.items() if not MTP_TENSOR.match(tensor)}
    names = set(shards.values()) - others if others == {file.name} else set()
    return [file.parent / name for name in sorted(names) if (file.parent / name).is_file()]


def _weight_map(index: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode(index.read_text("utf-8-sig"), type=_Index).weight_map
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {index}: {error}") from None


def weight_folders(spec: ModelSpec) -> list[str]:
    """Name the folders that have a model's weight files, relative to its own."""
    layers = spec.pooler.layers if spec.pooler else ()
    return ["", *(layer.folder for layer in layers if layer.folder)]


def model_files(spec: ModelSpec, load_format: str) -> list[Path]:
    """Return a model's own weight files, and then those that its pooling head's layers have in folders below."""
    return [file for below in weight_folders(spec) for file in weight_files(Path(spec.folder, below), load_format)]


def weight_files(folder: Path, load_format: str) -> list[Path]:
    """Return the weight files of the most preferred kind that the folder has, and raise if some of them are missing.

    An index with none of its shards does not count, since it is downloaded along with the configs.
    """
    sought = []
    for kind in KINDS[load_format]:
        names = file_names(folder, kind)
        missing = [name for name in names if not (folder / name).is_file()]
        if not missing:
            files = [folder / name for name in names]
            return files + _mtp_files_beside(files[0]) if names == [kind] else files
        if len(missing) < len(names):
            raise StartupError(f"{folder} has no {missing[0]}, which its index names; download it again")
        if kind != ANY_NAME:
            sought.append(missing[0])
    raise StartupError(f"{folder} has no {' or '.join(sought)} (--load-format dummy runs without weights)")
