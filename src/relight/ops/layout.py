"""The layout of the caches, and the metadata that tells attention and the delta rule where a step's tokens are."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from relight.core.model import Recurrent


class KVCache(NamedTuple):
    """One layer's paged KV cache. A slot that was not written may hold anything, NaN included."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim], in the model's dtype or in FP8
    values: Tensor  # [blocks, kv_heads, block_size, head_dim], in the keys' dtype


class SharedPrefix(NamedTuple):
    """The first blocks of several of a step's decodes, where those are the same blocks.

    They precede all the tokens of those decodes, however far any of them moves back.
    """

    length: int  # in tokens
    sequences: list[int]  # the indices in the step of those that share it, and no longer prefix
    children: list["SharedPrefix"]  # the longer prefixes that others share


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Locates a step's sequences, which lie end to end in one batch of tokens with the decodes first."""

    block_table: Tensor  # [rows, max blocks per sequence], int32; block 0 is the scratch block
    plan: Tensor  # from `plan_attention`; only the `attention` of the same module can read it
    # The number of decode tokens. The kernels also take an upper bound, if it is below a mixed step's number of tokens.
    num_decodes: int
    tuned_tokens: int = 1  # as it was given to `plan_attention`
    # Scratch memory of `PREFIX_STATE_FLOATS` in float32, if and only if the plan was made with `prefixes`.
    prefix_states: Tensor | None = None


class ImageRun(NamedTuple):
    """A step's tokens of one image, which reach to its end. They see each other in both directions."""

    table_row: int
    start: int  # the image's positions in its sequence
    end: int
    first_position: int  # that the step computes; the cache has those before
    first_token: int  # the index in the step of the token at that position


class PlanWords(NamedTuple):
    """The words of a plan that count a sequence's positions.

    Lowering all those of a decode by one number gives a plan for the same tokens at earlier positions.
    """

    indices: NDArray[np.int64]
    tokens: NDArray[np.int64]  # for each, one of that sequence's tokens in the step


class StateCache(NamedTuple):
    """One recurrent layer's part of every state and every tail. Whatever was not written may hold NaN.

    A state or a tail is a list of pages, and is read as one run of bytes: page by page, and within a page part by part.
    The run is cut into segments. This layer has a record for each key head, each padded to whole segments:

    - in a state, the matrices as float32 [values_per_key, value_dim, head_dim], and then the convolution's inputs for
      the tokens before, as [conv_width - 1, channels];
    - in a tail, the convolution's inputs as [TAIL_TOKENS, channels], and then the two gates' inputs, beta's first, as
      [TAIL_TOKENS, 2, values_per_key]. A token's index is its position modulo `TAIL_TOKENS`.

    The channels are the query's, the key's and then the values'. All but the matrices has the model's dtype.
    """

    segments: Tensor  # [parts, pages, segments in a part of a page, bytes in a segment], uint8 and contiguous
    spec: Recurrent
    first_state_segment: int  # where this layer's first record starts in a state
    first_tail_segment: int


class StateRuns(NamedTuple):
    """A step's sequences, for the recurrent layers. A state or a tail goes by its *handle*, which is its first page."""

    starts: NDArray[np.int64]  # [sequences]: the position of its first token in this step
    ends: NDArray[np.int64]
    # The position of the state that it starts from, less than `TAIL_TOKENS` before its start. The tail has the tokens
    # between the two. The state at position 0 is all zeros, and is not read.
    state_positions: NDArray[np.int64]
    states: NDArray[np.int64]
    tails: NDArray[np.int64]
    # [sequences, MAX_STATE_WRITES]: the positions whose states it writes, beyond `state_positions` and up to `ends`.
    # They ascend, and are followed by zeros. None of these states is read in the same step.
    write_positions: NDArray[np.int64]
    write_states: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class StateMetadata:
    """Locates a step's sequences, which lie as for `AttentionMetadata`, and their states."""

    page_table: Tensor  # [pages, max pages of a state or a tail], int32: each one's pages, by its handle
    plan: Tensor  # from `plan_delta_rule`; only the `gated_delta_rule` of the same module can read it
    num_decodes: int  # as in `AttentionMetadata`
    tuned_tokens: int = 1  # likewise
