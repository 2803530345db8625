"""A workload as the planner sees it: the lengths of some requests."""

import functools
import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    lengths: list[tuple[int, int]]  # of what a prompt adds to the prefix or to its chat, and of its output
    prefix_len: int = 0  # that all prompts share
    turns: int = 1  # so many requests in a row make a chat
    think_time: float = 0.0  # seconds from a reply's end to its chat's next turn

    @functools.cached_property
    def _with_histories(self) -> list[tuple[int, int, int]]:
        """Each request's lengths, after the tokens that its chat's earlier turns add to the prefix."""
        listed, history = [], 0
        for number, (prompt, output) in enumerate(self.lengths):
            history = history if number % self.turns else 0
            listed.append((history, prompt, output))
            history += prompt + output
        return listed

    @functools.cached_property
    def mean_cached(self) -> float:
        """The mean number of a prompt's tokens that came before: the prefix, and its chat's earlier turns."""
        return self.prefix_len + statistics.fmean(history for history, _, _ in self._with_histories)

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
        requests = self._with_histories
        return statistics.fmean(prompt * (self.prefix_len + history + prompt / 2) for history, prompt, _ in requests)

    @functools.cached_property
    def mean_context(self) -> float:
        """The mean context of a decode, after the prefix. Long outputs have more decodes, and so count for more."""
        requests = self._with_histories
        keys = statistics.fmean((output - 1) * (history + prompt + output / 2) for history, prompt, output in requests)
        return keys / self.mean_decodes if keys else 0

    @functools.cached_property
    def longest(self) -> int:
        return self.prefix_len + max(map(sum, self._with_histories))

    def prompt_at(self, share: float) -> int:
        """The length that this share of the prompts stay within."""
        return sorted(prompt for prompt, _ in self.lengths)[max(int(share * len(self.lengths)) - 1, 0)]
