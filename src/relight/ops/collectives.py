"""The collectives that the ranks of one engine run during a step."""

from typing import Protocol

from torch import Tensor


class ProcessGroup(Protocol):
    """Ranks that all make the same calls in the same order, with contiguous tensors of the same shape."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""

    def broadcast(self, x: Tensor) -> Tensor:
        """Copy the first rank's `x` to the other ranks, in place."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every rank's `x` along a new first dimension."""


class NullGroup:
    """A group whose collectives do not communicate, so that one rank can be warmed up and measured alone."""

    def __init__(self, size: int) -> None:
        self._size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self._size, *x.shape).contiguous()


class ProcessGroups:
    """A rank's process groups. They are replaced when the ranks connect, so a layer looks them up on every call."""

    def __init__(self, tensor_size: int = 1) -> None:
        self.tensor_parallel: ProcessGroup = NullGroup(tensor_size)  # the ranks that shard this rank's layers
        self.previous_stage: ProcessGroup = NullGroup(2)  # its peer in the previous pipeline stage, then this rank
        self.next_stage: ProcessGroup = NullGroup(2)  # this rank, then its peer in the next pipeline stage
