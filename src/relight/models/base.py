"""What every family is to the engine: `CausalLM`, with the input and the output of its forward pass."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.shard import Shard
from relight.models.config.family import FamilyConfig
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ParallelLMHead
from relight.models.layers.rope import LayerRotaries
from relight.models.pooler import Pooler
from relight.models.vision.base import Tower
from relight.models.wanted_rows import RowFilter
from relight.ops import Ops
from relight.ops.collectives import ProcessGroups
from relight.ops.layout import AttentionMetadata, ImageRun, KVCache, StateCache, StateMetadata
from relight.ops.settings import Angles

# The residual stream between layers, as a layer's output and the residual. The next norm adds the two up.
Stream = tuple[Tensor, Tensor | None]


@dataclass(frozen=True, slots=True)
class AttentionInput:
    """What one attention layer needs of a step. Several layers may share their slots and metadata."""

    cache: KVCache
    slots: Tensor  # [tokens], int32: where in the cache each token's key and value go
    metadata: AttentionMetadata
    wanted_metadata: AttentionMetadata | None = None  # the `wanted_rows` as decodes; only the last layer reads it
    image_runs: Sequence[ImageRun] = ()  # in a layer where an image's tokens see each other in both directions


@dataclass(frozen=True, slots=True)
class RecurrentInput:
    """What one recurrent layer needs of a step. Several layers may share their metadata."""

    cache: StateCache
    metadata: StateMetadata


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """What the attention of every layer of an encoder needs of a step."""

    plan: Tensor  # from `plan_encoder_attention`


LayerInput = AttentionInput | RecurrentInput | EncoderInput


@dataclass(frozen=True, slots=True)
class ImageInput:
    """The tokens of a step that belong to images. A step that has any wants every token's row."""

    rows: Tensor  # [image tokens], int64: where they are in the step
    # Each [image tokens, hidden_size]: their embeddings, and then what is added after each of the first layers. A
    # pipeline's stage that needs none of these has none.
    features: Sequence[Tensor]
    # With M-RoPE, [tokens, rotated width / 2]: what each frequency adds to a token's position. For text that is 0.
    rope_offsets: Tensor | None

    def merge(self, embeddings: Tensor) -> Tensor:
        """Replace the image tokens' rows of `embeddings` in place."""
        return embeddings.index_copy_(0, self.rows, self.features[0]) if self.features else embeddings


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInput:
    """One step's tokens, with the sequences end to end."""

    tokens: Tensor  # [tokens], int32
    positions: Tensor  # [tokens], int32; with M-RoPE, an image takes fewer positions than it has tokens
    attention: Mapping[int, LayerInput]  # for the shard's layers that keep a state, by number
    # If only each sequence's last token is wanted: where those are, ascending. The others have nothing more to give
    # once the last layer has their keys and values.
    wanted_rows: Tensor | None = None
    rope_lengths: Tensor | None = None  # [tokens], if RoPE's frequencies depend on a length: the one for each token
    inner_layers: Sequence[int] = ()  # the layers, by number, whose hidden states are wanted too
    hidden_states: Tensor | None = None  # [tokens, features]: for a draft head, what goes with each token
    images: ImageInput | None = None
    lora_plans: Mapping[int, Tensor] | None = None  # if any token takes an adapter; see `LoRASlots.applied`
    token_types: Tensor | None = None  # [tokens], int32, for an encoder: 1 in the second text of a pair


@dataclass(frozen=True, slots=True)
class ModelOutput:
    # [wanted rows, output_size], which `logits` takes. A stage before the last has the stream that it passed on.
    hidden_states: Tensor
    # For each of `inner_layers`, the residual stream after that layer: [tokens, hidden_size], with every token's row.
    inner_states: Mapping[int, Tensor] = field(default_factory=dict)
    # From a draft head that takes a pass for each draft: the next pass's `ModelInput.hidden_states`.
    carried_states: Tensor | None = None


class LayerContext(NamedTuple):
    """One layer's part of a forward pass. A family hands it on to its attention, and need not look inside."""

    attention: LayerInput
    angles: Angles | None
    row_filter: RowFilter | None = None  # for the last layer, when only some rows are wanted
    embedding: Tensor | None = None  # [tokens, the layer's `embedding_size`]


