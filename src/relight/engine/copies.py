"""Copies between host and device that never make the host wait, so that it can prepare the next step meanwhile."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # in 32-bit words; Triton would compile another kernel for a pointer that is aligned otherwise


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Send arrays of one dimension in one copy: float32 as it is, and anything else as int32."""
    packed = pack(device, *arrays).to(device, non_blocking=True)
    return unpack(packed, *arrays)


def pack(device: torch.device, *arrays: NDArray[Any]) -> Tensor:
    """Host memory to copy from. Arrays of the same lengths lie at the same places, which a CUDA graph needs."""
    starts = _starts(arrays)
    # torch keeps a pinned buffer from reuse until the copy that reads it has run.
    host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    words = host.numpy()
    for start, array in zip(starts, arrays, strict=False):
        words[start : start + len(array)] = array.view(np.int32) if array.dtype == np.float32 else array
    return host


def unpack(packed: Tensor, *arrays: NDArray[Any]) -> list[Tensor]:
    parts = [packed[start : start + len(array)] for start, array in zip(_starts(arrays), arrays, strict=False)]
    return [p.view(torch.float32) if a.dtype == np.float32 else p for p, a in zip(parts, arrays, strict=True)]


def _starts(arrays: tuple[NDArray[Any], ...]) -> list[int]:
    return [0, *itertools.accumulate([-(-len(array) // ALIGNMENT) * ALIGNMENT for array in arrays])]


def download(tensor: Tensor) -> Tensor:
    """A host copy, which may be read once a `Fence` made after it has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Fence:
    """Marks the work queued on a device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @property
    def passed(self) -> bool:
        return bool(self._event and self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
