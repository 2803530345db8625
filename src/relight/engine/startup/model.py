"""A model on its way to the device: built, with the types of its weights settled, and then filled."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from relight.core.checkpoint import model_files
from relight.core.errors import ShortageError
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.pinned import VerifiedFile, verify
from relight.core.quantization import Storage, choose_quantization
from relight.core.shard import Shard
from relight.engine.startup import memory
from relight.engine.startup.device import Platform
from relight.models import weights
from relight.models.base import CausalLM
from relight.models.loading import checkpoint, dummy
from relight.models.loading.stored import Stored
from relight.models.quantized.storage import choose_schemes
from relight.models.warm_up import warm_up_gemms
from relight.ops.collectives import ProcessGroups

Allocate = Callable[[list[Tensor]], list[Tensor]]  # memory for tensors that have none


class BlankModel:
    """One rank's shard. `weight_bytes` is the rank's, and the other counts and `storage` are the whole model's.

    Given a keeper's `storage`, it opens no file: its memory will be the keeper's, which is filled already. A draft head
    is given the `groups` of its target.
    """

    def __init__(
        self,
        options: EngineOptions,
        spec: ModelSpec,
        platform: Platform,
        storage: Storage | None = None,
        rank: int = 0,
        groups: ProcessGroups | None = None,
    ) -> None:
        self._seed, self._platform, self._groups = options.seed, platform, groups
        shard = Shard(spec, options.tensor_parallel_size, options.pipeline_parallel_size, rank)
        self.model = self._build(spec, shard)
        self._whole = self.model if shard.tensor_size == shard.num_stages == 1 else self._build(spec, Shard(spec))
        self.num_parameters = weights.count(self._whole) - weights.count(self._whole.tower)
        self.num_active_parameters = self._count_active(Tensor.numel)
        self._dense_bytes = weights.count(self.model) * platform.dtype.itemsize
        self.quantization = choose_quantization(spec.quantization, options)
        self._stored = None
        self._verified: list[VerifiedFile] = []
        if storage is None and options.load_format != "dummy":
            self._verified = [verify(file) for file in spec.weight_files]
            sources = {Path(file.pinned.path): file.path for file in self._verified}
            files = list(sources) or model_files(spec, options.load_format)
            self._stored = self._open(files, sources)
        self.storage = storage or self._choose_storage()
        self._settle()
        self.weight_bytes = sum(blank.nbytes for blank in weights.blanks(self.model))
        self.active_bytes = self._count_active(lambda parameter: parameter.nbytes)
        self.expert_bytes = sum(weight.nbytes for experts in self._mixtures() for weight in experts.parameters())

    def attach(self, allocate: Allocate) -> None:
        weights.attach(self.model, allocate(weights.blanks(self.model)))

    @property
    def bytes_to_pack(self) -> int:
        """How many of `weight_bytes` `pack` replaces by a layout of the process's own."""
        return weights.count_bytes_to_pack(self.model) if self._platform.packs_for_cpu else 0

    def check_fit(self) -> int:
        """Return the bytes that the weights need, or raise a `ShortageError` if so many are not free."""
        platform, needed = self._platform, self.weight_bytes
        packed = bool(self.storage.schemes) and not platform.packs_for_cpu
        if not packed:
            needed = max(needed, self._dense_bytes)
        if needed > (free := memory.free_memory(platform.device)):
            raise ShortageError(
                f"the weights need {memory.gib(needed)} in {self.describe() if packed else platform.dtype}, "
                f"and {memory.gib(free)} is free on the {platform.device.type} device"
            )
        return needed

    def load(self, allocate: Allocate) -> None:
        self.check_fit()
        self.attach(allocate)
        if self._stored:
            self._fill(self._stored)
            for file in self._verified:
                file.check_unchanged()
        else:
            self._fill_randomly()

    def pack(self) -> None:
        if self._platform.packs_for_cpu:
            weights.pack_for_cpu(self.model)

    def describe(self) -> str | None:
        """Such as "gptq int4"."""
        kinds = sorted({scheme.numbers for scheme in self.storage.schemes.values()})
        return " ".join(dict.fromkeys([self.quantization.method, *kinds])) if self.quantization and kinds else None

    def warm_up(self, max_tokens: int, logit_rows: int) -> None:
        """Compile every GEMM kernel that the model can reach."""
        warm_up_gemms(self.model, max_tokens, logit_rows)

    def _build(self, spec: ModelSpec, shard: Shard) -> CausalLM:
        return weights.build(spec, self._platform.ops, shard, self._groups)

    def _mixtures(self) -> Sequence[nn.Module]:
        return weights.list_experts(self._whole)

    def _count_active(self, size: Callable[[Tensor], int]) -> int:
        return weights.count_active(self._whole, size)

    def _open(self, files: list[Path], sources: dict[Path, str]) -> Stored:
        return Stored(files, functools.partial(weights.rename, self._whole), sources)

    def _settle(self) -> None:
        for model in {self.model, self._whole}:
            weights.settle(model, self.storage, self._platform.dtype)

    def _fill(self, stored: Stored) -> None:
        checkpoint.fill_from_checkpoint(self.model, stored)

    def _fill_randomly(self) -> None:
        dummy.fill_randomly(self.model, self._whole, self._seed)

    def _choose_storage(self) -> Storage:
        model, stored, quantization = self._whole, self._stored, self.quantization
        schemes = choose_schemes(model, quantization, stored, self._platform.fp8_gemms) if quantization else {}
        promised = quantization is not None and quantization.cache_scales and not model.spec.as_head
        scaled = stored is not None and (promised or checkpoint.has_cache_scales(model, stored))
        return Storage(schemes, cache_scales=scaled and self._platform.fp8_cache)


def rounding_notices(blanks: list[BlankModel], platform: Platform) -> list[str]:
    """Return a notice for each way in which these models' checkpoints round activations, and the kernels do not."""
    quantizations = [blank.quantization for blank in blanks if blank.quantization]
    schemes = [rule.scheme for each in quantizations for rule in each.rules if rule.scheme]
    notices = []
    if not platform.fp8_gemms and any(scheme.activations for scheme in schemes):
        notices.append("only the weights are rounded to FP8: activations need a GPU of compute capability 8.9 or more")
    if any(scheme.format == "int-quantized" for scheme in schemes):
        notices.append("only the weights are 8-bit integers: the kernels round no activations to integers")
    if any(each.fp4_inputs_rounded for each in quantizations):
        notices.append("only the weights are 4-bit floats: the kernels leave their activations unrounded")
    return notices
