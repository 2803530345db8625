"""Attention over the paged KV cache."""

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import ModelInput
from relight.models.layers.rope import Angles
from relight.ops import Ops
from relight.ops.settings import HeadNorms, Scoring


class PagedAttention(nn.Module):
    """From one layer's projected queries, keys and values to its attention output, by way of the cache.

    The last layer's output is narrowed, and its caller narrows the residual stream to match.
    """

    slopes: Tensor | None

    def __init__(
        self,
        spec: ModelSpec,
        layer: int,
        ops: Ops,
        *,
        scale: float | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec.layers[layer]
        self.head_dim = self.spec.head_dim
        self.layer = layer  # in the whole model
        self.last = layer == spec.num_layers - 1
        self.ops = ops
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.window = self.spec.cache.window
        self.cap = float(cap)
        self.register_buffer("slopes", slopes)
        self.cache_scales: Tensor | None = None  # a parameter, where a checkpoint has scales for an FP8 cache

    def narrowed(self, x: Tensor, batch: ModelInput) -> Tensor:
        """The rows of `x` that this layer's output has."""
        return x.index_select(0, batch.wanted_rows) if self.last and batch.wanted_rows is not None else x

    def forward(self, qkv: Tensor, angles: Angles | None, batch: ModelInput, norms: HeadNorms | None = None) -> Tensor:
        own = batch.attention[self.layer]
        kv_width = own.cache.keys.shape[1] * self.head_dim
        q, k, v = qkv.split_with_sizes([qkv.shape[1] - 2 * kv_width, kv_width, kv_width], 1)
        q = self.ops.rope_and_store(q, k, v, angles, own.cache, own.slots, norms, self.cache_scales)
        metadata = own.metadata
        if self.last and batch.wanted_rows is not None:
            assert own.wanted_metadata is not None, "wanted_rows needs the last layer's wanted_metadata"
            q, metadata = self.narrowed(q, batch), own.wanted_metadata
        scoring = Scoring(self.scale, self.window, self.cap, self.slopes, self.cache_scales)
        return self.ops.attention(q, own.cache, metadata, scoring).flatten(1)
