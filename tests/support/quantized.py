"""Packs a dense checkpoint into each quantized format, and writes its dequantized twin for transformers to run.

It rounds to the nearest code. `test_quantized_layouts.py` and `test_quantized_exports.py` in `tests/models` check the
formats against their own libraries.
"""

import json
import re
import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # by a 4-bit float's code
STAYS_PACKED = {"packs_for_cpu": False}  # a platform on which the reference operations get what a GPU's kernels would
MATRIX = re.compile(r".*\.\d+\..*(?<!\.gate)(?<!expert_gate)\.weight")  # in a layer, and not a router or the like
SHARED_INPUT = re.compile(r"\b([qkv]_proj|gate_proj|up_proj|w[13]|in_proj_\w+)$")


def words(codes, bits):
    """[rows, count] codes as [rows, count * bits / 32] words, the first in the lowest bits."""
    fields = F.pad(codes.long(), (0, -codes.shape[1] % (32 // bits))).view(len(codes), -1, 32 // bits)
    return (fields << torch.arange(0, 32, bits)).sum(2).int()


@dataclass(frozen=True)
class IntWeight:
    bits: int = 4
    group: int = 32
    symmetric: bool = True
    order: str | None = None  # "shared" by the matrices with the same input, as a quantizer's is; or each its "own"

    def round(self, module, weight):
        """The codes, the scales and zeros as [out_features, groups], each column's group, and the twin's weight."""
        in_features, top = weight.shape[1], 2**self.bits - 1
        size = in_features if self.group == -1 else self.group
        seed = zlib.crc32((SHARED_INPUT.sub("", module) if self.order == "shared" else module).encode())
        columns = torch.randperm(in_features, generator=torch.Generator().manual_seed(seed))
        groups = (columns if self.order else torch.arange(in_features)) // size
        grouped = F.pad(weight[:, groups.argsort()], (0, -in_features % size)).view(len(weight), -1, size)
        low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
        span = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        scales = (span / top).clamp(min=1e-4).half()
        zeros = torch.full_like(low, (top + 1) / 2) if self.symmetric else (-low / scales).round().clamp(0, top)
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
        return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


@dataclass(frozen=True)
class Gptq(IntWeight):
    version: str = "gptq"
    borrows: bool = False  # as GPTQModel writes the first version, and says so

    @property
    def config(self):
        named = {"quant_method": "gptq", "checkpoint_format": self.version}
        named |= {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}} if self.borrows else {}
        return named | {
            "bits": self.bits,
            "group_size": self.group,
            "sym": self.symmetric,
            "desc_act": bool(self.order),
        }

    def pack(self, module, weight):
        codes, scales, zeros, groups, twin = self.round(module, weight)
        if self.borrows:
            zero_words = words(zeros.T, self.bits) - words(torch.ones_like(zeros.T), self.bits)
        else:
            zero_words = words((zeros.T - int(self.version == "gptq")) % 2**self.bits, self.bits)
        return {"qweight": words(codes, self.bits).T, "qzeros": zero_words, "scales": scales.T, "g_idx": groups}, twin


@dataclass(frozen=True)
class Awq(IntWeight):
    symmetric: bool = False

    @property
    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group, "zero_point": True, "version": "gemm"}

    def pack(self, module, weight):
        codes, scales, zeros, _, twin = self.round(module, weight)
        order = torch.arange(len(codes)).view(-1, 4, 2).mT.flatten()  # of each eight, the even ones first
        return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, twin


def compressed_config(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    named = {"quant_method": "compressed-tensors", "format": format}
    return named | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}


@dataclass(frozen=True)
class PackQuantized(IntWeight):
    @property
    def config(self):
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "actorder": self.order and "group",
        }
        grouping = {"strategy": "channel"} if self.group == -1 else {"strategy": "group", "group_size": self.group}
        return compressed_config("pack-quantized", weights | grouping)

    def pack(self, module, weight):
        codes, scales, zeros, groups, twin = self.round(module, weight)
        tensors = {"packed": words(codes, self.bits), "scale": scales, "shape": torch.tensor(weight.shape)}
        tensors |= {} if self.symmetric else {"zero_point": words(zeros.T, self.bits).T}
        tensors |= {"g_idx": groups} if self.order else {}
        return {f"weight_{kind}": tensor for kind, tensor in tensors.items()}, twin


@dataclass(frozen=True)
class W8A8(IntWeight):
    bits: int = 8
    group: int = -1

    @property
    def config(self):
        numbers = {"type": "int", "num_bits": 8, "symmetric": True}
        inputs = numbers | {"strategy": "token", "dynamic": True}
        return compressed_config("int-quantized", numbers | {"strategy": "channel"}, inputs)

    def pack(self, module, weight):
        codes, scales, zeros, _, twin = self.round(module, weight)
        return {"weight": (codes - zeros).to(torch.int8), "weight_scale": scales}, twin


