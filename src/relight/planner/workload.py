"""A workload as the planner sees it: the lengths of some requests."""

import functools
import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    lengths: list[tuple[int, int]]  # of a prompt after the prefix, and of its output
    prefix_len: int = 0  # that all prompts share

    @functools.cached_property
    def mean_prompt(self) -> float:
        return statistics.fmean(prompt for prompt, _ in self.lengths)

    @functools.cached_property
    def mean_decodes(self) -> float:
        """The mean number of decodes in a request. Its first token comes with the prompt."""
        return statistics.fmean(output - 1 for _, output in self.lengths)

    @functools.cached_property
    def mean_pairs(self) -> float:
        """The mean number of pairs of a query and a key in a prompt."""
        return statistics.fmean(prompt * (self.prefix_len + prompt / 2) for prompt, _ in self.lengths)

    @functools.cached_property
    def mean_context(self) -> float:
        """The mean context of a decode, after the prefix. Long outputs have more decodes, and so count for more."""
        keys = statistics.fmean((output - 1) * (prompt + output / 2) for prompt, output in self.lengths)
        return keys / self.mean_decodes if keys else 0

    @functools.cached_property
    def longest(self) -> int:
        return self.prefix_len + max(map(sum, self.lengths))

    def prompt_at(self, share: float) -> int:
        """The length that this share of the prompts stay within."""
        return sorted(prompt for prompt, _ in self.lengths)[max(int(share * len(self.lengths)) - 1, 0)]
