"""What a step computes, in the few numbers that decide its time."""

from typing import NamedTuple, Self

from relight.bench.profile.file import Engine, Probe
from relight.engine.step import Step


class Work(NamedTuple):
    tokens: int
    sequences: int
    keys: float = 0  # that the decodes read, with a prefix that they share counted once
    pairs: float = 0  # of a query and a key, in the prompts' chunks
    earlier: float = 0  # keys before those chunks
    longest: int = 0  # context
    shared: float = 0  # keys of that prefix, for each decode but the first

    def has_graph(self, engine: Engine) -> bool:
        return self.tokens <= engine.graph_tokens or not self.pairs

    def behind_prefix(self, decodes: float, prefix_len: int) -> Self:
        """Return this work if so many of its decodes share a prefix, which `keys` has counted for each of them."""
        shared = max(decodes - 1, 0) * prefix_len
        return self._replace(keys=self.keys - shared, shared=shared)


def step_work(step: Step, prefix_len: int = 0) -> Work:
    """Count the work of a step whose sequences all begin with the same `prefix_len` tokens."""
    ends = [chunk.end for chunk in step.chunks]
    tokens, decodes, keys, pairs, earlier = len(ends), len(ends), sum(ends), 0, 0
    for chunk in reversed(step.chunks):
        if (count := chunk.end - chunk.start) == 1:
            break
        tokens += count - 1
        decodes -= 1
        keys -= chunk.end
        pairs += count * (chunk.start + chunk.end) // 2
        earlier += chunk.start
    work = Work(tokens, len(ends), keys, pairs, earlier, max(ends))
    return work.behind_prefix(sum(end > prefix_len for end in ends[:decodes]), prefix_len) if prefix_len else work


def decode_work(decodes: int, context: int, prefix_len: int = 0) -> Work:
    return Work(decodes, decodes, decodes * context, longest=context).behind_prefix(decodes, prefix_len)


def probe_work(probe: Probe, context: int) -> Work:
    """Of the step that has its prompts."""
    decodes, prompts, length, cached = probe.decodes, probe.prompts, probe.prompt_len, probe.prompt_context
    pairs, longest = prompts * length * (cached + length / 2), max(context, cached + length)
    work = Work(decodes + prompts * length, decodes + prompts, decodes * context, pairs, prompts * cached, longest)
    return work.behind_prefix(decodes, probe.shared_len)
