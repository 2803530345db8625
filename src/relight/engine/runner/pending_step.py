"""A step between its launch and its results."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from relight.engine.copies import Fence
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import PendingSamples
from relight.engine.step import Chunk, Result


@dataclass
class PendingStep:
    """A step that the device is working on."""

    chunks: list[Chunk]  # the step's, with the drafts that were made on the device
    samples: list[PendingSamples]  # for the chunks that sample and their drafts, in their order
    prompt_logprobs: dict[int, list[PendingLogprobs]]  # by the chunk's index
    fence: Fence

    @property
    def done(self) -> bool:
        return self.fence.passed

    def wait(self) -> None:
        self.fence.wait()

    def wait_results(self) -> list[Result]:
        """Wait for the step, and return one result for each chunk."""
        self.wait()
        sampled, results = itertools.chain.from_iterable(samples.read() for samples in self.samples), []
        for chunk in self.chunks:
            results.append(next(sampled) if chunk.samples else Result())
            if chunk.drafts:
                results[-1].after_drafts = [(draft, next(sampled)) for draft in chunk.drafts]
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
