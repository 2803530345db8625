"""Attention over the paged KV cache, and the projections around it."""

from torch import Tensor, nn

from relight.core.model import LayerSpec, ModelSpec, Paged
from relight.models.base import AttentionInput, LayerContext
from relight.models.layers.axes import Axis, Heads, KVHeads
from relight.models.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAxes
from relight.models.layers.norm import Norm
from relight.ops import Ops
from relight.ops.image_attention import attend_within_images
from relight.ops.settings import HeadNorms, NormKind, Scoring


class PagedAttention(nn.Module):
    """Computes one layer's attention from its projected queries, keys and values, by way of the cache.

    `scale` multiplies the scores, `cap` is their soft cap, and `slopes`, [heads], are ALiBi's. If
    `norms_values`, the values get the queries' and keys' norm too, without a weight.
    """

    slopes: Tensor | None

    def __init__(
        self,
        spec: LayerSpec,
        ops: Ops,
        *,
        scale: float | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
        norms_values: bool = False,
    ) -> None:
        super().__init__()
        assert isinstance(spec.cache, Paged)
        self.spec = spec
        self.window = spec.cache.window
        self._masking = spec.hides_first_key, spec.bidirectional_tokens
        self.ops = ops
        self.scale = spec.head_dim**-0.5 if scale is None else scale
        self.cap = float(cap)
        self.norms_values = norms_values
        if slopes is None:
            self.slopes = None  # every step reads it, and a plain attribute is faster to read than a buffer
        else:
            self.register_buffer("slopes", slopes)
        self.cache_scales: Tensor | None = None  # a parameter, where a checkpoint has scales for an FP8 cache

    def keep_heads(self, heads: range) -> None:
        """Keep what belongs to these query heads alone."""
        if self.slopes is not None:
            self.slopes = self.slopes[heads.start : heads.stop].clone()

    def forward(
        self,
        q: Tensor,  # [tokens, heads * head_dim]
        k: Tensor | None,  # [tokens, kv_heads * head_dim]; None in a later layer that reads this one's cache
        v: Tensor | None,  # [tokens, kv_heads * head_dim]
        context: LayerContext,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        sinks: Tensor | None = None,  # [heads], float32
    ) -> Tensor:
        """Return [wanted rows, heads * head_dim]. One kernel applies the heads' norms and RoPE, and stores k and v."""
        step, cache_scales = context.attention, self.cache_scales
        assert isinstance(step, AttentionInput)
        norms = _fuse(q_norm, q_norm if k is None else k_norm, self.norms_values)
        q = self.ops.rope_and_store(q, k, v, context.angles, step.cache, step.slots, norms, cache_scales)
        metadata = step.metadata
        if context.row_filter:
            assert step.wanted_metadata is not None, "wanted_rows needs the last layer's wanted_metadata"
            q, metadata = context.row_filter.select(q), step.wanted_metadata
            context.row_filter.start()
        scoring = Scoring(self.scale, self.window, self.cap, self.slopes, cache_scales, sinks, *self._masking)
        out = self.ops.attention(q, step.cache, metadata, scoring)
        if step.image_runs:
            attend_within_images(out, q, step.cache, metadata.block_table, step.image_runs, scoring)
        return out.flatten(1)

    def store(self, k: Tensor, v: Tensor, context: LayerContext, k_norm: Norm | None = None) -> None:
        """Write keys and values to the cache as `forward` does, for tokens that have no queries."""
        step, norms = context.attention, _fuse(k_norm, k_norm, self.norms_values)
        assert isinstance(step, AttentionInput)
        self.ops.rope_and_store(k[:, :0], k, v, context.angles, step.cache, step.slots, norms, self.cache_scales)


def _fuse(q_norm: Norm | None, k_norm: Norm | None, values: bool) -> HeadNorms | None:
    """Describe the two norms as `rope_and_store` takes them."""
    if q_norm is None and k_norm is None:
        return None
    if q_norm and k_norm and q_norm.kind == k_norm.kind != "layer" and q_norm.eps == k_norm.eps:
        q_weight, k_weight = q_norm.weight, k_norm.weight
        if q_weight is not None and k_weight is not None:
            return HeadNorms(q_weight, k_weight, q_norm.eps, q_norm.kind, values)
    raise ValueError("q_norm and k_norm must both be RMS norms with weights, of one kind and with one eps")


