"""Reads one matrix in each checkpoint format. What a rank keeps goes to the model's device, and is unpacked there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from relight.core.quantization import Scheme
from relight.models.loading.stored import FLOATS, Stored
from relight.models.quantized.parameters import Indices, count_indices, output_chunks, slice_indices
from relight.ops.weights import FP8

WORDS = (torch.int32,)
INDICES = torch.int32, torch.int64
SCALARS = (), (1,), (1, 1)
AWQ_FIELDS = 0, 4, 1, 5, 2, 6, 3, 7  # the field of a word that holds each of its eight output features
MARKS = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"  # a quantized matrix has one of these


@dataclass(frozen=True)
class StoredMatrix:
    """The stored tensors of one matrix, whose names start with `module`."""

    stored: Stored
    module: str
    scheme: Scheme
    out_features: int
    in_features: int
    kept_outputs: Indices  # the output features whose weights are wanted
    kept_inputs: range  # the wanted input features; with act-order, counted in the order of their groups
    device: torch.device
    dtype: torch.dtype  # the type in which the layer keeps its scales

    @property
    def group(self) -> int:
        return min(self.scheme.group or self.in_features, self.in_features)

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group)

    def words(self, count: int) -> int:
        """Return the number of 32-bit words that `count` codes take."""
        return -(-count * self.scheme.bits // 32)

    def has(self, kind: str) -> bool:
        return f"{self.module}.{kind}" in self.stored

    def mapped(self, kind: str, *shapes: tuple[int, ...], types: tuple[torch.dtype, ...]) -> Tensor:
        """Take the tensor `kind` but leave it in its file, so that only what is used of it is read."""
        return self.stored.take(f"{self.module}.{kind}", *shapes, types=types)

    def take(self, kind: str, *shapes: tuple[int, ...], types: tuple[torch.dtype, ...]) -> Tensor:
        """Take all of the tensor `kind` to the device."""
        return self.mapped(kind, *shapes, types=types).to(self.device)

    def read_kept_outputs(self, mapped: Tensor) -> Tensor:
        """Copy the kept output features of `mapped` to the device.

        Scattered features of a transposed tensor touch all of its pages, so the device picks those, which is faster.
        """
        if isinstance(self.kept_outputs, Tensor) and mapped.stride(1) != 1:
            return mapped.to(self.device)[self.kept_outputs]
        return mapped[self.kept_outputs].to(self.device)

    def refuse(self, kind: str, problem: str) -> NoReturn:
        self.stored.refuse(f"{self.module}.{kind}", problem)

    def scales(self, kind: str, *shapes: tuple[int, ...]) -> Tensor:
        """Take a tensor of scales as float32, and refuse any that the layer cannot hold."""
        scales = self.take(kind, *shapes, types=(*FLOATS, torch.float8_e8m0fnu)).float()
        if not scales.isfinite().all():
            self.refuse(kind, "has scales that are not finite; the checkpoint is damaged")
        if not scales.to(self.dtype).isfinite().all():
            largest = float(scales.abs().max())
            self.refuse(kind, f"has a scale of {largest:g}, which {self.dtype} cannot hold; use --dtype bfloat16")
        return scales

    def skip_zeros(self, kind: str, why: str, *shapes: tuple[int, ...]) -> None:
        """Discard the tensor `kind` if it is all zeros, as some writers save it, and otherwise refuse it."""
        if self.has(kind) and self.take(kind, *shapes, types=(*FLOATS, torch.int8, FP8)).float().any():
            self.refuse(kind, f"is not all zeros, but {why}")


class Codes(NamedTuple):
    """An integer matrix, unpacked. Only `codes` is cut down to what the rank keeps."""

    codes: Tensor  # [kept outputs, kept inputs], uint8, with each group's inputs together
    scales: Tensor  # [groups, out_features]
    zeros: Tensor  # [groups, out_features]
    order: Tensor | None  # [in_features], with act-order: the input that each column multiplies


def read_gptq(source: StoredMatrix) -> Codes:
    scheme, out_features, in_features = source.scheme, source.out_features, source.in_features
    words = source.mapped("qweight", (source.words(in_features), out_features), types=WORDS)
    zero_words = source.take("qzeros", (source.groups, source.words(out_features)), types=WORDS)
    zeros, middle = _gptq_zeros(zero_words, scheme)[:, :out_features], 2 ** (scheme.bits - 1)
    other, misread_zero = ("gptq_v2", middle + 1) if scheme.format == "gptq" else ("gptq", middle - 1)
    if scheme.symmetric and (zeros == misread_zero).all():
        source.refuse("qzeros", f"has the zero points of checkpoint_format {other!r}, not of {scheme.format!r}")
    codes, order = _codes(source, words.T, "g_idx")
    return Codes(codes, source.scales("scales", (source.groups, out_features)), zeros, order)


def _gptq_zeros(words: Tensor, scheme: Scheme) -> Tensor:
    """Unpack GPTQ's zero points.

    The first format stores each one less one. GPTQModel subtracts from whole words, and other writers from each field.
    """
    if scheme.format == "gptq_v2":
        return _fields(words, scheme.bits)
    if scheme.borrows:
        return _fields(words + sum(1 << shift for shift in range(0, 32, scheme.bits)), scheme.bits)
    return (_fields(words, scheme.bits) + 1).bitwise_and_(2**scheme.bits - 1)


def read_awq(source: StoredMatrix) -> Codes:
    def unpacked(words: Tensor) -> Tensor:
        fields = _fields(words.to(source.device), 4).view(len(words), -1, 8)
        return torch.stack([fields[..., field] for field in AWQ_FIELDS], 2).flatten(1)[:, : source.out_features]

    words = source.mapped("qweight", (source.in_features, source.words(source.out_features)), types=WORDS)
    codes = unpacked(words[source.kept_inputs.start : source.kept_inputs.stop]).T[source.kept_outputs].contiguous()
    zeros = unpacked(source.mapped("qzeros", (source.groups, source.words(source.out_features)), types=WORDS))
    return Codes(codes, source.scales("scales", (source.groups, source.out_features)), zeros, None)


def act_scales_name(module: str) -> str:
    """Return the name of the scales by which AWQ divides the result of the activation after `module`.

    AWQ scales a matrix's inputs, and undoes that in the layer before. After an activation it has to divide.
    """
    return f"{module.rpartition('.')[0]}.act.scales"


def read_pack_quantized(source: StoredMatrix) -> Codes:
    """Read compressed-tensors' integers. Its codes and zeros are signed, and packed with half of their range added."""
    bits, out_features, in_features, groups = source.scheme.bits, source.out_features, source.in_features, source.groups
    words = source.mapped("weight_packed", (out_features, source.words(in_features)), types=WORDS)
    shape = source.take("weight_shape", (2,), types=INDICES).tolist()
    if shape != [out_features, in_features]:
        source.refuse("weight_shape", f"is {shape}, but the config implies {[out_features, in_features]}")
    scales, middle = source.scales("weight_scale", (out_features, groups)).T, 2 ** (bits - 1)
    if source.scheme.symmetric:
        source.skip_zeros("weight_zero_point", "the config says symmetric", (out_features, groups))
        zeros = torch.full_like(scales, middle)
    else:  # older versions leave the zeros unpacked
        kind, shapes = "weight_zero_point", [(source.words(out_features), groups), (out_features, groups)]
        zeros = source.take(kind, *shapes, types=(torch.int32, torch.int8)).T
        if (zeros.dtype == torch.int8) != (zeros.shape[1] == out_features):
            source.refuse(kind, f"has shape {list(zeros.T.shape)}, which does not go with {zeros.dtype}")
        zeros = zeros.int() + middle if zeros.dtype == torch.int8 else _fields(zeros, bits)[:, :out_features]
    codes, order = _codes(source, words, "weight_g_idx")
    return Codes(codes, scales, zeros, order)


