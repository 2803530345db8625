"""Reads the settings of NVIDIA's ModelOpt, which it writes to `hf_quant_config.json`, to `config.json`, or to both."""

import re

from relight.core import checks
from relight.core.quantization import Quantization, Rule, Scheme
from relight.front.checkpoint.quantization.patterns import PLAIN_NAME, any_of, run_of_parts
from relight.front.checkpoint.quantization.settings import Settings, module_names, one_of, refuse_if_set, section

MIXED = "MIXED_PRECISION"
SCHEMES = {  # by `quant_algo`
    "FP8": Scheme("fp8", block=None, activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", activations=True),
    "FP8_PB_WO": Scheme("fp8", group=128, block=128),
    "NVFP4": Scheme.fp4("nvfp4"),
    "W4A16_NVFP4": Scheme.fp4("nvfp4"),
    "MXFP4": Scheme.fp4("mxfp4"),
    "W4A16_MXFP4": Scheme.fp4("mxfp4"),
    "W4A8_MXFP4_FP8": Scheme.fp4("mxfp4"),
}


def is_modelopt(settings: Settings) -> bool:
    """Say whether ModelOpt wrote these settings. Its earlier versions name no `quant_method`."""
    if "quant_method" in settings:
        return str(settings["quant_method"]).lower() in ("modelopt", "modelopt_fp4", "modelopt_mixed")
    return "quant_algo" in settings or "quantization" in settings


def flatten(settings: Settings) -> Settings:
    """Return the settings themselves, which `hf_quant_config.json` has one level down."""
    return section("quantization", settings.get("quantization", settings))


def read_modelopt(settings: Settings) -> Quantization:
    has_fp8_cache = _check_cache(settings)
    if has_fp8_cache and "quant_algo" not in settings and "config_groups" not in settings:
        return Quantization("modelopt", [], may_have_cache_scales=True)  # only the cache was calibrated
    rules = _excluded(settings)
    is_mixed = one_of(settings, "quant_algo", *SCHEMES, MIXED) == MIXED
    algorithms = _mixed(settings) if is_mixed else {_algorithm(settings, ""): ""}
    return Quantization(
        "modelopt",
        rules + [Rule(pattern, SCHEMES[algorithm]) for algorithm, pattern in algorithms.items()],
        may_have_cache_scales=has_fp8_cache,
        fp4_inputs_rounded=any(SCHEMES[each].is_fp4 and not each.startswith("W4A16") for each in algorithms),
        head_as_stored=not is_mixed,  # early versions leave it dense without saying so
    )


def _check_cache(settings: Settings) -> bool:
    """Refuse a cache whose stored scales are not those of FP8, and say whether the checkpoint has one in FP8."""
    scheme = settings.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        one_of(scheme, "type", "float", within="kv_cache_scheme.")
        one_of(scheme, "num_bits", 8, within="kv_cache_scheme.")
    else:
        one_of(settings, "kv_cache_scheme", "FP8", default="FP8")
    one_of(settings, "kv_cache_quant_algo", "FP8", default="FP8")
    return "kv_cache_scheme" in settings or "kv_cache_quant_algo" in settings


def _algorithm(settings: Settings, within: str) -> str:
    """Check the settings of some modules, and return their key in `SCHEMES`."""
    algorithm: str = one_of(settings, "quant_algo", *SCHEMES, within=within)
    refuse_if_set(settings, "pre_quant_scale", "has_zero_point", "lora_rank")
    if size := SCHEMES[algorithm].group:
        one_of(settings, "group_size", size, default=size, within=within)
    return algorithm


def _mixed(settings: Settings) -> dict[str, str]:
    """Return a pattern for the modules of each algorithm. An entry may name all of a layer's experts at once."""
    modules: dict[str, list[str]] = {}
    for name, entry in section("quantized_layers", settings.get("quantized_layers")).items():
        within = f"quantized_layers[{name!r}]"
        if not PLAIN_NAME.fullmatch(name):
            checks.refuse("quantized_layers", "keyed by the names of modules", name)
        modules.setdefault(_algorithm(section(within, entry), f"{within}."), []).append(name)
    if not modules:
        checks.refuse("quantized_layers", "at least one module", settings["quantized_layers"])
    return {algorithm: rf"{any_of(names)}(\.|$)" for algorithm, names in modules.items()}


def _excluded(settings: Settings) -> list[Rule]:
    """Make the rules for the modules that stay dense. An entry is whole parts of a name, with `*` for any text."""
    entries = module_names(settings, "ignore" if "ignore" in settings else "exclude_modules")
    plain = {entry for entry in entries if PLAIN_NAME.fullmatch(entry)}
    patterns = [".*".join(map(re.escape, entry.split("*"))) for entry in entries if entry not in plain]
    if plain:
        patterns.append(any_of(plain))
    return [Rule(run_of_parts("|".join(patterns)), None)] if patterns else []
