"""A checkpoint's tensors, under the model's names. Each is handed out once, and only in the shape that is asked for."""

import copy
import functools
import itertools
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from relight.core.errors import StartupError, brief

FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64


class _Entry(NamedTuple):
    name: str  # in the file
    file: Path
    read: Callable[[], object]


class Stored:
    """The tensors of `files`, under the names that `rename` gives them. Those for which it gives None are left out.

    `sources` has the path to open for a file, where that is not the file's own. A tensor of a file in a folder below
    the first file's is called "folder/name".
    """

    def __init__(
        self, files: list[Path], rename: Callable[[str], str | None], sources: Mapping[Path, str] | None = None
    ) -> None:
        self._folder = files[0].parent
        self._entries: dict[str, _Entry] = {}
        self._places: dict[str, str] = {}  # outlive the entries, for errors about a tensor's values
        for file in files:
            below = f"{file.parent.name}/" if file.parent.parent == self._folder else ""
            for entry in _entries(file, sources[file] if sources else str(file)):
                name = rename(below + entry.name)
                if name is not None:
                    self._add(name, entry)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def spelling(self, name: str) -> str:
        """Return the checkpoint's own name for a tensor."""
        return self._entries[name].name

    def peek(self, name: str) -> object:
        """Return what is stored under `name`, unchecked. It can still be taken afterwards."""
        entry = self._entries[name]
        content = entry.read()
        self._entries[name] = entry._replace(read=lambda: content)
        return content

    def shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a tensor without taking it. Anything else has that of a scalar, and `take` refuses it."""
        content = self.peek(name)
        return tuple(content.shape) if isinstance(content, Tensor) else ()

    def take(self, name: str, *shapes: Sequence[int], types: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """Hand out a tensor, which must have one of `shapes` and one of `types`."""
        if name not in self:
            module = name.rpartition(".")[0]
            others = [other.removeprefix(module) for other in self._entries if other.rpartition(".")[0] == module]
            self._mismatch(f"lacks {name}" + (f", and has {', '.join(sorted(others))} there" if others else ""))
        tensor = self._entries.pop(name).read()
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            self.refuse(name, "is not a plain tensor")
        if tensor.dtype not in types:
            self.refuse(name, f"is stored as {tensor.dtype}, but the config implies {types[0]}")
        if list(tensor.shape) not in map(list, shapes):
            self.refuse(name, f"has shape {list(tensor.shape)}, but the config implies {list(shapes[0])}")
        return tensor.detach()

    def leave(self, paths: list[str]) -> None:
        """Forget the tensors at or below `paths`, which are for another rank to take or refuse."""
        starts = tuple(f"{path}." for path in paths)
        self._entries = {name: entry for name, entry in self._entries.items() if not f"{name}.".startswith(starts)}

    def unstack(
        self, name: str, parts: list[str], *, dims: int = 3, transposed: bool = False, interleaved: bool = False
    ) -> None:
        """Replace a tensor of [experts, out_features, ...] in `dims` dimensions by equal ones, named by `parts`.

        A `transposed` tensor has the output features last. In an `interleaved` one, those of two parts alternate.
        """
        entry = self._entries.pop(name)
        whole = entry.read()
        problem = f"is not a stack of {len(parts)} {'vectors' if dims == 2 else 'matrices'}, as the config implies"
        if not isinstance(whole, Tensor) or whole.dim() != dims or not whole.numel():
            self.refuse(name, problem)
        stack = whole.mT if transposed else whole
        per_expert, rest = divmod(len(parts), len(stack))
        if rest or stack.shape[1] % per_expert:
            self.refuse(name, problem)
        split = (
            stack.unflatten(1, (-1, per_expert)).movedim(2, 1) if interleaved else stack.unflatten(1, (per_expert, -1))
        )
        for part, matrix in zip(parts, itertools.chain.from_iterable(split), strict=True):
            self._add(part, _Entry(f"a part of {entry.name}", entry.file, matrix.detach))

    def repeat(self, name: str, parts: list[str]) -> None:
        """Replace a tensor by one for each of the names in `parts`, all with its content."""
        entry = self._entries.pop(name)
        content = entry.read()
        for part in parts:
            self._add(part, entry._replace(read=lambda: content))

    def copy(self, name: str, other: str) -> None:
        """Offer a tensor under the name `other` too."""
        self.peek(name)
        self._add(other, self._entries[name])

    def offer(self, name: str, tensor: Tensor) -> None:
        """Add a tensor that was computed from stored ones."""
        self._add(name, _Entry(name, self._folder, lambda: tensor))

    def lend(self, modules: list[str]) -> Self:
        """Return a second set of the tensors of `modules`, whose taking leaves them in this one."""
        names = [name for name in self._entries if name.rpartition(".")[0] in modules]
        for name in names:
            self.peek(name)
        lent = copy.copy(self)
        lent._entries = {name: self._entries[name] for name in names}
        return lent

    def refuse(self, name: str, problem: str) -> NoReturn:
        """Stop the start with an error that names the tensor, its file and the `problem`."""
        raise StartupError(f"{self._places[name]} {problem}")

    def check_all_taken(self) -> None:
        names = sorted(entry.name for entry in self._entries.values())
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            self._mismatch(f"has unknown tensors: {', '.join(names[:3])}{more}")

    def _add(self, name: str, entry: _Entry) -> None:
        place = f"{entry.name} in {entry.file}"
        if name in self._places:
            self.refuse(name, f"is stored twice: also as {place}")
        self._entries[name], self._places[name] = entry, place

    def _mismatch(self, problem: str) -> NoReturn:
        raise StartupError(f"the checkpoint in {self._folder} does not match its config: it {problem}")


def tensor_names(file: Path) -> list[str]:
    return [entry.name for entry in _entries(file, str(file))]


def _entries(file: Path, source: str) -> Iterator[_Entry]:
    return _safetensors(file, source) if file.suffix == ".safetensors" else _pickled(file, source)


def _safetensors(file: Path, source: str) -> Iterator[_Entry]:
    """List the tensors of a safetensors file, which stays mapped until the last one is taken."""
    try:
        opened = safe_open(source, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {file} ({brief(error)}); download it again") from None
    return (_Entry(name, file, functools.partial(opened.get_tensor, name)) for name in opened.keys())  # noqa: SIM118


def _pickled(file: Path, source: str) -> Iterator[_Entry]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about old protocols and storage classes
            content = torch.load(source, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except pickle.UnpicklingError:  # torch's own message advises turning the protection off
        raise StartupError(
            f"cannot read {file}: it is damaged, or it holds more than tensors and loading it could run code; "
            "download it again, or use a checkpoint in safetensors"
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise StartupError(f"cannot read {file} ({brief(error)}); download it again") from None
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {file}: it holds a {type(content).__name__}, not tensors by name")
    return (_Entry(str(name), file, functools.partial(content.pop, name)) for name in content)
