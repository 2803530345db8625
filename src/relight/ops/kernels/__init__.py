"""The Triton versions of the operations in `relight.ops.reference`, for compute capability 8.0 and up.

Every offset that grows with the batch or the cache is computed in 64 bits. Integers that change from step to step are
marked `do_not_specialize`, so that nothing compiles after the warm-up.

A kernel also fixes the order of each sum by position, and reads nothing back to the host, so that it can run in a CUDA
graph. `pdl` says when it may touch its inputs.

A decoder layer runs two norms, four GEMMs (`gemm`), RoPE fused with the KV cache write, and `paged_attention`. The SiLU
gate is fused into its GEMM's epilogue, unless cuBLAS runs that GEMM. `moe`, `lora` and `recurrent` describe the rest.
"""

from relight.ops.kernels.activation import activate, sigmoid_gate
from relight.ops.kernels.checksum import checksum_spans
from relight.ops.kernels.cutoffs import find_cutoffs
from relight.ops.kernels.encoder_attention import encoder_attention
from relight.ops.kernels.gemm import linear
from relight.ops.kernels.lora import add_lora, plan_lora
from relight.ops.kernels.moe import expert_linear, experts
from relight.ops.kernels.norms import norm, sandwich_norm
from relight.ops.kernels.paged_attention import attention, find_attention_lengths, min_saved_keys, plan_attention
from relight.ops.kernels.paged_attention.prefix_tasks import PREFIX_STATE_FLOATS
from relight.ops.kernels.paged_attention.tasks import DECODE_TOKENS
from relight.ops.kernels.recurrent import gated_delta_rule, shift_tokens
from relight.ops.kernels.recurrent.plan import find_delta_rule_positions, plan_delta_rule
from relight.ops.kernels.rope import rope_and_store
from relight.ops.kernels.sampling import sample, verify_drafts
from relight.ops.reference_encoder import plan_encoder_attention

__all__ = [
    "DECODE_TOKENS",
    "PREFIX_STATE_FLOATS",
    "activate",
    "add_lora",
    "attention",
    "checksum_spans",
    "encoder_attention",
    "expert_linear",
    "experts",
    "find_attention_lengths",
    "find_cutoffs",
    "find_delta_rule_positions",
    "gated_delta_rule",
    "linear",
    "min_saved_keys",
    "norm",
    "plan_attention",
    "plan_delta_rule",
    "plan_encoder_attention",
    "plan_lora",
    "rope_and_store",
    "sample",
    "sandwich_norm",
    "shift_tokens",
    "sigmoid_gate",
    "verify_drafts",
]
