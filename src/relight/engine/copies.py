"""Copies between host and device that never make the host wait, so that it can prepare the next step meanwhile."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # in 32-bit words; Triton would compile another kernel for a pointer that is aligned otherwise


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Copy one-dimensional arrays to the device in one transfer: float32 as it is, and anything else as int32."""
    packed = pack(device, *arrays).to(device, non_blocking=True)
    return unpack(packed, *arrays)


def upload_int64(device: torch.device, *arrays: NDArray[np.int64]) -> list[Tensor]:
    return [each.view(torch.int64) for each in upload(device, *(array.view(np.int32) for array in arrays))]


def upload_bytes(device: torch.device, content: bytes) -> Tensor:
    host = torch.empty(len(content), dtype=torch.uint8, pin_memory=device.type == "cuda")
    host.numpy()[:] = np.frombuffer(content, np.uint8)
    return host.to(device, non_blocking=True)


def pack(device: torch.device, *arrays: NDArray[Any]) -> Tensor:
    """Pack arrays into one int32 host tensor, from which `device` can copy.

    Arrays of the same lengths always lie at the same offsets, which a CUDA graph needs.
    """
    starts = word_offsets(arrays)
    # torch keeps a pinned buffer from reuse until the copy that reads it has run.
    host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    words = host.numpy()
    for start, array in zip(starts, arrays, strict=False):
        words[start : start + len(array)] = array.view(np.int32) if array.dtype == np.float32 else array
    return host


def unpack(packed: Tensor, *arrays: NDArray[Any]) -> list[Tensor]:
    """Return a view of `packed` for each of the arrays that `pack` was given."""
    views = []
    for start, array in zip(word_offsets(arrays), arrays, strict=False):
        words = packed[start : start + len(array)]
        views.append(words.view(torch.float32) if array.dtype == np.float32 else words)
    return views


def word_offsets(arrays: Sequence[NDArray[Any]]) -> list[int]:
    """Return each array's offset in what `pack` makes of them, followed by the total length."""
    padded_lengths = [(len(array) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for array in arrays]
    return [0, *itertools.accumulate(padded_lengths)]


def download(tensor: Tensor) -> Tensor:
    """Start copying a tensor to the host. Read the copy only after waiting for a `Fence` that was made later."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Fence:
    """Marks the work queued on a device so far, as a CUDA event. On the CPU there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @property
    def passed(self) -> bool:
        """Say whether the GPU has finished the marked work. On the CPU this is always False."""
        return bool(self._event and self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
