"""Computes logprobs, ranks and top logprobs, for sampled tokens and for prompts. No row depends on the others."""

import torch
from torch import Tensor

from relight.core.messages import TokenLogprobs
from relight.engine.copies import download
from relight.ops import Ops


class PendingLogprobs:
    """Computes the logprob and rank of `tokens` [rows] in `logits` [rows, vocab], and each row's top logprobs.

    The work is queued on the device. Call `read` only after waiting for the step's fence.
    """

    def __init__(self, ops: Ops, logits: Tensor, tokens: Tensor, num_top_logprobs: list[int]) -> None:
        self._num_top_logprobs = num_top_logprobs
        # Every logprob is measured from the best token's, as the sampler gives it: clients compare them for equality.
        zeros = logits.new_zeros(len(logits), dtype=torch.float32)
        best, best_logprob = ops.sample(logits, logits, zeros, zeros - torch.inf, tokens.new_zeros(len(logits), 2))
        top_ids = _top_ids(logits, max(num_top_logprobs))
        picked = logits.gather(1, torch.cat([best[:, None], tokens[:, None], top_ids], 1))
        best_logit, token_logit = picked[:, :1], picked[:, 1:2]
        logprobs = picked[:, 1:].float() - best_logit + best_logprob[:, None]  # the token's, and then the top ones
        ranks = (logits > token_logit).sum(-1) + 1
        self._parts = [download(part) for part in (ranks, top_ids, logprobs)]

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._num_top_logprobs, *(part.tolist() for part in self._parts), strict=True)
        return [TokenLogprobs(values[0], rank, ids[:count], values[1 : count + 1]) for count, rank, ids, values in rows]


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """Return the ids [rows, count] of the highest logits. A tie goes to the lower id, where `topk` would take any."""
    if not count:
        return logits.new_empty(len(logits), 0, dtype=torch.int64)
    bits = logits.float().view(torch.int32)
    keys = (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits).long()  # integers in the order of the floats
    ids = torch.arange(logits.shape[1], device=logits.device)
    keys.mul_(2**32).sub_(ids)  # the low half breaks ties
    return keys.topk(count).indices
