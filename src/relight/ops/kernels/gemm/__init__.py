"""Weight products. With 16-bit weights on compute capability 9.0, a row's result does not depend on the other rows.

Every kernel there, cuBLAS's included, adds a row's products in one chain from first to last, whatever its tile.
Other cards and float32 have no measured table, and take cuBLAS as it comes.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.ops.kernels import card, fp8
from relight.ops.kernels.activation import activate
from relight.ops.kernels.gemm import integers, streamed, table, tiled
from relight.ops.kernels.gemm.epilogue import Scales
from relight.ops.kernels.gemm.placement import Routes
from relight.ops.kernels.gemm.table import Tile
from relight.ops.weights import Fp8Weight, IntWeight, Weight, num_out_features


def linear(x: Tensor, matrix: Weight, bias: Tensor | None, gated: bool) -> Tensor:
    (rows, depth), lines = x.shape, num_out_features(matrix)
    measured = card.describe().capability in (0, 90) and x.itemsize == 2
    if isinstance(matrix, Fp8Weight):
        form: table.Form = "blocks" if len(matrix.scales) > 1 else "floats"
        tile = table.choose(rows, lines, depth, gated, form) if measured and matrix.activations else None
        if _narrows_inputs(matrix) or rows <= table.MAX_WIDENED_ROWS:
            return multiply(x, matrix, bias, gated, tile or _for_any_card(x, rows))
        matrix = fp8.expand(matrix, x.dtype)
    elif isinstance(matrix, IntWeight):
        x = x if matrix.order is None else integers.reorder(x, matrix.order)
        if tile := table.choose(rows, lines, depth, gated, "integers"):
            return multiply(x, matrix, bias, gated, tile if measured else _for_any_card(x, rows, tile.splits))
        matrix = integers.expand(matrix, depth)
    if measured:
        if tile := table.choose(rows, lines, depth, gated, "dense"):
            return multiply(x, matrix, bias, gated, tile)
        _forbid_split_sums()
    product = F.linear(x, matrix, bias)
    return activate(product, "silu", True) if gated else product


def routed(x: Tensor, matrix: Weight, gated: bool, routes: Routes) -> Tensor:
    """Each row by its own expert's part of a stack of matrices."""
    return multiply(x, matrix, None, gated, _for_any_card(x, routes.rows / routes.experts), routes)


def multiply(
    x: Tensor, matrix: Weight, bias: Tensor | None, gated: bool, tile: Tile, routes: Routes | None = None
) -> Tensor:
    rows, lines = (
        (routes.rows, num_out_features(matrix) // routes.experts) if routes else (len(x), num_out_features(matrix))
    )
    out, scales = x.new_empty(rows, lines // (1 + gated)), Scales()
    if isinstance(matrix, IntWeight):
        integers.multiply(x, matrix, bias, out, gated, tile, routes)
        return out
    if isinstance(matrix, Fp8Weight):
        scales = Scales(lines=matrix.scales)
        if len(matrix.scales) > 1:  # a tile keeps within a group
            scales = scales._replace(group_stride=matrix.scales.stride(0), group=matrix.group)
            tile = tile._replace(depth=math.gcd(tile.depth, matrix.group))
        if _narrows_inputs(matrix):
            x, row_scales = fp8.quantize_rows(x)
            scales = scales._replace(rows=row_scales)
        matrix = fp8.for_kernels(matrix.values)
    if tile.kernel == "streamed":
        streamed.multiply(x, matrix, scales, bias, out, gated, tile, routes)
    else:
        tiled.multiply(x, matrix, scales, bias, out, gated, tile)
    return out


def _narrows_inputs(matrix: Fp8Weight) -> bool:
    return matrix.activations and card.describe().capability not in range(80, 89)


def _for_any_card(x: Tensor, rows: float, splits: int = 1) -> Tile:
    tile = table.first_fit(table.ROUTED, rows, 0) if x.itemsize == 2 else None
    return (tile or table.FLOAT32)._replace(splits=splits)


@functools.cache
def _forbid_split_sums() -> None:
    """For the whole process. Only cuBLASLt obeys, and torch warns whoever asks for it.

    Where cuBLASLt fails, torch turns to plain cuBLAS, which then raises rather than add in another order.
    """
    if torch.cuda.is_available():
        if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
            torch.backends.cuda.preferred_blas_library("cublaslt")
        matmul = torch.backends.cuda.matmul
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False, False
