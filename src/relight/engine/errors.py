"""The errors that an engine tells apart."""

import torch

CPU_OUT_OF_MEMORY_SIGNS = "DefaultCPUAllocator", "bad_alloc"  # on the CPU, torch raises a plain RuntimeError


class StepTooLargeError(Exception):
    """One of several ranks ran out of memory. The others are in the middle of that step, so it cannot be undone."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"the engine ran out of memory in a step of {tokens} tokens")
        self.tokens = tokens


class PeerLostError(Exception):
    """A collective failed, most likely because of what happened to another rank."""


def is_out_of_memory(error: Exception) -> bool:
    """Say whether an error is a failed allocation, on the GPU or on the host."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(sign in str(error) for sign in CPU_OUT_OF_MEMORY_SIGNS)
