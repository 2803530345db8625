"""Chooses a GEMM's kernel and tile, from its shape, the form of its weight and the GPU."""

from torch import Tensor

from relight.ops.kernels import device
from relight.ops.kernels.gemm import table, tuned
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.kernels.sizes import cdiv
from relight.ops.weights import MAX_PACKED_M, Fp8Weight, PackedWeight, Weight, num_out_features


def choose_tile(x: Tensor, weight: Weight, gated: bool, routing: ExpertRouting | None) -> Tile | None:
    """Return the tile that was measured for a GEMM, or else that of the rules.

    None stands for cuBLAS, for which a quantized weight is dequantized first.
    """
    (m, k), n, form, num_experts = x.shape, num_out_features(weight), _form(weight), 0
    if routing:
        m, n, num_experts = routing.num_rows, n // routing.num_experts, routing.num_experts
    measured = tuned.find(m, form, n, k, gated, num_experts) if x.itemsize == 2 else None
    if measured and _can_run(measured, x, weight, routing):
        return measured
    if form == "fp8_blockwise" and has_tables(x):
        tile = table.gemv_tile(m * n, k)
        if tile and _can_run(tile, x, weight, routing):
            return tile

    if not routing:
        tile = table.choose(m, n, k, gated, form) if has_tables(x) else _untuned_tile(x, n, form)
    elif has_tables(x) and form in ("fp8", "fp8_blockwise"):
        tile = table.first_fit(table.FP8_EXPERTS, cdiv(m, num_experts), n)
    else:
        tile = _portable_tile(x, cdiv(m, num_experts))
    if tile and not _can_run(tile, x, weight, routing):
        return Tile("streamed", tile.block_m, max(tile.block_m, 64), 128, max(tile.block_m // 16, 4), 4)
    return tile


def _can_run(tile: Tile, x: Tensor, weight: Weight, routing: ExpertRouting | None) -> bool:
    """Tell whether a tile's kernel can run a GEMM. Two of them need scales for whole blocks of 128."""
    if tile.kernel not in ("gemv", "specialized"):
        return True
    if not isinstance(weight, Fp8Weight) or weight.group != table.MAX_SCALED_K or x.shape[1] % weight.group:
        return False
    if tile.kernel == "gemv":
        return not routing.is_listed if routing else len(x) == 1  # one token
    return (not routing or routing.is_listed) and device.runs_gluon()


def has_tables(x: Tensor) -> bool:
    """Tell whether the measured tables serve this GPU and this dtype."""
    return device.properties().capability in (0, 90) and x.itemsize == 2


def quantizes_inputs(weight: Fp8Weight) -> bool:
    """Tell whether the GEMM runs as W8A8, which needs the FP8 tensor cores of compute capability 8.9 and up."""
    return weight.activations and device.properties().capability not in range(80, 89)


def _form(weight: Weight) -> table.Form:
    if isinstance(weight, Tensor):
        return "dense"
    if isinstance(weight, PackedWeight):
        return "int"  # FP4 takes about as many bytes and instructions as INT4, and so the same tiles
    if not quantizes_inputs(weight):
        return "w8a16"
    return "fp8_blockwise" if len(weight.scales) > 1 else "fp8"


def _untuned_tile(x: Tensor, n: int, form: table.Form) -> Tile | None:
    """Return the tile for a GPU or a dtype without measured tables, or None for cuBLAS, after any dequantization."""
    m, k = x.shape
    if form == "dense" or (form in ("int", "w8a16") and m > MAX_PACKED_M):
        return None
    tuned_tile = table.choose(m, n, k, False, form)
    return _portable_tile(x, m)._replace(split_k=bool(tuned_tile and tuned_tile.split_k))


def _portable_tile(x: Tensor, m: float) -> Tile:
    """Return a tile for `m` rows that fits every supported GPU."""
    tile = table.first_fit(table.PORTABLE, m, 0) if x.itemsize == 2 else None
    return tile or table.FLOAT32_TILE
