"""Compiles every GEMM kernel that a model can reach, before a request needs it."""

from collections.abc import Hashable

from relight.models.base import CausalLM
from relight.models.layers.experts import Experts, ExpertWeights
from relight.models.layers.linear import Linear
from relight.ops.weights import num_out_features

GEMM_ROWS = 1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192


def warm_up_gemms(model: CausalLM, tokens: int, logit_rows: int) -> None:
    """Run one layer of each kind with each number of rows that may select another kernel.

    A step has at most `tokens` rows, and the head scores at most `logit_rows`.
    """
    zeros = model.embedding.weight.new_zeros
    linears: dict[Hashable, Linear] = {}
    mixtures: dict[Hashable, Experts] = {}
    for module in model.modules():
        if isinstance(module, Experts):
            mixtures[gemm_kind(module.gate_up), gemm_kind(module.down)] = module
        elif isinstance(module, Linear) and not isinstance(module, ExpertWeights):
            linears[gemm_kind(module), module is model.lm_head] = module
    for linear in linears.values():
        for rows in row_counts(logit_rows if linear is model.lm_head else tokens):
            linear(zeros(rows, linear.in_features))
    for experts in mixtures.values():
        for rows in row_counts(tokens):
            experts(zeros(rows, experts.gate_up.in_features), zeros(rows, experts.num_experts))


def row_counts(max_rows: int) -> set[int]:
    return {min(rows, max_rows) for rows in GEMM_ROWS}


def gemm_kind(linear: Linear) -> Hashable:
    """Return a key that is equal for layers that run the same kernels."""
    pieces = tuple(
        (num_out_features(piece), getattr(piece, "group", 0), getattr(piece, "order", None) is None)
        for piece in linear.pieces
    )
    scheme = linear.quantized and linear.quantized.scheme
    return linear.in_features, pieces, scheme, linear.activation, linear.gated, linear.bias is None
