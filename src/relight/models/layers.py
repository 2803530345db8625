"""The layers that families are built from. A layer's attribute path is its tensors' name in the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.shard import Shard
from relight.models.linear import Linear
from relight.models.rope import Angles
from relight.ops import Ops
from relight.ops.collectives import ProcessGroups
from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import HeadNorms, NormKind, Scoring

Stream = tuple[Tensor, Tensor | None]  # between layers: the stream is the sum of these, and the next norm adds them


@dataclass(frozen=True)
class Batch:
    """One step's input."""

    tokens: Tensor  # [tokens], int32 like the next two
    positions: Tensor
    slots: Tensor  # where in the cache each token's key and value go
    layout: AttentionMetadata
    caches: list[KVCache]  # one for each of the shard's layers
    # If only each sequence's last token is wanted: where those are, and their layout as decodes. The others have
    # nothing more to give once the last layer has their keys and values.
    ends: tuple[Tensor, AttentionMetadata] | None = None
    rope_lengths: Tensor | None = None  # [tokens], if RoPE's frequencies depend on a length: the one for each token

    def narrowed(self, x: Tensor) -> Tensor:
        return x if self.ends is None else x.index_select(0, self.ends[0])


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.height = vocab_size  # of the stored table
        self.rows = range(vocab_size)  # those of it that are here
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def keep_rows(self, rows: range) -> None:
        """Before the layer has memory."""
        self.rows = rows
        self.weight = nn.Parameter(self.weight.new_empty(len(rows), self.weight.shape[1]))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class Norm(nn.Module):
    """Adds its input to the residual stream, and returns the stream normalized and as it is."""

    def __init__(self, width: int, eps: float, ops: Ops, kind: NormKind = "rms", *, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width)) if affine else None
        self.bias = nn.Parameter(torch.empty(width)) if affine and kind == "layer" else None
        self.eps = eps
        self.kind = kind
        self.ops = ops

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, residual, self.weight, self.bias, self.eps, self.kind)

    def reset(self) -> None:
        for parameter, neutral in (self.weight, 0 if self.kind == "rms_offset" else 1), (self.bias, 0):
            if parameter is not None:
                parameter.fill_(neutral)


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
        window: int = 0,
        cap: float = 0.0,
        slopes: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.layer = layer  # among the batch's caches
        self.last = layer == spec.num_layers - 1
        self.ops = ops
        self.scale = spec.head_dim**-0.5 if scale is None else scale
        self.window = window if window < spec.max_positions else 0  # one that hides nothing need not slow a kernel
        self.cap = float(cap)
        self.register_buffer("slopes", slopes)
        self.cache_scales: Tensor | None = None  # a parameter, where a checkpoint has scales for an FP8 cache

    def narrowed(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `x` that this layer's output has."""
        return batch.narrowed(x) if self.last else x

    def forward(self, qkv: Tensor, angles: Angles | None, batch: Batch, norms: HeadNorms | None = None) -> Tensor:
        cache = batch.caches[self.layer]
        heads = qkv.view(len(qkv), -1, self.head_dim)
        q = self.ops.rope_and_store(heads, angles, cache, batch.slots, norms, self.cache_scales)
        q, layout = (batch.narrowed(q), batch.ends[1]) if self.last and batch.ends else (q, batch.layout)
        scoring = Scoring(self.scale, self.window, self.cap, self.slopes, self.cache_scales)
        return self.ops.attention(q, cache, layout, scoring).flatten(1)


class CausalLM(nn.Module):
    """A family's top module. `forward` turns a `Batch` into its wanted hidden states, and `logits` scores those."""

    BASE: str  # the attribute that holds all but the head

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        self.shard = Shard(spec)
        self.groups = ProcessGroups()
        self.elsewhere: list[str] = []  # the paths of modules and parameters that are left to other ranks
        self.lm_head = Linear(spec.hidden_size, spec.vocab_size, ops)

    @property
    def embedding(self) -> Embedding:
        """The input embedding, whose weight a tied head shares."""
        raise NotImplementedError

    @property
    def layers(self) -> nn.ModuleList:
        """Each is called with a `Stream`'s two parts, its angles and the batch, and returns a `Stream`."""
        raise NotImplementedError

    def begin(self, batch: Batch) -> Stream:
        """What comes before the layers."""
        return self.embedding(batch.tokens), None

    def angles(self, batch: Batch) -> Sequence[Angles | None]:
        """Those of each layer."""
        return [None] * self.spec.num_layers

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """What comes between the layers and the head."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        shard, numbers = self.shard, self.shard.layers
        x, residual = self.begin(batch) if shard.is_first else self._receive(batch)
        for layer, angles in zip(self.layers, self.angles(batch)[numbers.start : numbers.stop], strict=True):
            x, residual = layer(x, residual, angles, batch)
        if shard.is_last:
            return self.end(x, residual)
        return self.groups.next_stage.broadcast(x if residual is None else residual.add_(x))

    def _receive(self, batch: Batch) -> Stream:
        zeros = self.embedding.weight.new_zeros(len(batch.positions), self.spec.hidden_size)
        return self.groups.previous_stage.broadcast(zeros), None

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden)
        return logits

    def rename(self, stored: str) -> str | None:
        """The model's name for a checkpoint's tensor, or None for one that follows from the config or is not used."""
        if stored.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")):
            return None
        # A checkpoint that was saved without the head names its tensors from one level down.
        children = dict(self.get_submodule(self.BASE).named_children())
        return f"{self.BASE}.{stored}" if stored.partition(".")[0] in children else stored
