"""Fills each of a model's parameters exactly once. Anything missing, unknown, repeated or misshapen is refused."""

import torch
from torch import Tensor, nn

from relight.models.experts import Experts
from relight.models.layers import CausalLM, PagedAttention
from relight.models.linear import Linear
from relight.models.quantized.formats import INTEGER_READERS, SCALARS, Source, divisors_name, read_fp8
from relight.models.quantized.parameters import IntegerWeights, Places, Quantized, quantize_lines
from relight.models.stored import Stored

HEAD = "lm_head.weight"
# The names that writers give the scales of a layer's keys and of its values, below its attention module.
CACHE_SCALES = [
    ("k_scale", "v_scale"),
    ("kv_scale", "kv_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
]


def fill_from_checkpoint(model: CausalLM, stored: Stored) -> None:
    tied = model.spec.tied_head and model.lm_head.quantized is None
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            _unstack_experts(module, path, stored)
        elif isinstance(module, Linear):
            if not (tied and module is model.lm_head):
                fill_linear(module, path, stored)
        elif isinstance(module, PagedAttention):
            _fill_cache_scales(module, path, stored)
        elif tied and module is model.embedding:
            _fill_tied(model.embedding.weight, f"{path}.weight", stored)
        elif not isinstance(module, Quantized):
            _fill_plain(module, path, stored)
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            _check_orders(module, path, stored)
    stored.check_all_taken()


def has_cache_scales(model: CausalLM, stored: Stored) -> bool:
    paths = (path for path, module in model.named_modules() if isinstance(module, PagedAttention))
    return any(_cache_scale_names(path, stored)[0] in stored for path in paths)


def _fill_plain(module: nn.Module, path: str, stored: Stored) -> None:
    for kind, parameter in module.named_parameters(prefix=path, recurse=False):
        parameter.copy_(stored.take(kind, parameter.shape))


def _fill_tied(weight: Tensor, name: str, stored: Stored) -> None:
    """Either name may stand for the pair."""
    weight.copy_(stored.take(HEAD if HEAD in stored and name not in stored else name, weight.shape))
    if HEAD in stored and not torch.equal(stored.take(HEAD, weight.shape).to(weight), weight):
        stored.refuse(
            HEAD, "differs from the embedding, but the config ties them; set tie_word_embeddings to false to use it"
        )


def fill_linear(layer: Linear, path: str, stored: Stored) -> None:
    device = next(layer.parameters()).device
    targets = None if layer.lines is None else torch.tensor(layer.lines, device=device).argsort()
    stop = 0
    for part, (module, lines) in enumerate(zip(layer.stored_modules(path), layer.heights, strict=True)):
        start, stop = stop, stop + lines
        places = slice(start, stop) if targets is None else targets[start:stop]
        if layer.quantized is None:
            dense = _dense(layer, module, lines, stored)
            layer.weight[places] = dense if targets is None else dense.to(layer.weight)  # a slice needs no copy
        else:
            _fill_quantized(layer, layer.quantized, part, module, places, stored)
        if layer.bias is not None:
            layer.bias[places] = stored.take(f"{module}.bias", (lines,)).to(layer.bias)
    if layer.divisors is not None:
        layer.divisors.copy_(stored.take(divisors_name(path), layer.divisors.shape))
        if not (layer.divisors.isfinite() & (layer.divisors > 0)).all():
            stored.refuse(divisors_name(path), "has scales that are not positive and finite; the checkpoint is damaged")


def _dense(layer: Linear, module: str, lines: int, stored: Stored) -> Tensor:
    if layer.transposed:
        return stored.take(f"{module}.weight", (layer.inputs, lines)).T
    return stored.take(f"{module}.weight", (lines, layer.inputs))


def _fill_quantized(layer: Linear, weights: Quantized, part: int, module: str, places: Places, stored: Stored) -> None:
    """Every quantized format has an orientation of its own, also for a layer whose dense weight is transposed."""
    scheme, lines, scales = weights.scheme, layer.heights[part], weights.matrix[1]
    source = Source(stored, module, scheme, lines, layer.inputs, scales.device, scales.dtype)
    if isinstance(weights, IntegerWeights):
        codes, scales, zeros, order = INTEGER_READERS[scheme.format](source)
        weights.put(places, codes, scales, zeros)
        if weights.orders is not None and order is not None:
            weights.orders[part] = order
    elif scheme.format == "fp8":
        weights.put(places, *read_fp8(source))
    else:
        values, scales = quantize_lines(_dense(layer, module, lines, stored), source.device)
        if not scales.isfinite().all():
            source.refuse("weight", "has values that are not finite; the checkpoint is damaged")
        weights.put(places, values, scales)
    if layer.bias is None and scheme.format != "dense":
        source.skip_zeros("bias", "the config gives this layer no bias", (lines,))


def _unstack_experts(experts: Experts, path: str, stored: Stored) -> None:
    """transformers can save all of a layer's experts as two tensors, as it holds them."""
    for name, stack in ("gate_up_proj", experts.gate_up), ("down_proj", experts.down):
        for suffix in "", "_scale_inv":
            if (whole := f"{path}.{name}{suffix}") in stored:
                stored.unstack(whole, [f"{path}.{part}.weight{suffix}" for part in stack.parts])


def _check_orders(experts: Experts, path: str, stored: Stored) -> None:
    """An expert's gate and up matrices see the same inputs, so a quantizer gives them the same order."""
    weights = experts.gate_up.quantized
    if isinstance(weights, IntegerWeights) and weights.orders is not None:
        kind = "weight_g_idx" if weights.scheme.format == "pack-quantized" else "g_idx"
        for expert in (weights.orders[::2] != weights.orders[1::2]).any(1).nonzero().flatten().tolist():
            gate, up = list(experts.gate_up.parts)[2 * expert : 2 * expert + 2]
            stored.refuse(f"{path}.{up}.{kind}", f"differs from that of {gate}, which is not supported in an expert")


def _cache_scale_names(path: str, stored: Stored) -> list[str]:
    pairs = [[f"{path.rpartition('.')[0]}.{kind}" for kind in pair] for pair in CACHE_SCALES]
    return next((pair for pair in pairs if pair[0] in stored), pairs[0])


def _fill_cache_scales(attention: PagedAttention, path: str, stored: Stored) -> None:
    """A cache of 16 bits needs no scales, so there they are only checked."""
    names = _cache_scale_names(path, stored)
    if attention.cache_scales is None and names[0] not in stored:
        return
    scales = {name: float(stored.take(name, *SCALARS)) for name in dict.fromkeys(names)}
    for name, scale in scales.items():
        if not 0 < scale < torch.inf:
            stored.refuse(name, f"is {scale}, but a scale must be positive and finite")
    if attention.cache_scales is not None:
        attention.cache_scales.copy_(torch.tensor([scales[name] for name in names]))
