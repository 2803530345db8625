"""Reads the `quantization_config` of compressed-tensors, whose groups of modules each have a scheme."""

import re

from relight.core import checks
from relight.core.quantization import Quantization, Rule, Scheme
from relight.front.checkpoint.quantization.patterns import HEAD, PLAIN_NAME, any_of, regex
from relight.front.checkpoint.quantization.settings import (
    Settings,
    block_size,
    group_size,
    module_names,
    one_of,
    refuse_if_set,
    section,
)


def read_compressed_tensors(settings: Settings) -> Quantization:
    refuse_if_set(settings, "transform_config", "moe_sparsity_config")
    if section("sparsity_config", settings.get("sparsity_config", {})).get("format", "dense") != "dense":
        refuse_if_set(settings, "sparsity_config")
    if cache := section("kv_cache_scheme", settings.get("kv_cache_scheme", {})):
        _fp8_numbers(cache, "kv_cache_scheme.")
        one_of(cache, "strategy", "tensor", default="tensor", within="kv_cache_scheme.")
        one_of(cache, "dynamic", False, default=False, within="kv_cache_scheme.")
    targets: dict[str, Scheme] = {}
    fp4_inputs_rounded = False
    for name, group in section("config_groups", settings.get("config_groups", {})).items():
        group = {"format": settings.get("format")} | section(name, group)
        scheme = _scheme(group, f"{name}.")
        targets |= dict.fromkeys(module_names(group, "targets"), scheme)
        fp4_inputs_rounded |= scheme.is_fp4 and "input_activations" in group
    if not targets and not cache:
        checks.refuse("config_groups", "at least one group with targets", settings.get("config_groups"))
    ignored = module_names(settings, "ignore")
    plain = {name for name in ignored if PLAIN_NAME.fullmatch(name) and name != "Linear" and not re.match(HEAD, name)}
    rules = [Rule(_target("ignore", name), None) for name in ignored if name not in plain]
    if plain:
        rules.append(Rule(f"{any_of(plain)}$", None))
    # The more specific target wins: a name, then an expression, then the class.
    for name in sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"), name)):
        if name[:1].isupper() and name != "Linear":
            checks.refuse("targets", "'Linear', or the names of linear layers", name)
        rules.append(Rule(_target("targets", name), targets[name]))
    return Quantization("compressed-tensors", rules, cache_scales=bool(cache), fp4_inputs_rounded=fp4_inputs_rounded)


def _scheme(group: Settings, within: str) -> Scheme:
    refuse_if_set(group, "output_activations")
    weights, inside = section(f"{within}weights", group.get("weights")), f"{within}weights."
    inputs = section(f"{within}input_activations", group.get("input_activations", {}))
    implied = _implied_strategy(weights)
    if group.get("format") == "int-quantized":
        return _w8a8_scheme(weights, inputs, implied, within)
    if weights.get("type") == "float" and weights.get("num_bits") == 4:
        return _fp4_scheme(group, weights, within)
    if inputs:
        _fp8_numbers(inputs, f"{within}input_activations.")
    if one_of(weights, "type", "int", "float", default="int", within=inside) == "int":
        refuse_if_set(group, "input_activations")
        one_of(group, "format", "pack-quantized")
        grouped = one_of(weights, "strategy", "group", "channel", default=implied, within=inside) == "group"
        order = one_of(weights, "actorder", False, True, "weight", "static", "group", "dynamic", default=False)
        return Scheme(
            "pack-quantized",
            bits=one_of(weights, "num_bits", 4, 8, within=inside),
            group=group_size(weights, "group_size") if grouped else None,
            symmetric=checks.flag(f"{inside}symmetric", weights.get("symmetric", True)),
            reordered=grouped and order in (True, "group", "dynamic"),
        )
    _fp8_numbers(weights, inside)
    one_of(group, "format", "float-quantized", "naive-quantized")
    strategy = one_of(weights, "strategy", "tensor", "channel", "block", default=implied, within=inside)
    if strategy == "block":
        block, width = block_size(weights, "block_structure")
        return Scheme("fp8", group=width, block=block, activations=bool(inputs))
    return Scheme("fp8", block=1 if strategy == "channel" else None, activations=bool(inputs))


def _implied_strategy(weights: Settings) -> str:
    """Return the strategy of weights that name none, which follows from their `group_size`."""
    if "group_size" not in weights:
        return "tensor"
    return "channel" if weights["group_size"] == -1 else "group"


def _w8a8_scheme(weights: Settings, inputs: Settings, implied_strategy: str, within: str) -> Scheme:
    """Describe 8-bit integer weights whose activations were meant to be integers too. The kernels round none."""
    inside = f"{within}weights."
    for numbers, where in (weights, inside), (inputs, f"{within}input_activations."):
        one_of(numbers, "type", "int", default="int", within=where)
        one_of(numbers, "num_bits", 8, default=8, within=where)
    one_of(weights, "symmetric", True, default=True, within=inside)
    one_of(weights, "actorder", False, "weight", "static", default=False, within=inside)
    grouped = one_of(weights, "strategy", "group", "channel", default=implied_strategy, within=inside) == "group"
    return Scheme("int-quantized", group=group_size(weights, "group_size") if grouped else None)


def _fp4_scheme(group: Settings, weights: Settings, within: str) -> Scheme:
    """Describe NVFP4 or MXFP4 weights. However their inputs were meant to be rounded, the kernels round none."""
    inside = f"{within}weights."
    format = one_of(group, "format", "nvfp4-pack-quantized", "mxfp4-pack-quantized", within=within)
    scheme = Scheme.fp4(format)
    one_of(weights, "group_size", scheme.group, within=inside)
    one_of(weights, "strategy", "tensor_group" if scheme.numbers == "nvfp4" else "group", within=inside)
    one_of(weights, "symmetric", True, default=True, within=inside)
    one_of(weights, "actorder", False, "weight", "static", default=False, within=inside)
    return scheme


def _fp8_numbers(settings: Settings, within: str) -> None:
    one_of(settings, "type", "float", default="int", within=within)
    one_of(settings, "num_bits", 8, default=8, within=within)
    one_of(settings, "symmetric", True, default=True, within=within)


def _target(setting: str, name: str) -> str:
    if name.startswith("re:"):
        return regex(setting, name.removeprefix("re:"))
    if name == "Linear":
        return ""  # which matches every module
    return HEAD if re.match(HEAD, name) else re.escape(name) + "$"
