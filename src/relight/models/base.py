"""What every family is to the engine: `CausalLM`, with the input and the output of its forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.shard import Shard
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import Linear
from relight.models.layers.rope import Angles
from relight.ops import Ops
from relight.ops.collectives import ProcessGroups
from relight.ops.layout import AttentionMetadata, KVCache

Stream = tuple[Tensor, Tensor | None]  # between layers: the stream is the sum of these, and the next norm adds them


@dataclass(frozen=True, slots=True)
class AttentionInput:
    """What one attention layer needs of a step. Several layers may share their slots and metadata."""

    cache: KVCache
    slots: Tensor  # [tokens], int32: where in the cache each token's key and value go
    metadata: AttentionMetadata
    wanted_metadata: AttentionMetadata | None = None  # the `wanted_rows` as decodes; only the last layer reads it


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInput:
    """One step's tokens, with the sequences end to end."""

    tokens: Tensor  # [tokens], int32
    positions: Tensor  # [tokens], int32
    attention: Mapping[int, AttentionInput]  # for the shard's layers, by their numbers in the whole model
    # If only each sequence's last token is wanted: where those are. The other tokens have nothing more to give once
    # the last layer has their keys and values.
    wanted_rows: Tensor | None = None
    rope_lengths: Tensor | None = None  # [tokens], if RoPE's frequencies depend on a length: the one for each token


@dataclass(frozen=True, slots=True)
class ModelOutput:
    # [wanted rows, output_size], which `logits` takes. A stage before the last has the stream that it passed on.
    hidden_states: Tensor


class CausalLM(nn.Module):
    """A family's top module. `forward` computes a step's wanted hidden states, and `logits` scores those."""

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
    def dtype(self) -> torch.dtype:
        """The type of the hidden states."""
        return self.embedding.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def output_size(self) -> int:
        """The width of the hidden states that `logits` takes."""
        return self.lm_head.in_features

    @property
    def embedding(self) -> Embedding:
        """The input embedding, whose weight a tied head shares."""
        raise NotImplementedError

    @property
    def layers(self) -> nn.ModuleList:
        """Each is called with a `Stream`'s two parts, its angles and the batch, and returns a `Stream`."""
        raise NotImplementedError

    def begin(self, batch: ModelInput) -> Stream:
        """What comes before the layers."""
        return self.embedding(batch.tokens), None

    def angles(self, batch: ModelInput) -> Sequence[Angles | None]:
        """Those of each layer."""
        return [None] * self.spec.num_layers

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """What comes between the layers and the head."""
        raise NotImplementedError

    def forward(self, batch: ModelInput) -> ModelOutput:
        shard, numbers = self.shard, self.shard.layers
        x, residual = self.begin(batch) if shard.is_first else self._receive(batch)
        for layer, angles in zip(self.layers, self.angles(batch)[numbers.start : numbers.stop], strict=True):
            x, residual = layer(x, residual, angles, batch)
        if shard.is_last:
            return ModelOutput(self.end(x, residual))
        return ModelOutput(self.groups.next_stage.broadcast(x if residual is None else residual.add_(x)))

    def _receive(self, batch: ModelInput) -> Stream:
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
