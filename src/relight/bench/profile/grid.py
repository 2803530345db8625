"""Which steps are measured."""

from collections.abc import Iterator

from msgspec.structs import replace

from relight.bench.profile.file import Probe
from relight.core.messages import Ready

# The GEMMs change their tiles after 64, 128, 192 and 256 rows.
BATCHES = {  # by context
    128: [1, 8, 16, 32, 48, 64, 72, 96, 128, 136, 160, 192, 200, 256, 288, 384, 512],
    1024: [1, 16, 32, 64, 96, 128, 160, 192],
    4096: [1, 8, 32],
    16384: [1, 4],
}
ALONE = [32, 64, 128, 192, 256, 384, 496, 640, 768, 1008, 1280, 1536, 2032, 3072, 4080, 8176]  # beside one decode
MIXED = {(128, 256): [128, 768, 1792], (1024, 16): [240, 1008], (1024, 48): [80, 464, 976, 2000]}  # context, batch
MIXED |= {(1024, 128): [128, 384, 640, 896, 1408, 1920], (4096, 32): [480, 2016]}
CONTINUED = {512: [256], 1024: [768], 4096: [256, 2032], 16384: [256, 2032]}  # by the prompt's cached tokens
PACKED = [128, 512, 2048, 8192]  # whole steps of such prompts, with no decode
# Steps behind one prefix, as agents have. They repeat the sizes above, so that the fit can tell its cost apart.
SHARED_LENS = [16384, 4096, 1024]  # the first that the engine has room for is measured
OWN_CONTEXT = 256  # of a decode, after the prefix
SHARED_BATCHES = [8, 16, 32, 48, 64, 96, 128, 192]
SHARED_MIXED = {8: [(1, 120), (1, 248)], 16: [(1, 176), (2, 184), (2, 312)]}  # by batch: how many prompts, how long
SHARED_MIXED |= {32: [(1, 96), (1, 224), (2, 240), (2, 304)], 64: [(1, 192), (1, 320), (2, 224), (3, 192), (4, 240)]}
SHARED_MIXED |= {96: [(1, 160), (2, 208), (3, 224)], 128: [(1, 256), (6, 320)]}
CACHE_SHARE = 0.6  # the most that a probe's keys and values take, of what its recurrent states leave
STATES = 2.5  # the recurrent states that a decode needs room for, its tail included
HEADROOM = 128  # tokens that a decode of a large batch may add while it is measured


def probes(engine: Ready, state_tokens: float = 0) -> list[tuple[int, Probe]]:
    """List the probes that this engine can run, each with its decodes' context.

    A recurrent state takes as much of the cache as `state_tokens` do. The largest batch of a context comes first, so
    that the others find their prompts cached.
    """

    def fits(context: int, probe: Probe) -> bool:
        longest = max(context + HEADROOM, probe.prompt_context + probe.prompt_len + 1)
        room = engine.cache_tokens - (probe.decodes + probe.prompts) * STATES * state_tokens
        return (
            longest <= engine.max_model_len
            and probe.decodes * (context - probe.shared_len + HEADROOM) + longest <= CACHE_SHARE * room
            and probe.decodes + probe.prompts <= engine.max_num_seqs
            and probe.decodes + probe.prompts * probe.prompt_len <= engine.max_num_batched_tokens
        )

    fitting = [each for each in _all(engine.max_num_batched_tokens) if fits(*each)]
    behind_prefixes = ([each for each in _behind_prefix(length) if fits(*each)] for length in SHARED_LENS)
    fitting += next(filter(None, behind_prefixes), [])
    return sorted(fitting, key=lambda each: (each[0], -each[1].decodes))


def _all(budget: int) -> Iterator[tuple[int, Probe]]:
    for context, batches in BATCHES.items():
        yield from ((context, Probe(decodes=batch)) for batch in batches)
    for (context, batch), lengths in (MIXED | {(128, 1): ALONE}).items():
        yield from ((context, Probe(decodes=batch, prompts=1, prompt_len=length)) for length in lengths)
    for cached, lengths in CONTINUED.items():
        yield from ((128, Probe(decodes=1, prompts=1, prompt_len=length, prompt_context=cached)) for length in lengths)
    yield from ((0, Probe(prompts=budget // length, prompt_len=length)) for length in PACKED if not budget % length)


def _behind_prefix(shared_len: int) -> Iterator[tuple[int, Probe]]:
    context = shared_len + OWN_CONTEXT
    yield from ((context, Probe(decodes=batch, shared_len=shared_len)) for batch in SHARED_BATCHES)
    for batch, kinds in SHARED_MIXED.items():
        for prompts, length in kinds:
            probe = Probe(decodes=batch, prompts=prompts, prompt_len=length)
            yield context, replace(probe, prompt_context=shared_len, shared_len=shared_len)
