"""Reads each call of the attention interface, and refuses one that the paged attention would not reproduce."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relight.core.fallback import AttentionCall
from relight.core.model import LayerSpec, Paged
from relight.fallback.judge.dataflow import Value
from relight.fallback.judge.probing import agree, random_like, run_smooth
from relight.fallback.judge.trace import Attention, Trace
from relight.fallback.layers import SINKS
from relight.fallback.skeleton import UnfitError

# The mask says all that `sliding_window` and the positions do. The others pass through from the model's own arguments.
APPLIED = {"scaling", "softcap", SINKS, "sliding_window", "position_ids", "cache_position", "return_dict", "use_cache"}
EAGER_FUNCTION = "eager_attention_forward"  # a global of each model's file
OFF = None, False, 0
PROBED_TOKENS = 5
PROBED_ROWS = 16  # of a mask, besides those at its ends and at the window's edge


def read_attention(trace: Trace, max_positions: int) -> list[tuple[LayerSpec, AttentionCall]]:
    """Describe every call, in order."""
    if not trace.attention:
        raise UnfitError("it never calls the attention interface")
    windows: dict[int, int] = {}
    layers = []
    for call in trace.attention:
        place = trace.place(call.value.module)
        _check_arguments(call, trace, place)
        if call.mask is None:
            raise UnfitError(f"it gives attention a mask of its own making, or none, in {place}")
        if id(call.mask) not in windows:
            windows[id(call.mask)] = _find_window(call.mask["mask_function"], max_positions, place)
        _, heads, _, head_dim = call.value.arguments["q"].tensor.shape
        kv_heads = call.value.arguments["k"].tensor.shape[1]
        scale = call.settings.get("scaling")
        settings = AttentionCall(
            float(head_dim**-0.5 if scale is None else scale), float(call.settings.get("softcap") or 0)
        )
        _check_against_eager(call, settings, place)
        layer = LayerSpec(heads, head_dim, None, Paged(kv_heads, head_dim, windows[id(call.mask)]))
        layers.append((layer, AttentionCall(settings.scale, settings.cap, _can_fuse_rope(call))))
    return layers


def _check_arguments(call: Attention, trace: Trace, place: str) -> None:
    q, k, v = (call.value.arguments[name].tensor for name in "qkv")
    is_batch = all(each.dim() == 4 and (len(each), each.shape[2]) == (1, trace.num_tokens) for each in (q, k, v))
    if (
        not is_batch
        or k.shape[1] != v.shape[1]
        or q.shape[1] % k.shape[1]
        or not q.shape[3] == k.shape[3] >= v.shape[3]
    ):
        raise UnfitError(f"its queries, keys and values have shapes that the paged cache cannot hold, in {place}")
    for name, setting in call.settings.items():
        is_off = not isinstance(setting, Tensor) and setting in OFF
        if name not in APPLIED and not is_off and (name, setting) != ("is_causal", True):
            raise UnfitError(f"it passes `{name}` to attention, which would not be applied, in {place}")
    if any(isinstance(call.settings.get(name), Tensor) for name in ("scaling", "softcap")):
        raise UnfitError(f"it scales attention by a tensor, in {place}")
    sinks = call.settings.get(SINKS)
    if sinks is not None and not (isinstance(sinks, nn.Parameter) and sinks.shape == q.shape[1:2]):
        raise UnfitError(f"its attention sinks are not a parameter with one number for each head, in {place}")


def _find_window(mask_function: Callable[..., Tensor], max_positions: int, place: str) -> int:
    """Return how many keys a query sees, or 0 for all, from rows of the mask over all of the model's positions."""
    keys, zero = torch.arange(max_positions), torch.tensor(0)
    refusal = UnfitError(f"its attention mask is neither causal nor a sliding window, in {place}")

    def visible(query: int) -> Tensor:
        try:
            row = mask_function(zero, zero, torch.tensor(query), keys)
        except (RuntimeError, IndexError):  # it holds tensors of the pass
            raise refusal from None
        if row.is_meta:
            raise refusal
        return row.expand(max_positions)

    window = int(visible(max_positions - 1).sum())
    spread = torch.randint(max_positions, (PROBED_ROWS,), generator=torch.Generator().manual_seed(0)).tolist()
    for query in {0, 1, window - 1, window, window + 1, max_positions - 1, *spread}:
        if 0 <= query < max_positions and not visible(query).equal((keys <= query) & (keys > query - window)):
            raise refusal
    return window if window < max_positions else 0


