"""Follows the tokens' axis through each operation, and finds those that would let one token reach another.

The number of tokens is a prime that divides none of the model's sizes, so a shape shows where that axis is. Only the
operations listed here may touch a tensor that has it: an unknown one is taken to mix.
"""

import math
from collections.abc import Callable

import torch

from relight.fallback.judge.dataflow import Value

RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
# These keep each number with its token, provided that the result still has the tokens' axis, once.
KEEP_ROWS = {
    *("permute", "transpose", "t", "unsqueeze", "squeeze", "expand", "repeat", "alias", "detach", "slice", "select"),
    *("split", "split_with_sizes", "unbind", "cat", "stack", "clone", "_to_copy", "copy", "fill", "zero"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "masked_fill", "view_as_real", "view_as_complex", "polar"),
    *("mm", "bmm", "addmm", "baddbmm", "native_layer_norm", "_fused_rms_norm", "floor_divide"),
    *("gelu", "softplus", "log_sigmoid_forward", "leaky_relu", "hardtanh", "elu"),
    *("linear", "attention", "experts"),
}
# These work along their `dim` or `dims` alone.
ALONG_DIMS = {
    *("sum", "mean", "prod", "var", "std", "var_mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("linalg_vector_norm", "logsumexp", "_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "topk"),
    *("sort", "gather", "scatter", "scatter_add", "index_select", "flip", "roll", "glu"),
}
# These give every token the same row, whatever the tensor that they take their type from.
FILLS = {"empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full"}
BROADCASTS = {"expand", "repeat"}
# These compute nothing. Which of them run depends on the strides, and so on whether there is more than one token.
LAYOUTS = {*RESHAPES, *BROADCASTS, "clone", "alias", "detach", "unsqueeze", "squeeze", "permute", "transpose", "t"}


def mark(value: Value, num_tokens: int, place: Callable[[str], str]) -> None:
    """Set a new value's `per_token` and `fault`, from those of its inputs. `place` names a module."""
    inputs = [] if value.op in FILLS else value.inputs
    value.fault = next((each.fault for each in inputs if each.fault), None)
    if value.fault:
        return
    sizes = [size for size in value.tensor.shape if size and size % num_tokens == 0]
    value.per_token = sizes == [num_tokens]
    if value.writes_to_model:
        value.fault = f"it keeps a state from one pass to the next, in {place(value.module)}"
    elif any(each.per_token for each in inputs):
        if not (value.per_token and _keeps_tokens_apart(value, num_tokens)):
            value.fault = f"it mixes tokens outside the attention interface, with `{value.op}` in {place(value.module)}"
    elif sizes and not (value.per_token and value.op in {*FILLS, *BROADCASTS, "input"}):
        value.fault = f"it takes a token's index in the step for its position, in {place(value.module)}"


def _keeps_tokens_apart(value: Value, num_tokens: int) -> bool:
    if value.is_pointwise or value.op in KEEP_ROWS:
        return True
    if value.op == "embedding":
        return not value.arguments["weight"].per_token
    source = value.arguments.get("self")
    if not isinstance(source, Value):
        return False
    if not source.per_token:  # Each token looks something up in a table.
        return value.op in ("index", "index_select", "gather")
    shape = source.tensor.shape
    axis = shape.index(num_tokens)
    if value.op in RESHAPES:
        new_shape = value.tensor.shape
        return math.prod(shape[:axis]) == math.prod(new_shape[: new_shape.index(num_tokens)])
    if value.op in ALONG_DIMS:
        dims = value.arguments.get("dim", value.arguments.get("dims", -1 if value.op in ("topk", "sort") else None))
        dims = [dims] if isinstance(dims, int) else dims or []
        return bool(dims) and axis not in {dim % len(shape) for dim in dims}
    if value.op == "index":
        indices = value.arguments["indices"]
        return axis >= len(indices) or indices[axis] is None
    if value.op == "index_put":  # as in `tokens[tokens == image] = 0`
        [mask, *others], written = value.arguments["indices"], value.arguments["values"]
        return bool(mask) and not others and mask.tensor.dtype == torch.bool and written.tensor.dim() == 0
    if value.op == "constant_pad_nd":  # The pads come in pairs, from the last axis backwards.
        return not any(value.arguments["pad"][2 * (len(shape) - 1 - axis) :][:2])
    return False