@dataclass(frozen=True)
class Fp8:
    method: str | None  # None leaves the checkpoint dense, for `quantization="fp8"`
    scales: str | tuple[int, int] = "channel"  # or "tensor", or a block's size
    inputs: str | None = "dynamic"

    @property
    def config(self):
        block = None if isinstance(self.scales, str) else list(self.scales)
        if self.method != "compressed-tensors":
            return self.method and {
                "quant_method": self.method,
                "activation_scheme": self.inputs,
                "weight_block_size": block,
            }
        numbers = {"type": "float", "num_bits": 8}
        weights = numbers | {"strategy": "block" if block else self.scales, "block_structure": block}
        inputs = self.inputs and numbers | {"dynamic": self.inputs == "dynamic"}
        return compressed_config("float-quantized" if inputs else "naive-quantized", weights, inputs)

    def pack(self, module, weight):
        out_features, in_features = weight.shape
        height, width = {"tensor": (out_features, in_features), "channel": (1, in_features)}.get(
            self.scales, self.scales
        )
        scales = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        spread = scales[torch.arange(out_features) // height][:, torch.arange(in_features) // width]
        values = (weight / spread).clamp(-448, 448).to(FP8)
        name = "weight_scale_inv" if self.method == "fp8" and not isinstance(self.scales, str) else "weight_scale"
        tensors = {"weight": values, name: scales.view(()) if self.scales == "tensor" else scales}
        return tensors | (
            {"input_scale": torch.tensor(0.02)} if self.inputs == "static" else {}
        ), values.float() * spread


def modelopt_config(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | settings


@dataclass(frozen=True)
class ModelOptFp8(Fp8):
    method: str = "modelopt"
    scales: str | tuple[int, int] = "tensor"
    inputs: str | None = "static"

    @property
    def config(self):
        return modelopt_config("FP8" if self.scales == "tensor" else "FP8_PB_WO")

    def pack(self, module, weight):
        tensors, twin = super().pack(module, weight)
        if self.scales != "tensor":
            tensors["weight_scale"] = tensors["weight_scale"][:, None, :, None]
        return tensors, twin


@dataclass(frozen=True)
class Fp4:
    method: str = "modelopt"
    numbers: str = "nvfp4"

    @property
    def group(self):
        return 16 if self.numbers == "nvfp4" else 32

    @property
    def config(self):
        if self.method == "modelopt":
            return modelopt_config(self.numbers.upper(), group_size=self.group)
        strategy = "tensor_group" if self.numbers == "nvfp4" else "group"
        weights = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": self.group}
        return compressed_config(f"{self.numbers}-pack-quantized", weights)

    def pack(self, module, weight):
        needed = F.max_pool1d(weight.abs(), self.group, ceil_mode=True) / 6
        if self.numbers == "mxfp4":
            exponents = needed.log2().ceil().clamp(min=-127)
            scales, tensors = exponents.exp2(), {"weight_scale": (exponents + 127).byte()}
        else:
            whole = needed.max() / 448
            tensors = {"weight_scale": (needed / whole).clamp(2**-9, 448).to(FP8)}
            tensors |= {"weight_scale_2": whole} if self.method == "modelopt" else {"weight_global_scale": 1 / whole}
            scales = tensors["weight_scale"].float() * whole
        spread = scales.repeat_interleave(self.group, 1)[:, : weight.shape[1]]
        nearest = torch.bucketize((weight / spread).abs().contiguous(), (E2M1[:7] + E2M1[1:8]) / 2)
        codes = nearest + 8 * (weight < 0)
        name = "weight" if self.method == "modelopt" else "weight_packed"
        return tensors | {name: (codes[:, ::2] + 16 * codes[:, 1::2]).byte()}, E2M1[codes] * spread


FORMATS = {
    "gptq-4": Gptq(group=128),
    "gptq-4-act-order": Gptq(group=64, symmetric=False, order="shared"),
    "gptq-8-channel": Gptq(bits=8, group=-1),
    "gptq_v2-4": Gptq(symmetric=False, version="gptq_v2"),
    "gptq_v2-8-own-orders": Gptq(bits=8, group=48, symmetric=False, order="own", version="gptq_v2"),
    "awq": Awq(),
    "w4a16": PackQuantized(),
    "w4a16-asymmetric-actorder": PackQuantized(symmetric=False, order="shared"),
    "w8a16-channel": PackQuantized(bits=8, group=-1, symmetric=False),
    "w8a8": W8A8(),
    "compressed-fp8-tensor": Fp8("compressed-tensors", "tensor", "static"),
    "compressed-fp8-channel-weights-only": Fp8("compressed-tensors", inputs=None),
    "compressed-fp8-block": Fp8("compressed-tensors", (16, 32)),
    "fp8-tensor": Fp8("fp8", "tensor", "static"),
    "fp8-block": Fp8("fp8", (128, 128)),
    "fbgemm_fp8": Fp8("fbgemm_fp8"),
    "modelopt-fp8": ModelOptFp8(),
    "modelopt-nvfp4": Fp4(),
    "compressed-mxfp4": Fp4("compressed-tensors", "mxfp4"),
    "fp8-at-load": Fp8(None),
}


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def quantized_copy(source, target, format, *, choose=None, **settings):
    """Returns the packed checkpoint's folder, its twin's, and the engine's options.

    `choose(module)` gives a matrix another format, or None to leave it dense. `settings` change the format's config.
    """
    config, packed = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    twin = dict(packed)
    for name in [name for name in packed if packed[name].dim() == 2 and name.endswith(".weight")]:
        module = name.removesuffix(".weight")
        if own := (choose or (lambda module: MATRIX.fullmatch(f"{module}.weight") and format))(module):
            turn = torch.t if config["model_type"] == "gpt2" else torch.detach  # it stores [inputs, outputs]
            tensors, rounded = own.pack(module, turn(packed[name]).float())
            twin[name] = turn(rounded)
            if format.config:
                del packed[name]
                packed |= {f"{module}.{kind}": tensor for kind, tensor in tensors.items()}
    described = {"quantization_config": format.config | settings} if format.config else {}
    options = {} if format.config else {"quantization": "fp8"}
    return save(target / "packed", config | described, packed), save(target / "twin", config, twin), options
