"""Attention over the paged cache in plain PyTorch. It reads a shared prefix again for each sequence."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.layout import AttentionMetadata, KVCache, PlanWords, SharedPrefix
from relight.ops.settings import Scoring

DECODE_TOKENS = 1  # a sequence with up to this many tokens in a step is a decode
PREFIX_STATE_FLOATS = 0  # the size of `AttentionMetadata.prefix_states`
PREFILL_QUERIES = 512  # queries that a prefill attends at a time, which bounds the size of the mask
MAX_SCORES = 2**26  # attention scores that a prefill materializes at a time


def min_saved_keys(num_heads: int, cache: KVCache) -> float:
    """Return how many reads of a key a step's shared prefixes must save, for planning with them to pay."""
    return math.inf


def plan_attention(
    table_rows: NDArray[np.int64],  # [sequences]: each sequence's row of the block table
    query_lens: NDArray[np.int64],  # [sequences]: its tokens in this step
    seq_lens: NDArray[np.int64],  # [sequences]: its tokens in the cache, this step's included
    num_heads: int,
    cache: KVCache,
    tuned_tokens: int = 1,  # the tokens that a decode is likely to have; this changes no result
    prefixes: Sequence[SharedPrefix] | None = None,  # only for plain causal attention; they change no result
) -> NDArray[np.int32]:
    """Build `AttentionMetadata.plan` for a step's sequences on the host, once for all layers."""
    return np.concatenate([table_rows, query_lens, seq_lens], dtype=np.int32)


def find_attention_lengths(plan: NDArray[np.int32], cache: KVCache) -> PlanWords:
    """Find the words that count the decodes' positions in a plan from `plan_attention`."""
    _, query_lens, _ = plan.reshape(3, -1)
    return PlanWords(np.arange(2 * len(query_lens), len(plan)), query_lens.cumsum() - 1)


def attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute the attention of `q`, [tokens, heads, head_dim], over each sequence's cached tokens.

    The block table's entries for blocks that lie before every query's window are not read, so they may be stale.
    """
    out = q.new_empty(q.shape)
    num_decodes = metadata.num_decodes
    if num_decodes:
        out[:num_decodes] = _decode(q[:num_decodes] * scoring.scale, cache, metadata, scoring)
    end = num_decodes
    for table_row, query_len, seq_len in metadata.plan.view(3, -1)[:, num_decodes:].T.tolist():
        start, end = end, end + query_len
        _prefill_sequence(out[start:end], q[start:end], cache, metadata.block_table[table_row], seq_len, scoring)
    return out


def _prefill_sequence(out: Tensor, q: Tensor, cache: KVCache, blocks: Tensor, seq_len: int, scoring: Scoring) -> None:
    """Write to `out` the attention of `q`, which has the last queries of a sequence of `seq_len` tokens."""
    block_size, first_position = cache.keys.shape[2], seq_len - len(q)
    first_block = oldest_visible(first_position, scoring.window) // block_size
    blocks, skipped = blocks[first_block : math.ceil(seq_len / block_size)], first_block * block_size
    keys = read_blocks(cache, 0, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2)
    values = read_blocks(cache, 1, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2)
    max_queries = PREFILL_QUERIES
    if not _fits_sdpa(scoring):
        max_queries = min(max(MAX_SCORES // (q.shape[1] * seq_len), 1), max_queries)
    for start in range(0, len(q), max_queries):
        stop = min(start + max_queries, len(q))
        oldest = oldest_visible(first_position + start, scoring.window)
        end = seq_len if scoring.bidirectional_tokens else first_position + stop
        seen, queries = slice(oldest - skipped, end - skipped), q[start:stop].transpose(0, 1)
        attended = _prefill(queries, keys[:, seen], values[:, seen], first_position + start, oldest, scoring)
        out[start:stop] = attended.transpose(0, 1)


def _fits_sdpa(scoring: Scoring) -> bool:
    """Say whether PyTorch's fused attention can compute this. Otherwise the scores are materialized."""
    return not scoring.cap and scoring.slopes is None and scoring.sinks is None


def oldest_visible(position: int, window: int) -> int:
    """Return the position of the first key that a query at `position` sees."""
    return max(position + 1 - window, 0) if window else 0


