"""Two projections of one input, which take one GEMM if the checkpoint stores them in the same format."""

from typing import NamedTuple

from torch import Tensor

from relight.models.layers.linear import ColumnParallelLinear, StoredAxes
from relight.ops import Ops


class Projection(NamedTuple):
    """Some stored matrices, as `ColumnParallelLinear` takes them."""

    matrices: StoredAxes
    stored_order: list[int] | None = None
    usually_dense: bool = False


class _Second(ColumnParallelLinear):
    """The second projection of a pair. Its stored matrices lie beside those of the first, which is its parent."""

    def stored_modules(self, path: str) -> list[str]:
        return super().stored_modules(path.rpartition(".")[0])


class PairedLinear(ColumnParallelLinear):
    """The `first` projection, with the `second` as a layer of its own until `join` is called.

    Checkpoints often leave a narrow matrix, such as a gate's, dense beside a quantized wide one.
    """

    def __init__(self, in_features: int, first: Projection, second: Projection, ops: Ops) -> None:
        super().__init__(
            in_features, first.matrices, ops, stored_order=first.stored_order, usually_dense=first.usually_dense
        )
        self.second: ColumnParallelLinear | None = _Second(
            in_features, second.matrices, ops, stored_order=second.stored_order, usually_dense=second.usually_dense
        )
        self._joined_sizes: list[int] = []

    def join(self) -> None:
        """Take over the second projection's outputs. Call it before the weights are quantized or allocated."""
        second, offset = self.second, sum(self.stored_out_features)
        assert second is not None
        if self.stored_order or second.stored_order:
            later = second.stored_order or range(sum(second.stored_out_features))
            self.stored_order = [*(self.stored_order or range(offset)), *(offset + index for index in later)]
        self.stored_names += second.stored_names
        self.stored_out_features += second.stored_out_features
        self.out_axes += second.out_axes
        self._joined_sizes = [len(self.weight), len(second.weight)]
        moved = [range(offset + kept.start, offset + kept.stop) for kept in second.kept_outputs]
        self.keep_outputs(self.kept_outputs + moved)
        self.second = None

    def both(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return this rank's outputs of the two projections, which may be views of one tensor."""
        if self.second is not None:
            narrow = self.second(x)  # Behind the wide GEMM, it would find no free SM on which to start early.
            return self(x), narrow
        first, second = self(x).split_with_sizes(self._joined_sizes, 1)
        return first, second
