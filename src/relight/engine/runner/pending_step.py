"""A step between its launch and its results."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from relight.engine.copies import Fence
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import Samples
from relight.engine.step import Result, Step


@dataclass
class PendingStep:
    """A step that the device is working on."""

    step: Step
    samples: list[Samples]  # for the chunks that sample and their drafts, in their order
    scores: dict[int, list[PendingLogprobs]]  # of prompts, by chunk
    fence: Fence

    @property
    def done(self) -> bool:
        return self.fence.passed

    def wait(self) -> None:
        self.fence.wait()

    def wait_results(self) -> list[Result]:
        """Wait for the step, and return one result per chunk."""
        self.wait()
        sampled, results = itertools.chain.from_iterable(samples.read() for samples in self.samples), []
        for chunk in self.step.chunks:
            results.append(next(sampled) if chunk.samples else Result())
            if chunk.drafts:
                results[-1].after_drafts = list(itertools.islice(sampled, len(chunk.drafts)))
        for index, parts in self.scores.items():
            rankings = results[index].prompt_logprobs = [ranking for part in parts for ranking in part.read()]
            if any(math.isnan(ranking.logprob) for ranking in rankings):
                results[index].logprob = math.nan
        return results


class UpstreamStep:
    """A step that earlier stages are working on. This one takes it up once the steps before it have landed.

    By then a sequence may have lost its row and got another, in which it samples. That harms nobody: the row was free,
    so no step in flight counts for its last owner, and it is set up again by the later step that gave it out.
    """

    done = False

    def __init__(self, step: Step, take_up: Callable[[], PendingStep]) -> None:
        self.step = step
        self._flight = functools.cache(take_up)

    def wait(self) -> None:
        self._flight().wait()

    def wait_results(self) -> list[Result]:
        return self._flight().wait_results()
