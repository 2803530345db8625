"""Times Relight's gated delta rule at a layer of Qwen3.8 27B, and fla-core's: `python -m benchmarks.delta_rule`.

Relight's times include the convolution, the gated norm and the writes of tails and states. fla-core's kernels, which
need the `fla` extra, get inputs that are already convolved and leave out the norm. Their first run tunes them, which
`--no-fla` saves.
"""

import argparse
import importlib.util
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.timing import Stopwatch
from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, Recurrent
from relight.ops import kernels
from relight.ops.layout import StateCache, StateMetadata, StateRuns
from relight.ops.settings import DeltaRuleWeights

KEY_HEADS, HEADS, DIM = 16, 48, 128
SPEC = Recurrent(KEY_HEADS, DIM, HEADS // KEY_HEADS, DIM, conv_width=4)
PARTS, SEGMENTS_PER_PART, SEGMENT_BYTES = 32, 32, 4096
STATE_SEGMENTS = KEY_HEADS * -(-SPEC.state_bytes(2) // SEGMENT_BYTES)  # of one layer
TAIL_SEGMENTS = KEY_HEADS * -(-SPEC.tail_bytes(2) // SEGMENT_BYTES)
DEVICE = "cuda"
Layer = Callable[[int], object]

# Each step is (sequences, tokens of each).
STEPS = {
    "decode, 1": (1, 1),
    "decode, 16": (16, 1),
    "decode, 64": (64, 1),
    "decode, 256": (256, 1),
    "verify 5, 16": (16, 5),
    "prefill, 4,096": (1, 4096),
    "prefill, 8 x 512": (8, 512),
}


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=torch.bfloat16)


def relight(num_sequences: int, length: int, num_layers: int) -> Layer:
    """Prepare a step whose tails have every length in turn, and in which each sequence writes its last new state."""
    pages_each = -(-num_layers * STATE_SEGMENTS // (PARTS * SEGMENTS_PER_PART))
    pages = np.random.default_rng(0).permutation(3 * num_sequences * pages_each).reshape(-1, pages_each)
    page_table = np.zeros((pages.size, pages_each), np.int32)
    page_table[pages[:, 0]] = pages
    segments = randn(PARTS, pages.size, SEGMENTS_PER_PART, SEGMENT_BYTES // 2).view(torch.uint8)
    caches = [StateCache(segments, SPEC, n * STATE_SEGMENTS, n * TAIL_SEGMENTS) for n in range(num_layers)]

    states, tails, new_states = pages[:, 0].reshape(3, -1)
    state_positions = np.full(num_sequences, 1024)
    starts = state_positions + (8 + np.arange(num_sequences)) % STATE_INTERVAL
    last_positions = (starts + length) // STATE_INTERVAL * STATE_INTERVAL
    writes = np.zeros((2, num_sequences, MAX_STATE_WRITES), np.int64)
    writes[:, :, 0] = np.where(last_positions > state_positions, [last_positions, new_states], 0)
    plan = kernels.plan_delta_rule(StateRuns(starts, starts + length, state_positions, states, tails, *writes))
    num_decodes = num_sequences * length if length <= kernels.DECODE_TOKENS else 0
    metadata = StateMetadata(*(torch.from_numpy(each).to(DEVICE) for each in (page_table, plan)), num_decodes)

    widths = [KEY_HEADS * SPEC.channels, HEADS * DIM, HEADS, HEADS]
    inputs = randn(num_sequences * length, sum(widths)).split(widths, dim=1)
    weights = DeltaRuleWeights(randn(SPEC.conv_width, widths[0]), randn(HEADS) - 3, randn(HEADS), randn(DIM), 1e-6)
    return lambda layer: kernels.gated_delta_rule(*inputs, weights, caches[layer], metadata)


def fla(num_sequences: int, length: int, num_layers: int) -> Layer:
    """Prepare the same step for the recurrent kernel if it is a decode, and otherwise for the chunked ones."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    kernel = fused_recurrent_gated_delta_rule if length <= kernels.DECODE_TOKENS else chunk_gated_delta_rule
    q, k, v = (randn(num_sequences, length, heads, DIM) for heads in (KEY_HEADS, KEY_HEADS, HEADS))
    g, beta = -0.1 * randn(num_sequences, length, HEADS).float().abs(), randn(num_sequences, length, HEADS).sigmoid()
    states = torch.randn(num_layers, num_sequences, HEADS, DIM, DIM, device=DEVICE)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda layer: kernel(q, k, v, g=g, beta=beta, initial_state=states[layer], **options)


def time_layer(stopwatch: Stopwatch, prepare: Callable[[int, int, int], Layer], step: tuple[int, int]) -> float:
    """Return the microseconds for one layer. There are enough layers that none finds its states in the L2 cache."""
    num_layers = 48 if step == (1, 1) else 4
    layer = prepare(*step, num_layers)

    def work() -> None:
        for number in range(num_layers):
            layer(number)

    return stopwatch.microseconds(work, warm_seconds=0.1) / num_layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-fla", action="store_true", help="time Relight alone")
    has_fla = not parser.parse_args().no_fla and importlib.util.find_spec("fla") is not None
    stopwatch = Stopwatch()
    print(f"Microseconds for one layer, in bfloat16 on {torch.cuda.get_device_name()}")
    for prepare in (relight, fla) if has_fla else (relight,):
        for name, step in STEPS.items():
            print(f"{prepare.__name__:<10}{name:<20}{time_layer(stopwatch, prepare, step):>10,.1f}", flush=True)


if __name__ == "__main__":
    main()
