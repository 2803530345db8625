"""What the ranks of one engine do together, in the middle of a step."""

from typing import Protocol

from torch import Tensor


class ProcessGroup(Protocol):
    """Ranks that all make the same calls in the same order, with contiguous tensors of the same shape."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, from the first rank to the others."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""


class NullGroup:
    """Stands in for a group's other ranks, so that one rank can be warmed up and measured alone."""

    def __init__(self, size: int) -> None:
        self._size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self._size, *x.shape).contiguous()


class ProcessGroups:
    """A rank's groups. They are replaced once it is connected, so a layer looks them up each time."""

    def __init__(self, tensor_size: int = 1) -> None:
        self.tensor_parallel: ProcessGroup = NullGroup(tensor_size)  # the ranks that share its layers
        self.previous_stage: ProcessGroup = NullGroup(2)  # its counterpart in the stage before, and itself
        self.next_stage: ProcessGroup = NullGroup(2)  # itself, and its counterpart in the stage after
