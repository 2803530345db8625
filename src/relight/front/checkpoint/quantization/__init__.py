"""Reads a checkpoint's `quantization_config`. A setting that would change the arithmetic is honoured or refused."""

import re
from collections.abc import Callable
from pathlib import Path

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.quantization import IN_A_LAYER, Quantization, Rule, Scheme
from relight.front.checkpoint.hub import MODELOPT_FILE, QUANTIZATION_FILES, quantization_settings, read_json
from relight.front.checkpoint.quantization import modelopt
from relight.front.checkpoint.quantization.compressed_tensors import read_compressed_tensors
from relight.front.checkpoint.quantization.patterns import HEAD, PLAIN_NAME, any_of, regex, run_of_parts
from relight.front.checkpoint.quantization.settings import (
    Settings,
    block_size,
    group_size,
    module_names,
    one_of,
    refuse_if_set,
    section,
)

PER_MODULE_SETTINGS = {"bits", "group_size", "sym", "desc_act", "static_groups"}
CALIBRATION_SETTINGS = {"mse", "damp_percent", "damp_auto_increment", "act_group_aware", "true_sequential"}


def read_quantization(folder: Path, config: Settings) -> Quantization | None:
    where = f"the quantization_config of {folder / 'config.json'}"
    settings = quantization_settings(config)
    for name, implied in QUANTIZATION_FILES.items():
        if not settings and (folder / name).is_file():
            where, settings = str(folder / name), {"quant_method": implied} | read_json(folder / name)
    if not settings:
        return None
    try:
        settings = section("it", settings)
        if modelopt.is_modelopt(settings):
            settings = modelopt.flatten(settings) | {"quant_method": "modelopt"}
            if (folder / MODELOPT_FILE).is_file():  # it may say more than the config
                settings = modelopt.flatten(read_json(folder / MODELOPT_FILE)) | settings
        return METHODS[one_of(settings, "quant_method", *METHODS)](settings)
    except InvalidRequestError as error:
        raise StartupError(f"cannot use {where}: {error}") from None


def _gptq(settings: Settings) -> Quantization:
    refuse_if_set(settings, "is_marlin_format", "rotation", "adapter", "activation")
    one_of(settings, "pack_dtype", "int32", default="int32")
    rules = []
    for pattern, changes in section("dynamic", settings.get("dynamic", {})).items():
        changes = section(f"dynamic[{pattern!r}]", changes)
        refuse_if_set(changes, *changes.keys() - PER_MODULE_SETTINGS - CALIBRATION_SETTINGS)
        scheme = None if pattern.startswith("-:") else _gptq_scheme(settings | changes)
        rules.append(Rule(regex("dynamic", re.sub(r"^[-+]:", "", pattern)), scheme))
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
    group = group_size(settings, "group_size")
    sorts, static = (checks.flag(name, settings.get(name, False)) for name in ("desc_act", "static_groups"))
    return Scheme(
        one_of(settings, spelling, "gptq", "gptq_v2", default="gptq"),
        bits=one_of(settings, "bits", 4, 8),
        group=group,
        symmetric=checks.flag("sym", settings.get("sym", True)),
        reordered=sorts and not static and group is not None,
        borrows="gptqmodel" in str(section("meta", settings.get("meta", {})).get("quantizer")),
    )


def _awq(settings: Settings) -> Quantization:
    for name in "version", "format", "checkpoint_format":
        one_of(settings, name, "gemm", default="gemm")
    one_of(settings, "zero_point", True, default=True)
    refuse_if_set(settings, "dynamic", "rotation", "adapter")
    if settings.get("backend") == "llm-awq":
        checks.refuse("backend", "'autoawq'", settings["backend"])
    bits = one_of(settings, "w_bit" if "w_bit" in settings else "bits", 4)
    group = group_size(settings, "q_group_size" if "q_group_size" in settings else "group_size")
    return Quantization("awq", [*_left_dense(settings), Rule(IN_A_LAYER, Scheme("awq", bits, group, symmetric=False))])


def _fp8(settings: Settings) -> Quantization:
    one_of(settings, "activation_scheme", "dynamic", "static", default="dynamic")
    one_of(settings, "fmt", "e4m3", default="e4m3")
    one_of(settings, "expert_dtype", "fp8", default="fp8")
    refuse_if_set(settings, "modules_to_convert")
    method = settings["quant_method"].lower()
    block, group = (1 if method == "fbgemm_fp8" else None), None
    if "weight_block_size" in settings:
        block, group = block_size(settings, "weight_block_size")
    # The bound keeps one outlier from rounding the rest of a token's activations to zero. The kernels have no such
    # bound, so the activations of a checkpoint that asks for one are not rounded at all.
    scheme = Scheme("fp8", group=group, block=block, activations="activation_scale_ub" not in settings)
    return Quantization(method, [*_left_dense(settings), Rule(HEAD, None), Rule("", scheme)])


def _mxfp4(settings: Settings) -> Quantization:
    """Read the method of gpt-oss, which transformers applies to experts alone."""
    refuse_if_set(settings, "dequantize")
    return Quantization("mxfp4", [*_left_dense(settings), Rule(run_of_parts("experts"), Scheme.fp4("mxfp4"))])


def _left_dense(settings: Settings) -> list[Rule]:
    """Make the rules for the modules that the config leaves dense.

    An entry stands for any run of whole parts of a name: `mlp.gate` is the router, and not `mlp.gate_proj`.
    """
    lists = "modules_to_not_convert", "ignored_layers"
    entries = [(name, entry.rstrip(".")) for name in lists for entry in module_names(settings, name)]
    plain = {entry for _, entry in entries if PLAIN_NAME.fullmatch(entry)}
    patterns = [regex(name, run_of_parts(entry)) for name, entry in entries if entry not in plain]
    if plain:
        patterns.append(run_of_parts(any_of(plain)))
    return [Rule(pattern, None) for pattern in patterns]


METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": modelopt.read_modelopt,
    "mxfp4": _mxfp4,
}
