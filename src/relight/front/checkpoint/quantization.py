"""Reads a checkpoint's `quantization_config`. A setting that would change the arithmetic is honoured or refused."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.quantization import IN_A_LAYER, MIN_GROUP, Quantization, Rule, Scheme
from relight.front.checkpoint.hub import quantization_settings, read_json

Settings = dict[str, Any]

# Checkpoints from before transformers knew their formats have the settings in a file of their own.
SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
HEAD = r"(.*\.)?lm_head$"
PLAIN_NAME = re.compile(r"\w+(\.\w+){0,31}")  # a module's name, as opposed to a regular expression
PER_MODULE_SETTINGS = {"bits", "group_size", "sym", "desc_act", "static_groups"}
CALIBRATION_SETTINGS = {"mse", "damp_percent", "damp_auto_increment", "act_group_aware", "true_sequential"}


def read_quantization(folder: Path, config: Settings) -> Quantization | None:
    where = f"the quantization_config of {folder / 'config.json'}"
    settings = quantization_settings(config)
    for name, implied in SEPARATE_FILES.items():
        if not settings and (folder / name).is_file():
            where, settings = str(folder / name), {"quant_method": implied} | read_json(folder / name)
    if not settings:
        return None
    try:
        settings = _section("it", settings)
        return METHODS[_one_of(settings, "quant_method", *METHODS)](settings)
    except InvalidRequestError as error:
        raise StartupError(f"cannot use {where}: {error}") from None


def _gptq(settings: Settings) -> Quantization:
    _unsupported(settings, "is_marlin_format", "rotation", "adapter", "activation")
    _one_of(settings, "pack_dtype", "int32", default="int32")
    rules = []
    for pattern, changes in _section("dynamic", settings.get("dynamic", {})).items():
        changes = _section(f"dynamic[{pattern!r}]", changes)
        _unsupported(changes, *changes.keys() - PER_MODULE_SETTINGS - CALIBRATION_SETTINGS)
        scheme = None if pattern.startswith("-:") else _gptq_scheme(settings | changes)
        rules.append(Rule(_regex("dynamic", re.sub(r"^[-+]:", "", pattern)), scheme))
    scheme = _gptq_scheme(settings)
    if not checks.flag("lm_head", settings.get("lm_head", False)):
        rules.insert(0, Rule(HEAD, None))
    rules.append(Rule(HEAD, scheme))
    name = "modules_in_block_to_quantize"
    if listed := settings.get(name):
        parts = [each if isinstance(each, list) else [each] for each in checks.items(name, listed)]
        rules += [Rule(rf"(.*\.)?{re.escape(checks.text(name, each))}$", scheme) for part in parts for each in part]
    else:
        rules.append(Rule(IN_A_LAYER, scheme))
    return Quantization("gptq", rules)


def _gptq_scheme(settings: Settings) -> Scheme:
    spelling = "checkpoint_format" if "checkpoint_format" in settings else "format"
    group = _group(settings, "group_size")
    sorts, static = (checks.flag(name, settings.get(name, False)) for name in ("desc_act", "static_groups"))
    return Scheme(
        _one_of(settings, spelling, "gptq", "gptq_v2", default="gptq"),
        bits=_one_of(settings, "bits", 4, 8),
        group=group,
        symmetric=checks.flag("sym", settings.get("sym", True)),
        reordered=sorts and not static and group is not None,
        borrows="gptqmodel" in str(_section("meta", settings.get("meta", {})).get("quantizer")),
    )


def _awq(settings: Settings) -> Quantization:
    for name in "version", "format", "checkpoint_format":
        _one_of(settings, name, "gemm", default="gemm")
    _one_of(settings, "zero_point", True, default=True)
    _unsupported(settings, "dynamic", "rotation", "adapter")
    if settings.get("backend") == "llm-awq":
        checks.refuse("backend", "'autoawq'", settings["backend"])
    bits = _one_of(settings, "w_bit" if "w_bit" in settings else "bits", 4)
    group = _group(settings, "q_group_size" if "q_group_size" in settings else "group_size")
    return Quantization("awq", [*_left_dense(settings), Rule(IN_A_LAYER, Scheme("awq", bits, group, symmetric=False))])


def _fp8(settings: Settings) -> Quantization:
    _one_of(settings, "activation_scheme", "dynamic", "static", default="dynamic")
    _one_of(settings, "fmt", "e4m3", default="e4m3")
    _one_of(settings, "expert_dtype", "fp8", default="fp8")
    _unsupported(settings, "modules_to_convert")
    method = settings["quant_method"].lower()
    block, group = (1 if method == "fbgemm_fp8" else None), None
    if "weight_block_size" in settings:
        block, group = _block(settings, "weight_block_size")
    # The bound keeps one outlier from rounding the rest of a token's activations to zero. The kernels have no such
    # bound, so the activations of a checkpoint that asks for one are not rounded at all.
    scheme = Scheme("fp8", group=group, block=block, activations="activation_scale_ub" not in settings)
    return Quantization(method, [*_left_dense(settings), Rule(HEAD, None), Rule("", scheme)])


def _compressed_tensors(settings: Settings) -> Quantization:
    _unsupported(settings, "transform_config", "moe_sparsity_config")
    if _section("sparsity_config", settings.get("sparsity_config", {})).get("format", "dense") != "dense":
        _unsupported(settings, "sparsity_config")
    if cache := _section("kv_cache_scheme", settings.get("kv_cache_scheme", {})):
        _fp8_numbers(cache, "kv_cache_scheme.")
        _one_of(cache, "strategy", "tensor", default="tensor", within="kv_cache_scheme.")
        _one_of(cache, "dynamic", False, default=False, within="kv_cache_scheme.")
    targets: dict[str, Scheme] = {}
    for name, group in _section("config_groups", settings.get("config_groups", {})).items():
        group = {"format": settings.get("format")} | _section(name, group)
        scheme = _compressed_scheme(group, f"{name}.")
        targets |= dict.fromkeys(_names(group, "targets"), scheme)
    if not targets and not cache:
        checks.refuse("config_groups", "at least one group with targets", settings.get("config_groups"))
    ignored = _names(settings, "ignore")
    plain = {name for name in ignored if PLAIN_NAME.fullmatch(name) and name != "Linear" and not re.match(HEAD, name)}
    rules = [Rule(_target("ignore", name), None) for name in ignored if name not in plain]
    if plain:
        rules.append(Rule(f"{_any_of(plain)}$", None))
    # The more specific target wins: a name, then an expression, then the class.
    for name in sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"), name)):
        if name[:1].isupper() and name != "Linear":
            checks.refuse("targets", "'Linear', or the names of linear layers", name)
        rules.append(Rule(_target("targets", name), targets[name]))
    return Quantization("compressed-tensors", rules, cache_scales=bool(cache))


def _compressed_scheme(group: Settings, within: str) -> Scheme:
    _unsupported(group, "output_activations")
    weights, inside = _section(f"{within}weights", group.get("weights")), f"{within}weights."
    inputs = _section(f"{within}input_activations", group.get("input_activations", {}))
    implied = "group" if weights.get("group_size", -1) != -1 else "channel" if "group_size" in weights else "tensor"
    if group.get("format") == "int-quantized":
        return _w8a8_scheme(weights, inputs, implied, within)
    if inputs:
        _fp8_numbers(inputs, f"{within}input_activations.")
    if _one_of(weights, "type", "int", "float", default="int", within=inside) == "int":
        _unsupported(group, "input_activations")
        _one_of(group, "format", "pack-quantized")
        grouped = _one_of(weights, "strategy", "group", "channel", default=implied, within=inside) == "group"
        order = _one_of(weights, "actorder", False, True, "weight", "static", "group", "dynamic", default=False)
        return Scheme(
            "pack-quantized",
            bits=_one_of(weights, "num_bits", 4, 8, within=inside),
            group=_group(weights, "group_size") if grouped else None,
            symmetric=checks.flag(f"{inside}symmetric", weights.get("symmetric", True)),
            reordered=grouped and order in (True, "group", "dynamic"),
        )
    _fp8_numbers(weights, inside)
    _one_of(group, "format", "float-quantized", "naive-quantized")
    strategy = _one_of(weights, "strategy", "tensor", "channel", "block", default=implied, within=inside)
    if strategy == "block":
        block, width = _block(weights, "block_structure")
        return Scheme("fp8", group=width, block=block, activations=bool(inputs))
    return Scheme("fp8", block=1 if strategy == "channel" else None, activations=bool(inputs))


def _w8a8_scheme(weights: Settings, inputs: Settings, implied_strategy: str, within: str) -> Scheme:
    """Describe 8-bit integer weights whose activations were meant to be integers too. The kernels round none."""
    inside = f"{within}weights."
    for numbers, where in (weights, inside), (inputs, f"{within}input_activations."):
        _one_of(numbers, "type", "int", default="int", within=where)
        _one_of(numbers, "num_bits", 8, default=8, within=where)
    _one_of(weights, "symmetric", True, default=True, within=inside)
    _one_of(weights, "actorder", False, "weight", "static", default=False, within=inside)
    grouped = _one_of(weights, "strategy", "group", "channel", default=implied_strategy, within=inside) == "group"
    return Scheme("int-quantized", group=_group(weights, "group_size") if grouped else None)


METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
}


def _section(name: str, value: object) -> Settings:
    """Check that `value` is a JSON object, and drop its nulls, which mean the same as settings left out."""
    if not isinstance(value, dict):
        checks.refuse(name, "a JSON object", value)
    return {key: each for key, each in value.items() if each is not None}


def _one_of(settings: Settings, name: str, *allowed: Any, default: Any = None, within: str = "") -> Any:
    value = settings.get(name, default)
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(each) and value == each for each in allowed):
        checks.refuse(within + name, " or ".join(map(repr, allowed)), settings.get(name, default))
    return value


def _unsupported(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise InvalidRequestError(f"{name} is not supported; use a checkpoint that was quantized without it")


def _fp8_numbers(settings: Settings, within: str) -> None:
    _one_of(settings, "type", "float", default="int", within=within)
    _one_of(settings, "num_bits", 8, default=8, within=within)
    _one_of(settings, "symmetric", True, default=True, within=within)


def _group(settings: Settings, name: str) -> int | None:
    size = settings.get(name)
    if type(size) is not int or not (size == -1 or 0 < size < 2**31):
        checks.refuse(name, "a positive integer, or -1", size)
    return None if size == -1 else size


def _block(settings: Settings, name: str) -> tuple[int, int]:
    sides = [checks.integer(name, side, 1, 2**31 - 1) for side in checks.items(name, settings.get(name))]
    if len(sides) != 2 or sides[1] % MIN_GROUP:
        checks.refuse(name, f"a height, and a width that is a multiple of {MIN_GROUP}", sides)
    return sides[0], sides[1]


def _names(settings: Settings, name: str) -> list[str]:
    return [checks.text(name, each) for each in checks.items(name, settings.get(name, []))]


def _left_dense(settings: Settings) -> list[Rule]:
    """Make the rules for the modules that the config leaves dense.

    An entry stands for any run of whole parts of a name: `mlp.gate` is the router, and not `mlp.gate_proj`.
    """
    lists = "modules_to_not_convert", "ignored_layers"
    entries = [(name, entry.rstrip(".")) for name in lists for entry in _names(settings, name)]
    plain = {entry for _, entry in entries if PLAIN_NAME.fullmatch(entry)}
    patterns = [_regex(name, _run_of_parts(entry)) for name, entry in entries if entry not in plain]
    if plain:
        patterns.append(_run_of_parts(_any_of(plain)))
    return [Rule(pattern, None) for pattern in patterns]


def _run_of_parts(pattern: str) -> str:
    return rf"(.*\.)?({pattern})(\.|$)"


def _any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches any of the plain `names`, and spells each common start of theirs only once.

    A config may list a thousand names, and a model have 30,000 matrices. A rule for each name would take a minute.
    """
    endings: dict[str, list[str]] = {}
    for name in sorted(names):
        first, dot, rest = name.partition(".")
        endings.setdefault(re.escape(first + dot), []).append(rest)
    choices = (start + _any_of(rests) if any(rests) else start for start, rests in endings.items())
    return f"(?:{'|'.join(choices)})"


def _target(setting: str, name: str) -> str:
    if name.startswith("re:"):
        return _regex(setting, name.removeprefix("re:"))
    return "" if name == "Linear" else HEAD if re.match(HEAD, name) else re.escape(name) + "$"


def _regex(setting: str, pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        checks.refuse(setting, f"made of regular expressions ({error})", pattern)
    return pattern
