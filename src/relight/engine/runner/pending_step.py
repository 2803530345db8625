"""A step between its launch and its results."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from relight.engine.copies import Fence
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import PendingSamples
from relight.engine.step import Chunk, Result


@dataclass
class PendingStep:
    """A step that the device is working on."""

    chunks: list[Chunk]  # the step's; those that have a part in a round are settled
    samples: list[PendingSamples]  # for the chunks that sample and their drafts, in their order
    prompt_logprobs: dict[int, list[PendingLogprobs]]  # by the chunk's index
    proposed: Tensor | None  # [1 + most drafts, rows]: a copy of `Tables.sampled`, if the step makes drafts
    fence: Fence

    @property
    def done(self) -> bool:
        return self.fence.passed

    def wait(self) -> None:
        self.fence.wait()

    def wait_results(self) -> list[Result]:
        """Wait for the step, and return one result for each chunk."""
        return self._results

    @functools.cached_property
    def _results(self) -> list[Result]:
        self.wait()
        sampled, results = itertools.chain.from_iterable(samples.read() for samples in self.samples), []
        for chunk in self.chunks:
            results.append(next(sampled) if chunk.samples else Result())
            if chunk.drafts:
                own = [results[-1], *itertools.islice(sampled, len(chunk.drafts))]
                wrong = (depth for depth, draft in enumerate(chunk.drafts) if own[depth].token != draft)
                results[-1].after_drafts = own[1 : 1 + next(wrong, len(chunk.drafts))]
        if self.proposed is not None:
            by_row = self.proposed.numpy().T
            for chunk, result in zip(self.chunks, results, strict=True):
                result.proposed = by_row[chunk.row, 1 : 1 + chunk.num_proposed].tolist()
        for index, parts in self.prompt_logprobs.items():
            found = results[index].prompt_logprobs = [each for part in parts for each in part.read()]
            if any(math.isnan(each.logprob) for each in found):
                results[index].logprob = math.nan
        return results


class UpstreamStep:
    """A step that earlier pipeline stages are working on. The last takes it up once its results are waited for."""

    done = False

    def __init__(self, take_up: Callable[[], PendingStep]) -> None:
        self._take_up = functools.cache(take_up)

    def wait(self) -> None:
        self._take_up().wait()

    def wait_results(self) -> list[Result]:
        return self._take_up().wait_results()
