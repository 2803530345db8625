"""How a model's matrices are quantized, as plain data: what the checkpoint says, and what `--quantization` adds."""

import re
from collections.abc import Callable, Collection
from typing import Literal, get_args

import msgspec

from relight.core.errors import StartupError
from relight.core.options import EngineOptions

# How a matrix is stored. `dense` is one that is quantized to FP8 while it loads. Of the 4-bit floats, those
# that are `pack-quantized` have compressed-tensors' names for their tensors, and the others have ModelOpt's.
Fp4Format = Literal["nvfp4", "mxfp4", "nvfp4-pack-quantized", "mxfp4-pack-quantized"]
Format = Literal["gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "fp8", "dense", Fp4Format]

IN_A_LAYER = r".*\.\d+\."  # leaves out the head, and projections to and from the embedding
MIN_GROUP = 32  # the kernels apply a scale of 8-bit floats to a multiple of this many inputs
FLAG_SYNONYMS = {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
}


class Scheme(msgspec.Struct, frozen=True):
    """How one matrix is quantized. A scale covers `group` input and `block` output features; None is all."""

    format: Format
    bits: int = 8
    group: int | None = None
    block: int | None = 1
    symmetric: bool = True
    reordered: bool = False  # act-order: a group's inputs are not neighbours
    activations: bool = False  # the inputs are quantized to FP8 too
    borrows: bool = False  # in `gptq`, a zero point of 0 takes one from the next field of its word
    divided: bool = False  # the result of the layer's activation is divided by a stored scale for each channel

    @classmethod
    def fp4(cls, format: Fp4Format) -> "Scheme":
        return cls(format, bits=4, group=16 if format.startswith("nvfp4") else 32)

    @property
    def is_fp8(self) -> bool:
        return self.format in ("fp8", "dense")

    @property
    def is_fp4(self) -> bool:
        return self.format in get_args(Fp4Format)

    @property
    def numbers(self) -> str:
        """The kind of number that a weight is, such as "int4", "fp8" or "nvfp4"."""
        if self.is_fp4:
            return self.format.removesuffix("-pack-quantized")
        return "fp8" if self.is_fp8 else f"int{self.bits}"


class Rule(msgspec.Struct, frozen=True):
    pattern: str  # matches the start of a module's name in the checkpoint
    scheme: Scheme | None  # None leaves it dense


class Quantization(msgspec.Struct, frozen=True):
    method: str
    rules: list[Rule]
    cache_scales: bool = False  # the checkpoint promises scales for an FP8 cache
    may_have_cache_scales: bool = False  # it was made for an FP8 cache, by a writer that can leave the scales out
    fp4_inputs_rounded: bool = False  # the checkpoint would have the inputs of its 4-bit floats rounded too
    head_as_stored: bool = False  # the head is dense unless it is stored otherwise, whatever the rules say

    def matcher(self) -> Callable[[Collection[str]], Scheme | None]:
        """Return a function from a module's names to its scheme. The first rule that matches any of them decides."""
        compiled = [(re.compile(rule.pattern), rule.scheme) for rule in self.rules]  # more than `re` may cache
        return lambda names: next((scheme for pattern, scheme in compiled if any(map(pattern.match, names))), None)


class Storage(msgspec.Struct, frozen=True):
    """What decides the shapes and types of a model's parameters. A keeper tells its engines, which open no file."""

    schemes: dict[str, Scheme] = {}  # of the quantized layers, by path
    cache_scales: bool = False


def choose_quantization(stored: Quantization | None, options: EngineOptions) -> Quantization | None:
    if options.quantization is None:
        return stored
    method = FLAG_SYNONYMS.get(options.quantization, options.quantization)
    if stored:
        if method != stored.method:
            raise StartupError(
                f"quantization {options.quantization!r} does not match the checkpoint, whose quant_method is "
                f"{stored.method!r}; leave the option out"
            )
        return stored
    if method in ("fp8", "fbgemm_fp8"):
        scheme = Scheme("dense", activations=True)
    elif options.quantization == "modelopt":
        scheme = Scheme("fp8", block=None, activations=True)
    elif method in ("modelopt", "mxfp4"):
        scheme = Scheme.fp4("nvfp4" if method == "modelopt" else "mxfp4")
    else:
        scheme = Scheme("gptq", bits=4, group=128, symmetric=method != "awq")
    if method != "fp8" and options.load_format != "dummy":
        raise StartupError(
            f"quantization {options.quantization!r} needs a checkpoint in that format, and this one has no "
            "quantization_config; only 'fp8' quantizes a dense checkpoint as it loads"
        )
    return Quantization(method, [Rule(IN_A_LAYER, scheme)])
