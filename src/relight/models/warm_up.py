"""Compiles every GEMM kernel that a model can reach, before a request needs it."""

from collections.abc import Hashable

from relight.models.base import CausalLM
from relight.models.layers.experts import Experts, ExpertWeights
from relight.models.layers.linear import Linear
from relight.ops.weights import num_out_features

GEMM_ROWS = 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048


def warm_up_gemms(model: CausalLM, tokens: int, logit_rows: int) -> None:
    """Each kind of matrix with each number of rows that may select another kernel."""
    zeros, head = model.embedding.weight.new_zeros, model.lm_head if model.shard.is_last else None
    linears = (
        module for module in model.modules() if isinstance(module, Linear) and not isinstance(module, ExpertWeights)
    )
    for linear in {(_kind(each), each is head): each for each in linears}.values():
        max_rows = logit_rows if linear is head else tokens
        for rows in {min(rows, max_rows) for rows in GEMM_ROWS}:
            linear(zeros(rows, linear.in_features))
    mixtures = (module for module in model.modules() if isinstance(module, Experts))
    for experts in {(_kind(each.gate_up), _kind(each.down)): each for each in mixtures}.values():
        for rows in {min(rows, tokens) for rows in GEMM_ROWS}:
            experts(zeros(rows, experts.gate_up.in_features), zeros(rows, experts.num_experts))


def _kind(linear: Linear) -> Hashable:
    """Layers of one kind run the same kernels."""
    pieces = tuple(
        (num_out_features(piece), getattr(piece, "group", 0), getattr(piece, "order", None) is None)
        for piece in linear.pieces
    )
    scheme = linear.quantized and linear.quantized.scheme
    return linear.in_features, pieces, scheme, linear.activation, linear.gated, linear.bias is None