class CausalLM(nn.Module):
    """A family's top module. `forward` computes a step's wanted hidden states, and `logits` scores those."""

    CONFIG: ClassVar[type[FamilyConfig]] = FamilyConfig  # reads the family's config, in the front
    BASE: ClassVar[str]  # the attribute that holds all but the head
    TOWER: ClassVar[type[Tower] | None] = None  # if the family sees
    # The linear layers of its sequence classifier, by their stored names. Each but the last is followed by tanh.
    CLASSIFIER: ClassVar[tuple[str, ...]] = ("score",)

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        self.output_size = spec.output_size
        self.shard = Shard(spec)
        self.groups = ProcessGroups()
        self.elsewhere: list[str] = []  # the paths of modules and parameters that are left to other ranks
        self.lm_head = ParallelLMHead(self.output_size, spec.vocab_size, ops)
        self.rotaries = LayerRotaries(spec.layers)
        self.tower: Tower | None = None  # if it is served with one, and this rank's layers need it
        self.pooler: Pooler | None = None  # in a pooling model's last stage

    def set_pooler(self, pooler: Pooler) -> None:
        """Put a pooling head in place of the language model's. Call it before the weights are allocated."""
        self.pooler = pooler
        self.register_module("lm_head", None)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the hidden states."""
        return self.embedding.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def embedding(self) -> Embedding:
        """The input embedding, whose weight a tied head shares."""
        raise NotImplementedError

    @property
    def layers(self) -> nn.ModuleList:
        """The decoder layers. Each takes the two parts of a `Stream` and a `LayerContext`, and returns a `Stream`."""
        raise NotImplementedError

    def first_stage_modules(self) -> list[nn.Module]:
        """List the modules besides `embedding` that only `embed` uses, so that later pipeline stages drop them."""
        return []

    def last_stage_modules(self) -> list[nn.Module]:
        """List the modules that only `finalize` uses, so that earlier pipeline stages drop them."""
        return []

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Look `tokens` up in the embedding, at the scale at which the layers take them."""
        x: Tensor = self.embedding(tokens)
        return x

    def embed(self, inputs: ModelInput) -> Stream:
        """Compute the stream that enters the first layer."""
        return self.embed_tokens(inputs.tokens), None

    def embed_for_layers(self, inputs: ModelInput, x: Tensor) -> Mapping[int, Tensor]:
        """Compute the input of each layer that has an `embedding_size`, by its number. `x` is from `embed`."""
        return {}

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Turn the stream that leaves the last layer into the hidden states that the head takes."""
        raise NotImplementedError

    def forward(self, inputs: ModelInput) -> ModelOutput:
        """Run this rank's layers. A pipeline's stage receives the stream from the one before, and passes it on."""
        shard, wanted_rows = self.shard, inputs.wanted_rows
        drops_rows = shard.is_last and wanted_rows is not None and len(wanted_rows) < len(inputs.positions)
        filtered_layer = shard.layers[-1] if drops_rows else None
        self._check_inner_layers(inputs.inner_layers, filtered_layer)
        x, residual = self.embed(inputs) if shard.is_first else self._receive(len(inputs.positions))
        images, angles = inputs.images, self.angles(inputs)
        if images and shard.is_first:
            x = images.merge(x)
        embeddings, inner_states = self.embed_for_layers(inputs, x), {}
        for number, layer in zip(shard.layers, self.layers, strict=True):
            source = self.spec.layers[number].kv_source
            attention = inputs.attention[number if source is None else source]
            context = LayerContext(attention, angles[number], None, embeddings.get(number))
            if number == filtered_layer and wanted_rows is not None:
                with RowFilter(self._last_layer_modules, wanted_rows, len(x)) as rows:
                    x, residual = layer(x, residual, context._replace(row_filter=rows))
                x, residual = rows.select(x), rows.select(residual)
            else:
                x, residual = layer(x, residual, context)
            if images and number + 1 < len(images.features):
                (x if residual is None else residual).index_add_(0, images.rows, images.features[number + 1])
            if number in inputs.inner_layers:  # a new tensor, since later layers add to the stream in place
                inner_states[number] = x.clone() if residual is None else x + residual
        if shard.is_last:
            return ModelOutput(self.finalize(x, residual), inner_states)
        stream = x if residual is None else residual.add_(x)
        return ModelOutput(self.groups.next_stage.broadcast(stream), inner_states)

    def angles(self, inputs: ModelInput) -> list[Angles | None]:
        """Compute each layer's angles. A draft head without M-RoPE sees all of an image at its first position."""
        offsets = inputs.images.rope_offsets if inputs.images and self.spec.vision else None
        angles: list[Angles | None] = self.rotaries(inputs.positions, inputs.rope_lengths, offsets)
        return angles

    @functools.cached_property
    def _last_layer_modules(self) -> list[nn.Module]:
        *_, layer = self.layers  # a later stage's layers keep their numbers, so an index would miss
        return list(layer.modules())

    def _check_inner_layers(self, numbers: Sequence[int], filtered_layer: int | None) -> None:
        for number in numbers:
            own = self.shard.layers
            if number not in own:
                raise ValueError(
                    f"inner_layers has {number}, but this rank computes layers {own[0]} to {own[-1]} "
                    f"of the model's {self.spec.num_layers}; ask each pipeline stage for its own"
                )
            if number == filtered_layer:
                raise ValueError(
                    f"inner_layers has the last layer, {number}, which computes only the wanted_rows; "
                    "leave wanted_rows out to get its states for every token"
                )

    def _receive(self, num_tokens: int) -> Stream:
        zeros = torch.zeros(num_tokens, self.spec.hidden_size, dtype=self.dtype, device=self.device)
        return self.groups.previous_stage.broadcast(zeros), None

    def logits(self, hidden: Tensor) -> Tensor:
        """Score the vocabulary for each row of `hidden`. Every rank of the last stage calls it, with the same rows."""
        logits: Tensor = self.lm_head(hidden)
        return logits

    def rename(self, stored: str) -> str | None:
        """Return the model's name for a stored tensor, or None for one that follows from the config or is not used."""
        if stored.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")):
            return None
        # A checkpoint that was saved without the head names its tensors from one level down.
        children = dict(self.get_submodule(self.BASE).named_children())
        return f"{self.BASE}.{stored}" if stored.partition(".")[0] in children else stored

    def aliases(self, module: str) -> list[str]:
        """List the names by which a `quantization_config` may mean `module`, whatever the checkpoint calls it."""
        return []
