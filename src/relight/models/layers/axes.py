"""The dimensions along which tensor parallelism divides a layer. A linear layer declares its own with these."""

import abc
import itertools

from relight.core.errors import StartupError
from relight.core.model import LayerSpec
from relight.core.quantization import MIN_GROUP
from relight.core.shard import Shard
from relight.ops.weights import PANEL

MAX_EXCESS = 1 / 16  # by which the widest part may exceed the mean, for the sake of whole quantization groups


class Axis(abc.ABC):
    """`size` features, of which each rank keeps one range."""

    size: int

    @abc.abstractmethod
    def kept(self, shard: Shard) -> range:
        """Return the features that the shard's rank keeps."""


class Heads(Axis):
    """The query heads of `layer`, with `width` features each. By default that is the head size."""

    def __init__(self, layer: LayerSpec, width: int | None = None) -> None:
        self._layer = layer
        self._width = width or layer.head_dim
        self.size = layer.num_heads * self._width

    def kept(self, shard: Shard) -> range:
        heads = shard.heads(self._layer)
        return range(heads.start * self._width, heads.stop * self._width)


class KVHeads(Axis):
    """The KV heads of `layer`, with `width` features each. Several ranks may keep the same ones."""

    def __init__(self, layer: LayerSpec, width: int | None = None) -> None:
        self._layer = layer
        self._width = width or layer.cache.head_dim
        self.size = layer.cache.kv_heads * self._width

    def kept(self, shard: Shard) -> range:
        heads = shard.kv_heads(self._layer)
        return range(heads.start * self._width, heads.stop * self._width)


class Undivided(Axis):
    """Features of which every rank keeps all."""

    def __init__(self, size: int) -> None:
        self.size = size

    def kept(self, shard: Shard) -> range:
        return range(self.size)


class Intermediate(Axis):
    """The intermediate features of one MLP, which may come in any order.

    The column-parallel layers that make them and the one row-parallel layer that takes them share this very object.
    By that the loader knows whose outputs to reorder for a matrix with act-order.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def kept(self, shard: Shard) -> range:
        return partition(self.size, shard.tensor_size)[shard.tensor_rank]


def partition(size: int, count: int) -> list[range]:
    """Divide `size` features into `count` nearly equal ranges that start at multiples of a high power of two.

    Quantization groups and the kernels' blocks start at such multiples too. Each range starts at a multiple of
    `MIN_GROUP`, or lies between two.
    """
    for step in (PANEL >> shift for shift in range(PANEL.bit_length())):
        each, rest = divmod(-(-size // step), count)
        widest = (each + bool(rest)) * step
        if each and (step <= MIN_GROUP or widest <= size / count * (1 + MAX_EXCESS)):
            bounds = (min((rank * each + min(rank, rest)) * step, size) for rank in range(count + 1))
            return list(itertools.starmap(range, itertools.pairwise(bounds)))
    raise StartupError(f"tensor_parallel_size {count} exceeds the width of this model's MLP, {size}; lower it")
