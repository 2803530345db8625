"""What a step computes, in the few numbers that decide its time."""

from typing import NamedTuple

from relight.bench.profile.file import Probe
from relight.engine.step import GRAPH_TOKENS, Step


class Work(NamedTuple):
    tokens: int
    sequences: int
    keys: float = 0  # that the decodes read
    pairs: float = 0  # of a query and a key, in the prompts' chunks
    earlier: float = 0  # keys before those chunks
    longest: int = 0  # context

    @property
    def has_graph(self) -> bool:
        return self.tokens <= GRAPH_TOKENS or not self.pairs


def step_work(step: Step) -> Work:
    ends = [chunk.end for chunk in step.chunks]
    tokens, keys, pairs, earlier = len(ends), sum(ends), 0, 0
    for chunk in reversed(step.chunks):
        if (count := chunk.end - chunk.start) == 1:
            break
        tokens += count - 1
        keys -= chunk.end
        pairs += count * (chunk.start + chunk.end) // 2
        earlier += chunk.start
    return Work(tokens, len(ends), keys, pairs, earlier, max(ends))


def decode_work(decodes: int, context: int) -> Work:
    return Work(decodes, decodes, decodes * context, longest=context)


def probe_work(probe: Probe, context: int) -> Work:
    """Of the step that has its prompts."""
    decodes, prompts, length, cached = probe.decodes, probe.prompts, probe.prompt_len, probe.prompt_context
    pairs, longest = prompts * length * (cached + length / 2), max(context, cached + length)
    return Work(decodes + prompts * length, decodes + prompts, decodes * context, pairs, prompts * cached, longest)
