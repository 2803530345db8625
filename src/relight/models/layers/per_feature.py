"""Parameters outside linear layers that tensor parallelism divides, such as one number for each head."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from relight.models.layers.axes import Axis


class PerFeatureModule(nn.Module):
    """A module whose own parameters have a row for each feature of `axes`, which lie end to end."""

    KEEPS_FLOAT32: ClassVar[bool] = False  # whether its own parameters are float32, whatever the model computes in

    def __init__(self, axes: Sequence[Axis]) -> None:
        super().__init__()
        self.axes = list(axes)
        self.num_features = sum(axis.size for axis in axes)
        self._kept = [range(self.num_features)]

    def keep_features(self, kept: list[range]) -> None:
        """Keep one range of rows for each axis. Call it before the weights are allocated."""
        self._kept = kept
        for name, blank in list(self.named_parameters(recurse=False)):
            setattr(self, name, nn.Parameter(blank.new_empty(sum(map(len, kept)), *blank.shape[1:])))

    def kept_rows(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of an undivided parameter."""
        return torch.cat([whole[kept.start : kept.stop] for kept in self._kept])

    def shape_random(self, std: float) -> None:
        """Turn dummy parameters, which were drawn around 0 with a deviation of `std`, into plausible ones."""
        raise NotImplementedError