def read_int_quantized(source: StoredMatrix) -> Codes:
    """Read compressed-tensors' W8A8, whose codes are plain signed bytes."""
    by_group, middle = (source.out_features, source.groups), 128
    mapped = source.mapped("weight", (source.out_features, source.in_features), types=(torch.int8,))
    signed = source.read_kept_outputs(mapped[:, source.kept_inputs.start : source.kept_inputs.stop])
    scales = source.scales("weight_scale", by_group).T
    source.skip_zeros("weight_zero_point", "the config says symmetric", by_group)
    for kind in filter(source.has, ["input_scale", "input_zero_point"]):
        source.mapped(kind, *SCALARS, types=(*FLOATS, torch.int8))  # not needed: the inputs are not rounded
    return Codes(signed.view(torch.uint8) ^ middle, scales, torch.full_like(scales, middle), None)


INTEGER_READERS = {
    "gptq": read_gptq,
    "gptq_v2": read_gptq,
    "awq": read_awq,
    "pack-quantized": read_pack_quantized,
    "int-quantized": read_int_quantized,
}


def read_fp8(source: StoredMatrix) -> tuple[Tensor, Tensor]:
    """Return the kept features' FP8 values, and the whole matrix's scales, [groups, out_features]."""
    out_features = source.out_features
    block = min(source.scheme.block or out_features, out_features)
    mapped = source.mapped("weight", (out_features, source.in_features), types=(FP8,)).view(torch.uint8)
    values = source.read_kept_outputs(mapped[:, source.kept_inputs.start : source.kept_inputs.stop])
    if (values & 0x7F == 0x7F).any():
        source.refuse("weight", "has values that are not finite; the checkpoint is damaged")
    grid = -(-out_features // block), source.groups
    shapes: list[tuple[int, ...]] = [grid]
    if grid == (1, 1):
        shapes = list(SCALARS)
    elif source.groups == 1:
        shapes.append(grid[:1])
    if source.scheme.group:
        shapes.append((grid[0], 1, grid[1], 1))  # as ModelOpt saves them
    # Despite its name, `weight_scale_inv` multiplies the values, as `weight_scale` does.
    scales = source.scales("weight_scale_inv" if source.has("weight_scale_inv") else "weight_scale", *shapes)
    source.skip_zeros("weight_zero_point", "FP8 has no zero points", *shapes)
    source.skip_zeros("input_zero_point", "FP8 has no zero points", *SCALARS)
    for kind in filter(source.has, ["input_scale", "activation_scale", "input_scale_ub"]):
        source.scales(kind, *SCALARS)  # not needed: each token's inputs get a scale of their own
    return values.view(FP8), scales.view(grid).repeat_interleave(block, 0)[:out_features].T


class Fp4Codes(NamedTuple):
    """Some output features of a matrix of 4-bit floats, unpacked."""

    chunk: slice  # of the kept outputs
    codes: Tensor  # [chunk, kept inputs], uint8
    scales: Tensor  # [chunk, groups], float32
    global_scale: Tensor | float  # multiplies all the scales


def read_fp4(source: StoredMatrix) -> Iterator[Fp4Codes]:
    """Read NVFP4 or MXFP4 a chunk at a time, since repacking takes nine times the memory of what is stored.

    Every writer puts two codes in a byte, the first in its low bits.
    """
    out_features, in_features, kept_inputs = source.out_features, source.in_features, source.kept_inputs
    is_nvfp4, is_compressed_tensors = source.scheme.numbers == "nvfp4", source.scheme.format.endswith("pack-quantized")
    shapes = (out_features, -(-in_features // 2)), (out_features, source.groups, source.group // 2)  # then gpt-oss's
    octets = source.mapped("weight_packed" if is_compressed_tensors else "weight", *shapes, types=(torch.uint8,))
    first, skipped = divmod(kept_inputs.start, 2)
    octets = octets.flatten(1)[:, first : -(-kept_inputs.stop // 2)]
    types = (FP8,) if is_nvfp4 else (torch.uint8, torch.float8_e8m0fnu)
    scale_bytes = source.mapped("weight_scale", (out_features, source.groups), types=types).view(torch.uint8)
    global_scale = _global_scale(source, is_compressed_tensors) if is_nvfp4 else 1.0
    for kind in filter(source.has, ["input_scale", "input_global_scale"]):
        source.mapped(kind, *SCALARS, types=FLOATS)  # not needed: the inputs are not rounded

    for chunk in output_chunks(count_indices(source.kept_outputs), in_features):
        part = replace(source, kept_outputs=slice_indices(source.kept_outputs, chunk))
        scales = part.read_kept_outputs(scale_bytes).view(types[-1]).float()
        if not ((scales >= 0) & scales.isfinite()).all():
            source.refuse("weight_scale", "has scales that are negative or not finite; the checkpoint is damaged")
        codes = _fields(part.read_kept_outputs(octets), 4)[:, skipped : skipped + len(kept_inputs)]
        yield Fp4Codes(chunk, codes, scales, global_scale)


def _global_scale(source: StoredMatrix, is_compressed_tensors: bool) -> Tensor:
    """Return what multiplies all the scales of an NVFP4 matrix. compressed-tensors stores its reciprocal."""
    kind = "weight_global_scale" if is_compressed_tensors else "weight_scale_2"
    stored = source.scales(kind, *SCALARS).view(())
    scale = 1 / stored if is_compressed_tensors else stored
    if not 0 <= scale < torch.inf:
        source.refuse(kind, "is not positive; the checkpoint is damaged")
    return scale


def _fields(words: Tensor, bits: int) -> Tensor:
    """Unpack [rows, count] integers into [rows, codes], uint8, the lowest bits first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], 2).flatten(1)


def _codes(source: StoredMatrix, words: Tensor, kind: str) -> tuple[Tensor, Tensor | None]:
    """Unpack the kept codes of [out_features, words], sorted by group, and return them with the act-order."""
    bits, kept_inputs = source.scheme.bits, source.kept_inputs
    order = _order(source, kind)
    if order is not None:
        codes = _fields(source.read_kept_outputs(words), bits)
        return codes.index_select(1, order[kept_inputs.start : kept_inputs.stop]), order
    first, skipped = divmod(kept_inputs.start, 32 // bits)
    codes = _fields(source.read_kept_outputs(words[:, first : source.words(kept_inputs.stop)]), bits)
    return codes[:, skipped : skipped + len(kept_inputs)].contiguous(), None


def _order(source: StoredMatrix, kind: str) -> Tensor | None:
    """Return the act-order, or None without one. The tensor `kind` has each input feature's group."""
    if not source.scheme.reordered and not source.has(kind):
        return None
    groups = source.take(kind, (source.in_features,), types=INDICES)
    plain = torch.arange(source.in_features, device=source.device) // source.group
    if groups.min() < 0 or groups.max() >= source.groups:
        source.refuse(kind, f"names groups outside 0 to {source.groups - 1}")
    ranked = groups.sort(stable=True)
    if (ranked.values != plain).any():
        source.refuse(kind, f"has uneven groups, but the config's group size is {source.group}")
    if source.scheme.reordered:
        return ranked.indices
    if (groups != plain).any():
        source.refuse(kind, "reorders the inputs, but the config has no actorder")
    return None
