"""What the ranks of one engine do together, in the middle of a step."""

from typing import Protocol

from torch import Tensor


class Group(Protocol):
    """Ranks that all make the same calls in the same order, with contiguous tensors of the same shape."""

    def sum(self, x: Tensor) -> Tensor:
        """In place."""

    def share(self, x: Tensor) -> Tensor:
        """In place, from the first rank to the others."""

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""


class Absent:
    """Stands in for a group's other ranks, so that one rank can be warmed up and measured alone."""

    def __init__(self, size: int) -> None:
        self._size = size

    def sum(self, x: Tensor) -> Tensor:
        return x

    def share(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x.expand(self._size, *x.shape).contiguous()


class Peers:
    """A rank's groups. They are replaced once it is connected, so a layer looks them up each time."""

    def __init__(self, tensor_size: int = 1) -> None:
        self.stage: Group = Absent(tensor_size)  # the ranks that share its layers
        self.before: Group = Absent(2)  # its counterpart in the stage before, and itself
        self.after: Group = Absent(2)  # itself, and its counterpart in the stage after
