"""The description of a model, and the one length limit that follows from it."""

import json
import math
from typing import Any, Literal

import msgspec

from relight.core.errors import StartupError
from relight.core.fallback import Fallback
from relight.core.images import VisionSpec
from relight.core.pinned import PinnedFile
from relight.core.pooler import PoolerSpec
from relight.core.quantization import Quantization
from relight.core.rope import AnyRope, Rope, Scaled, Trained

STATE_INTERVAL = 16  # a recurrent state exists only at multiples of this many tokens
TAIL_TOKENS = 32  # the most tokens since a state: all but one of an interval, and then a round of drafts
MAX_STATE_WRITES = 4  # the most states that one sequence writes in a step


class SafeLength(msgspec.Struct, frozen=True):
    """A default length limit below the model's positions."""

    tokens: int
    reason: str


class Paged(msgspec.Struct, frozen=True, tag=True):
    """A layer's keys and values, one of each for every token and KV head, in blocks of the cache."""

    kv_heads: int
    head_dim: int
    window: int = 0  # a query sees this many keys, its own included; 0 is all, as is any window that hides nothing


class Recurrent(msgspec.Struct, frozen=True, tag=True):
    """Gated DeltaNet's *state* after a multiple of `STATE_INTERVAL` tokens, and the *tail* of its inputs since then.

    Each has one record for every key head, which is how ranks divide them. `ops.layout.StateCache` has their format.
    """

    kv_heads: int  # the key heads, which are also the query heads
    head_dim: int  # of a query and a key
    values_per_key: int  # the value heads that share a key head
    value_dim: int
    conv_width: int  # the tokens that the short convolution sees, its own included

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.head_dim + self.values_per_key * self.value_dim

    @property
    def matrix_bytes(self) -> int:
        """The bytes of one key head's matrices, which are always in float32."""
        return 4 * self.values_per_key * self.value_dim * self.head_dim

    def state_bytes(self, itemsize: int) -> int:
        """Return the bytes of a key head's record in a state, where the model computes in `itemsize` bytes."""
        return self.matrix_bytes + (self.conv_width - 1) * self.channels * itemsize

    def tail_bytes(self, itemsize: int) -> int:
        """Return the bytes of a key head's record in a tail."""
        return TAIL_TOKENS * (self.channels + 2 * self.values_per_key) * itemsize


CacheSpec = Paged | Recurrent  # the kinds of state that a layer can keep between steps


class LayerSpec(msgspec.Struct, frozen=True):
    """One layer's attention, and the state that it keeps. A recurrent layer's heads are its value heads."""

    num_heads: int
    head_dim: int
    rope: AnyRope | None
    cache: CacheSpec
    output_gate: bool = False  # whether a projection of the layer's input gates each feature of the heads' output
    values_from_keys: bool = False  # whether one projection gives both, although the cache holds them apart
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own
    embedding_size: int = 0  # of an embedding of each token that this layer alone takes
    hides_first_key: bool = False  # in an MTP head: whether later queries do not see position 0
    bidirectional_tokens: int = 0  # in DFlash: the size of a block whose tokens see each other in both directions

    @property
    def stores_kv(self) -> bool:
        return isinstance(self.cache, Paged) and self.kv_source is None


class MLPSpec(msgspec.Struct, frozen=True, kw_only=True):
    """One layer's MLP: a dense one, experts, or both."""

    activation: str  # by the config's name
    gated: bool = True  # whether it has a gate matrix besides the up and down ones
    intermediate_size: int = 0  # of the dense MLP, which every token takes
    num_experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0  # each expert's intermediate size
    shared_gate: bool = False  # whether a gate of one number a token scales the dense MLP beside the experts


class DraftHeadSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What makes a drafter a *draft head*: it works from the hidden states of its *target*, the model that it serves.

    `method` says which passes draft for a sequence whose newest token, which the target has yet to take, is at p:

    - "mtp": one for each draft, at p, p + 1 and so on. The keys and values at a position follow from its token and
      from the hidden state *before* it, so a block's key covers them. Position 0 has none.
    - "assistant": one for each draft, all at p - 1, which is the last position with the target's keys and values.
      Each of its layers has a layer of the target as its `kv_source`.
    - "dflash": one for all drafts, over the newest token at p and `mask_token` at the positions after it.
    """

    method: Literal["mtp", "assistant", "dflash"]
    inner_layers: tuple[int, ...] = ()  # the target's layers whose outputs it takes, in place of the final state
    mask_token: int = 0
    block_size: int = 0  # for "dflash": the tokens of each sequence in a pass, which are one more than its drafts


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What the front reads from a checkpoint's folder. The engine builds the model from this alone."""

    folder: str
    architecture: str
    vocab_size: int
    hidden_size: int
    projected_size: int | None = None  # if the family projects its last hidden states to another width
    layers: tuple[LayerSpec, ...]
    mlps: tuple[MLPSpec, ...] = ()  # one for each layer; the cache and the scheduler need none of them
    max_positions: int  # with RoPE scaling
    safe_length: SafeLength | None = None
    tied_head: bool
    optional_head: bool = False  # whether an untied head that the checkpoint lacks is a copy of the embedding
    stored_dtype: str | None
    overflows_float16: bool = False
    rope: AnyRope | None  # the one that decides the length limit, and whether frequencies depend on the length
    config: dict[str, Any]  # the whole configuration, with defaults filled in, for what only one family needs
    quantization: Quantization | None = None  # the checkpoint's own
    weight_files: list[PinnedFile] = []  # once the front has pinned them; until then the folder's files count
    draft: "ModelSpec | None" = None  # the model or the head that drafts for this one
    as_head: DraftHeadSpec | None = None  # if this one is a draft head
    fallback: Fallback | None = None  # if the model is transformers' own
    vision: VisionSpec | None = None  # if it is served with its tower
    why_no_vision: str = "it is not a vision model that Relight knows"  # ends the refusal of an image
    pooler: PoolerSpec | None = None  # if it is a pooling model, which has this in place of its head
    is_encoder: bool = False  # whether tokens see each other in both directions; its cache then gets no pages

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def output_size(self) -> int:
        """The width of the last hidden states, which the head takes."""
        return self.projected_size or self.hidden_size

    @property
    def draft_model(self) -> "ModelSpec | None":
        """Its drafter, if that is a whole model. Rank 0 has all of it."""
        return self.draft if self.draft and not self.draft.as_head else None

    @property
    def draft_head(self) -> "ModelSpec | None":
        """Its drafter, if that is a head. The ranks divide it as they do the model."""
        return self.draft if self.draft and self.draft.as_head else None

    @property
    def cache_layers(self) -> tuple[LayerSpec, ...]:
        """Its layers, and then what its draft head keeps in the cache.

        A head's layers keep every token, so that no window of theirs limits a hit. An MTP head also needs the hidden
        state before the token at which a sequence resumes. That is kept like the input of a convolution over two
        tokens, in a recurrent layer without matrices that every rank has.
        """
        head, replace = self.draft_head, msgspec.structs.replace
        own = [replace(each, cache=replace(each.cache, window=0)) for each in (head.layers if head else ())]
        if head and head.as_head and head.as_head.method == "mtp":
            own.append(LayerSpec(head.num_heads, 0, None, Recurrent(1, 0, 1, self.hidden_size, conv_width=2)))
        return (*self.layers, *(layer for layer in own if layer.kv_source is None))

    @property
    def paged_layers(self) -> list[tuple[LayerSpec, Paged]]:
        """The layers that attend to keys and values, each with its cache. Every model has some."""
        return [(layer, layer.cache) for layer in self.layers if isinstance(layer.cache, Paged)]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.cache, Recurrent) for layer in self.layers)

    @property
    def num_heads(self) -> int:
        """The first paged layer's heads, by which a profile describes a model. An engine reads each layer's own."""
        return self.paged_layers[0][0].num_heads

    @property
    def num_kv_heads(self) -> int:
        """The first paged layer's KV heads, by which a profile describes a model."""
        return self.paged_layers[0][1].kv_heads

    @property
    def head_dim(self) -> int:
        """The first paged layer's head size, by which a profile describes a model."""
        return self.paged_layers[0][0].head_dim


def check_dtype(spec: ModelSpec, dtype: str) -> None:
    """Refuse a `--dtype` that cannot hold the model's activations."""
    if spec.overflows_float16 and dtype in ("float16", "half"):
        raise StartupError(
            f"--dtype {dtype} cannot be used with {spec.architecture}, whose activations can overflow float16; "
            "leave --dtype out, or use bfloat16 or float32"
        )


def length_limit(spec: ModelSpec, requested: int | None, longest_cached: int | None = None) -> int:
    """Return the longest that a sequence may be: it must have positions in the model, and fit an empty cache."""
    if requested is None:
        default = spec.safe_length.tokens if spec.safe_length else spec.max_positions
        return min(default, longest_cached or default)
    if requested > spec.max_positions:
        raise StartupError(
            f"max_model_len {requested} exceeds this model's {spec.max_positions} positions; "
            f"lower it{'' if spec.fallback else _extension(spec.rope, requested)}"
        )
    if longest_cached is not None and requested > longest_cached:
        raise StartupError(
            f"max_model_len {requested} does not fit the KV cache, which holds a sequence of {longest_cached} tokens; "
            "lower it, or enlarge the cache with --kv-cache-tokens or --gpu-memory-utilization"
        )
    return requested


def _extension(rope: Rope | None, length: int) -> str:
    """Word the end of a refusal: the RoPE scaling that would give `length`, or why there is none."""
    if rope is None:
        return " (the model has no RoPE to scale)"
    if isinstance(rope, Trained):
        return " (that is the length which its RoPE scaling was trained for)"
    scaling: dict[str, Any] = {"rope_type": "dynamic"}  # it leaves sequences of the native length as they were
    if isinstance(rope, Scaled):
        scaling = {name: value for name, value in msgspec.to_builtins(rope).items() if name != "rope_theta"}
    scaling["factor"] = math.ceil(length / rope.native)
    return f", or extend them with --rope-scaling '{json.dumps(scaling)}'"