def qkv_axes(layer: LayerSpec) -> dict[str, Axis]:
    """Return the axes of a fused projection of queries, keys and values, by the usual names of the three matrices."""
    return {"q_proj": Heads(layer), "k_proj": KVHeads(layer), "v_proj": KVHeads(layer)}


def grouped_qkv_order(layer: LayerSpec) -> list[int] | None:
    """Return the `stored_order` of a matrix in which each KV head's queries, key and value lie together."""
    groups, group_size = layer.cache.kv_heads, layer.num_heads // layer.cache.kv_heads
    if groups == 1:
        return None
    queries, keys, values = range(group_size), [group_size], [group_size + 1]
    starts = range(0, groups * (group_size + 2), group_size + 2)
    heads = [start + offset for offsets in (queries, keys, values) for start in starts for offset in offsets]
    return [head * layer.head_dim + dim for head in heads for dim in range(layer.head_dim)]


class SelfAttention(nn.Module):
    """The attention of layer `number` with its projections, under Llama's names.

    If `stored_fused`, the checkpoint has the queries', keys' and values' matrices as one. `head_norm` is the kind of
    norm, if any, on each head's query and key.
    """

    def __init__(
        self,
        spec: ModelSpec,
        number: int,
        ops: Ops,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        stored_fused: bool = False,
        head_norm: NormKind | None = None,
        scale: float | None = None,
        cap: float = 0.0,
    ) -> None:
        super().__init__()
        layer = spec.layers[number]
        parts = qkv_axes(layer)
        out_features = list(parts.values()) if stored_fused else parts
        self.qkv_proj = ColumnParallelLinear(spec.hidden_size, out_features, ops, bias=qkv_bias)
        self.attn = PagedAttention(layer, ops, scale=scale, cap=cap)
        self.o_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=out_bias)
        self.q_norm = Norm(layer.head_dim, spec.config["rms_norm_eps"], ops, head_norm) if head_norm else None
        self.k_norm = Norm(layer.head_dim, spec.config["rms_norm_eps"], ops, head_norm) if head_norm else None

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, k, v = self.qkv_proj.parts(x)
        out: Tensor = self.o_proj(self.attn(q, k, v, context, self.q_norm, self.k_norm))
        return out


class GatedAttention(nn.Module):
    """The attention of layer `number`, whose output is multiplied by the sigmoid of a gate.

    The checkpoint's `q_proj` has each head's query and then its gate. `head_norm` is the kind of norm on each head's
    query and key.
    """

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, bias: bool, head_norm: NormKind) -> None:
        super().__init__()
        layer = spec.layers[number]
        parts: StoredAxes = {**qkv_axes(layer), "q_proj": [Heads(layer), Heads(layer)]}
        self.qkv_proj = ColumnParallelLinear(spec.hidden_size, parts, ops, bias=bias, stored_order=_gated_order(layer))
        self.attn = PagedAttention(layer, ops)
        self.output_gate = nn.Identity()  # a module, so that it gets only the wanted rows
        self.o_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=bias)
        self.q_norm = Norm(layer.head_dim, spec.config["rms_norm_eps"], ops, head_norm)
        self.k_norm = Norm(layer.head_dim, spec.config["rms_norm_eps"], ops, head_norm)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, gate, k, v = self.qkv_proj.parts(x)
        attended = self.attn(q, k, v, context, self.q_norm, self.k_norm)
        out: Tensor = self.o_proj(self.attn.ops.sigmoid_gate(attended, self.output_gate(gate), None))
        return out


def _gated_order(layer: LayerSpec) -> list[int]:
    """Return the `stored_order` that gives all queries, all gates, the keys and the values."""
    end = 2 * layer.num_heads
    heads = [*range(0, end, 2), *range(1, end, 2), *range(end, end + 2 * layer.cache.kv_heads)]
    return [head * layer.head_dim + dim for head in heads for dim in range(layer.head_dim)]
