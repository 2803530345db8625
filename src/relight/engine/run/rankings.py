"""Logprobs with ranks and alternatives, for sampled tokens and for prompts."""

from torch import Tensor

from relight.core.messages import Ranking
from relight.engine.run.transfer import download


class Rankings:
    """Where `tokens` [rows] stand in `logits` [rows, vocab]. Made on the device, and read after the step's fence."""

    def __init__(self, logits: Tensor, tokens: Tensor, num_alternatives: list[int]) -> None:
        self._num_alternatives = num_alternatives
        # A token's logprob and the alternatives' come from one tensor: clients compare them for equality.
        logprobs = logits.float().log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None].long())
        top = logprobs.topk(max(num_alternatives))
        ranks = (logprobs > chosen).sum(-1) + 1
        self._parts = [download(part) for part in (chosen[:, 0], ranks, top.indices, top.values)]

    def read(self) -> list[Ranking]:
        rows = zip(self._num_alternatives, *(part.tolist() for part in self._parts), strict=True)
        return [Ranking(logprob, rank, ids[:count], values[:count]) for count, logprob, rank, ids, values in rows]
