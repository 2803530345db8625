"""The errors that an engine tells apart."""

import torch


class StepTooLargeError(Exception):
    """One of several ranks ran out of memory. The others are in the middle of that step, so it cannot be undone."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"the engine ran out of memory in a step of {tokens} tokens")
        self.tokens = tokens


class PeerLostError(Exception):
    """A collective failed, most likely because of what happened to another rank."""


def is_out_of_memory(error: Exception) -> bool:
    on_cpu = "DefaultCPUAllocator", "bad_alloc"  # where torch raises a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in on_cpu)