def _check_against_eager(call: Attention, settings: AttentionCall, place: str) -> None:
    """Compare with the model's own attention function, which may do more than its arguments tell."""
    files = (vars(sys.modules[kind.__module__]) for kind in type(call.module).__mro__)
    eager = next((file[EAGER_FUNCTION] for file in files if EAGER_FUNCTION in file), None)
    if eager is None:
        raise UnfitError(f"it has no `{EAGER_FUNCTION}` to compare the paged attention with, in {place}")
    generator = torch.Generator().manual_seed(0)
    module = copy.copy(call.module)
    stand_ins: dict[Tensor | None, Any] = {
        own: random_like(own.shape, generator) for own in call.module.parameters(recurse=False)
    }
    module._parameters = {name: stand_ins.get(own) for name, own in call.module._parameters.items()}
    shapes = (call.value.arguments[name].tensor.shape for name in "qkv")
    q, k, v = (random_like((1, heads, PROBED_TOKENS, size), generator) for _, heads, _, size in shapes)
    q *= 8 / settings.scale / q.shape[3] ** 0.5  # scores large enough for a cap to show
    mask = torch.full((1, 1, PROBED_TOKENS, PROBED_TOKENS), -torch.inf).triu(1)
    given = {name: stand_ins.get(each) if isinstance(each, Tensor) else each for name, each in call.settings.items()}
    theirs = run_smooth(eager, module, q, k, v, mask, **given)
    if theirs is None or not agree(theirs[0], _attend(q, k, v, mask, settings, given.get(SINKS))):
        raise UnfitError(f"its own attention function computes something that would not be applied, in {place}")


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, settings: AttentionCall, sinks: Tensor | None) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * settings.scale
    if settings.cap:
        scores = (scores / settings.cap).tanh() * settings.cap
    total = (scores + mask).logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None, None])
    return ((scores + mask - total).exp() @ v).transpose(1, 2)


def _can_fuse_rope(call: Attention) -> bool:
    """Say whether the queries and keys come straight from a rotation that the cache's kernel can do in its place."""
    if len(call.rotations) != 1:
        return False
    [rotation] = call.rotations
    is_direct = rotation.end == call.start and rotation.results == [call.value.arguments[name] for name in "qk"]
    if not is_direct or any(result.readers != [call.value] for result in rotation.results):
        return False
    tensors: list[Any] = list(rotation.args[:4])
    others = [*rotation.args[4:], *rotation.kwargs.values()]
    if len(tensors) < 4 or any(isinstance(each, Value | Tensor) for each in others):
        return False
    if not all(isinstance(each, Value) for each in tensors) or any(each.content is None for each in tensors[2:]):
        return False
    generator = torch.Generator().manual_seed(0)
    q, k = (random_like(each.tensor.shape, generator) for each in tensors[:2])
    cos, sin = (each.content.float() for each in tensors[2:])
    if q.dim() != 4 or cos.shape != sin.shape or cos.shape[:-1] != (1, q.shape[2]) or cos.shape[2] > q.shape[3]:
        return False
    theirs = run_smooth(rotation.function, q, k, cos, sin, *rotation.args[4:], **rotation.kwargs)
    return theirs is not None and all(map(agree, theirs, (_rotate(each, cos, sin) for each in (q, k))))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate as `rope_and_store` does, which takes the first half of the angles for both halves of a head."""
    half = cos.shape[2] // 2
    low, high, rest = x.tensor_split([half, 2 * half], -1)
    cos, sin = cos[..., :half], sin[..., :half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