def read_blocks(cache: KVCache, part: int, blocks: Tensor, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    """Gather blocks of keys (`part` 0) or values (`part` 1) as `dtype`, with the cache's scale applied."""
    stored = cache[part].index_select(0, blocks).to(dtype)
    return stored if scoring.cache_scales is None else stored.mul_(scoring.cache_scales[part])


def _apply_softcap_and_alibi(scores: Tensor, distances: Tensor, scoring: Scoring) -> Tensor:
    """Apply the soft cap and ALiBi to `scores`, [..., heads, keys]. A distance is query position - key position."""
    if scoring.cap:
        scores = (scores / scoring.cap).tanh_() * scoring.cap
    return scores if scoring.slopes is None else scores - scoring.slopes[:, None] * distances


def _visible(distances: Tensor, window: int) -> Tensor:
    return (distances >= 0) & (distances < window) if window else distances >= 0


def _prefill(q: Tensor, keys: Tensor, values: Tensor, first_query: int, first_key: int, scoring: Scoring) -> Tensor:
    """Compute the attention of tensors that are each [heads, tokens, head_dim], and start at the given positions."""
    arange = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
    distances = arange(first_query, first_query + q.shape[1])[:, None] - arange(first_key, first_key + keys.shape[1])
    visible = _visible(distances.abs() if scoring.bidirectional_tokens else distances, scoring.window)
    if scoring.hides_first_key and first_key == 0:
        visible[:, 0] = distances[:, 0] == 0
    if _fits_sdpa(scoring):
        return F.scaled_dot_product_attention(
            q[None], keys[None], values[None], visible, scale=scoring.scale, enable_gqa=True
        )[0]
    scores = (q.reshape(len(keys), -1, q.shape[2]) * scoring.scale @ keys.mT).view(len(q), *distances.shape).float()
    scores = _apply_softcap_and_alibi(scores.transpose(0, 1), distances[:, None], scoring).transpose(0, 1)
    scores = torch.where(visible, scores, -torch.inf)
    probs = scores.softmax(-1)
    if scoring.sinks is not None:  # the keys' share of a softmax that has the sink too
        probs *= (scores.logsumexp(-1, keepdim=True) - scoring.sinks[:, None, None]).sigmoid()
    return (probs.to(q.dtype).reshape(len(keys), -1, keys.shape[1]) @ values).view(q.shape)


class _DecodeIndices(NamedTuple):
    """The index tensors with which `_decode` reads the blocks that a step's decodes see."""

    seq_ids: Tensor  # [blocks]: the sequence that each block belongs to
    block_ids: Tensor  # [blocks]
    distances: Tensor  # [blocks, 1, block_size]: query position - key position
    mask: Tensor  # [blocks, 1, block_size]: whether the query sees the key
    prob_indices: Tensor  # [heads * visible keys]: an index into the flattened probabilities
    value_indices: Tensor  # [heads * visible keys]: an index into the value vectors
    bag_offsets: Tensor  # [heads * sequences]: where each head of each sequence begins among those indices


def _decode(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute attention for all decodes at once, block by block, so that a long sequence does not pad the others."""
    num_seqs, heads, head_dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    in_place = cache.values.dtype == q.dtype and scoring.cache_scales is None
    indices = _decode_indices(metadata, heads, kv_heads, block_size, scoring.window, scoring.hides_first_key, in_place)
    seq_ids = indices.seq_ids
    queries = q.view(num_seqs, kv_heads, -1, head_dim).index_select(0, seq_ids)
    scores = queries @ read_blocks(cache, 0, indices.block_ids, scoring, q.dtype).mT
    scores = _apply_softcap_and_alibi(scores.view(-1, heads, block_size).float(), indices.distances, scoring)
    scores = torch.where(indices.mask, scores, -torch.inf)
    max_scores = scores.new_full((num_seqs, heads), -torch.inf)
    max_scores.scatter_reduce_(0, seq_ids[:, None].expand(-1, heads), scores.amax(-1), "amax")
    probs = (scores - max_scores[seq_ids, :, None]).exp_()
    sums = torch.zeros_like(max_scores) if scoring.sinks is None else (scoring.sinks - max_scores).exp_()
    probs /= sums.index_add_(0, seq_ids, probs.sum(-1))[seq_ids, :, None]
    # `embedding_bag` reads the values where they lie, and never touches an unwritten slot.
    probs = probs.view(-1).index_select(0, indices.prob_indices).to(q.dtype)
    values = cache.values if in_place else read_blocks(cache, 1, indices.block_ids, scoring, q.dtype)
    out = F.embedding_bag(
        indices.value_indices, values.view(-1, head_dim), indices.bag_offsets, mode="sum", per_sample_weights=probs
    )
    return out.view(heads, num_seqs, head_dim).transpose(0, 1)


@functools.lru_cache(maxsize=2)  # A step's layers need the same indices, with a window or without.
def _decode_indices(
    metadata: AttentionMetadata,
    heads: int,
    kv_heads: int,
    block_size: int,
    window: int,
    hides_first_key: bool,
    in_place: bool,
) -> _DecodeIndices:
    """Index a step's decodes. With `in_place`, the value indices point into the cache, and not into gathered blocks."""
    table_rows, _, seq_lens = metadata.plan.view(3, -1)[:, : metadata.num_decodes].long()
    arange = functools.partial(torch.arange, device=seq_lens.device)
    num_visible = seq_lens.clamp(max=window) if window else seq_lens
    if hides_first_key:
        num_visible = num_visible.clamp(max=seq_lens - 1).clamp(min=1)

    block_starts = arange(0, int(seq_lens.max()), block_size)
    in_use = (block_starts < seq_lens[:, None]) & (block_starts + block_size > (seq_lens - num_visible)[:, None])
    seq_ids, table_columns = in_use.nonzero().unbind(1)
    block_ids = metadata.block_table[table_rows[seq_ids], table_columns].long()
    distances = (seq_lens[seq_ids] - 1 - table_columns * block_size)[:, None] - arange(block_size)
    mask = (distances >= 0) & (distances < num_visible[seq_ids, None])

    key_blocks, key_offsets = mask.nonzero().unbind(1)
    head = arange(heads)[:, None]
    kv_head = head // (heads // kv_heads)
    value_blocks = block_ids[key_blocks] if in_place else key_blocks
    return _DecodeIndices(
        seq_ids=seq_ids.contiguous(),
        block_ids=block_ids,
        distances=distances[:, None],
        mask=mask[:, None],
        prob_indices=((key_blocks * heads + head) * block_size + key_offsets).flatten(),
        value_indices=((value_blocks * kv_heads + kv_head) * block_size + key_offsets).flatten(),
        bag_offsets=(head * len(key_blocks) + num_visible.cumsum(0) - num_visible).flatten(),
    )
