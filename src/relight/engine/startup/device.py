"""The device that an engine runs on, and every choice that follows from it."""

import contextlib
import dataclasses
import importlib
from dataclasses import dataclass

import torch

from relight.core.errors import ShortageError, StartupError, brief, concerning_the_draft
from relight.core.model import ModelSpec, Recurrent, check_dtype
from relight.core.options import EngineOptions
from relight.core.shortages import is_shortage
from relight.engine.distributed.process_groups import Backend
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.layout import Itemsizes, segment_bytes
from relight.engine.startup.model_kind import model_kind
from relight.ops import Ops, reference
from relight.ops.weights import FP8

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


class NoContextError(StartupError):
    """The GPU gave this process no CUDA context, as it does to a second process in exclusive compute mode."""


@dataclass(frozen=True, kw_only=True)
class Platform:
    device: torch.device
    name: str
    dtype: torch.dtype
    fp8_cache: bool
    fp8_gemms: bool  # whether inputs can be rounded to 8 bits too, where the weights are
    has_ordered_gemms: bool = False  # whether the order of their sums is the same for any number of rows
    packs_for_cpu: bool
    ops: Ops
    graphs: bool
    steps_in_flight: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    swap_space: float
    step_timeout: float
    rendezvous: Rendezvous
    backend: Backend | None = None  # between ranks
    sharers: int = 1  # the ranks, of any replica, that use this GPU
    planners: int = 1  # this engine's among them

    @property
    def itemsizes(self) -> Itemsizes:
        return Itemsizes(cache=self.cache_dtype.itemsize, model=self.dtype.itemsize)

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else self.dtype


def prepare_kernels() -> None:
    """Do the slow work before a first kernel that needs neither the model nor a CUDA context, if there is a GPU."""
    if torch.cuda.is_available():
        with contextlib.suppress(ImportError):  # An old card needs no Triton, and a newer one reports this later.
            from triton.runtime.cache import triton_key

            importlib.import_module("relight.ops.kernels")
            triton_key()  # It hashes Triton's own files, and keeps the result for the keys of compiled kernels.


def choose_platform(
    options: EngineOptions, spec: ModelSpec, notices: list[str], rendezvous: Rendezvous | None = None
) -> Platform:
    rendezvous = rendezvous or Rendezvous()
    check_dtype(spec, options.dtype)
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    platform = _cuda(options, spec, notices, rendezvous) if on_gpu else _cpu(options, notices, rendezvous)
    return _among_ranks(platform, notices) if rendezvous.size > 1 else platform


def _among_ranks(platform: Platform, notices: list[str]) -> Platform:
    device, rendezvous = platform.device, platform.rendezvous
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    # Rank 0 lays out the attention of a step for all of them.
    kinds = set(rendezvous.exchange("device", card.name if card else "a CPU"))
    if len(kinds) > 1:
        raise StartupError(f"an engine's ranks need devices of one kind, and these have {' and '.join(sorted(kinds))}")
    if card and len(set(rendezvous.exchange("card", str(card.uuid)))) == rendezvous.size:
        return dataclasses.replace(platform, backend="nccl")
    if card:
        notices.append("ranks on one GPU talk over gloo and use no CUDA graphs, which is far slower than one rank")
    return dataclasses.replace(platform, backend="gloo", graphs=False)


def _cpu(options: EngineOptions, notices: list[str], rendezvous: Rendezvous) -> Platform:
    if options.device == "cuda":
        raise StartupError(f"--device cuda was asked for, but torch {torch.__version__} finds no CUDA device")
    if options.gpu_memory_utilization is not None:
        notices.append("gpu_memory_utilization has no effect on the CPU; --kv-cache-tokens sizes the cache there")
    if rendezvous.seat.slots > 1:
        torch.set_num_threads(max(torch.get_num_threads() // rendezvous.seat.slots, 1))
    threads = torch.get_num_threads()
    return Platform(
        device=torch.device("cpu"),
        name=f"{threads} CPU thread{'s' * (threads > 1)}",
        dtype=DTYPES.get(options.dtype, torch.float32),
        fp8_cache=options.kv_cache_dtype != "auto",
        fp8_gemms=False,
        packs_for_cpu=True,
        ops=reference,
        graphs=False,
        steps_in_flight=1,  # launching a step computes it, so there is nothing to overlap
        block_size=options.block_size or 16,
        max_num_seqs=options.max_num_seqs or 128,
        max_num_batched_tokens=options.max_num_batched_tokens or 512,
        swap_space=options.swap_space or 0,  # the cache is in host memory already
        step_timeout=options.step_timeout or 300,
        rendezvous=rendezvous,
    )


def _check_head_size(size: int, fp8_cache: bool) -> None:
    if size % 8 or size > 512:
        raise StartupError(f"head size {size} is not supported on a GPU: it must be 8, 16, 24, ... 512")
    if fp8_cache and size % 16:
        raise StartupError(
            f"an FP8 cache needs a head size that 16 divides, and this model's is {size}; leave --kv-cache-dtype out"
        )


def _check_head_sizes(spec: ModelSpec, fp8_cache: bool) -> None:
    for size in sorted({cache.head_dim for _, cache in spec.paged_layers}):
        _check_head_size(size, fp8_cache)


def _check_recurrent_layers(spec: ModelSpec, block_size: int, cache_itemsize: int) -> None:
    for cache in {layer.cache for layer in spec.layers if isinstance(layer.cache, Recurrent)}:
        if cache.head_dim != cache.value_dim or cache.head_dim not in (16, 32, 64, 128):
            raise StartupError(
                f"DeltaNet's keys of {cache.head_dim} and values of {cache.value_dim} are not supported on a GPU: "
                "both must have one size of 16, 32, 64 or 128"
            )
        if segment_bytes(spec, block_size, cache_itemsize) % (4 * cache.head_dim):
            raise StartupError(
                f"a block of {block_size} tokens is too small for this model's recurrent states; raise --block-size"
            )


def _gpu_dtype(options: EngineOptions, spec: ModelSpec, card_name: str, has_bfloat16: bool) -> torch.dtype:
    """Choose the type that the model and its draft model compute in."""
    fits_float16 = not any(each.overflows_float16 for each in (spec, spec.draft) if each)
    without_bfloat16 = "float16" if fits_float16 else "float32"
    if options.dtype == "bfloat16" and not has_bfloat16:
        raise StartupError(f"{card_name} has no bfloat16; use --dtype {without_bfloat16}")
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    if not has_bfloat16:
        return DTYPES[without_bfloat16]
    return torch.float16 if model_kind(spec).prefers_float16 and fits_float16 else torch.bfloat16


def _create_context(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        kind = ShortageError if is_shortage(error) else NoContextError
        raise kind(f"cannot use GPU {device.index} ({brief(error)})") from None


def _cuda(options: EngineOptions, spec: ModelSpec, notices: list[str], rendezvous: Rendezvous) -> Platform:
    seat, count = rendezvous.seat, torch.cuda.device_count()
    device = torch.device("cuda", seat.slot % count)
    _create_context(device)
    if seat.slots > count:
        notices.append(f"{seat.slots} ranks share the memory and the time of {count} GPU{'s' * (count > 1)}")
    card = torch.cuda.get_device_properties(device)
    ops: Ops = reference
    fp8_cache = options.kv_cache_dtype != "auto"
    if card.major >= 8:
        from relight.ops import kernels  # Triton is not installed everywhere

        ops = kernels
        _check_head_sizes(spec, fp8_cache)
        if spec.draft:
            with concerning_the_draft(options.speculative_model):
                _check_head_sizes(spec.draft, fp8_cache)
    else:
        notices.append(f"{card.name} is too old for the kernels (compute capability 8.0); using slower PyTorch code")
    dtype = _gpu_dtype(options, spec, card.name, has_bfloat16=card.major >= 8)
    if options.dtype == "auto" and dtype == torch.float32:
        notices.append(
            f"computing in float32, which takes twice the memory: {card.name} has no bfloat16, and this model's "
            "activations can overflow float16"
        )
    block_size = options.block_size or 64
    if ops is not reference:
        _check_recurrent_layers(spec, block_size, 1 if fp8_cache else dtype.itemsize)
    step_tokens = model_kind(spec).gpu_step_tokens(interactive=bool(options.interactive))
    return Platform(
        device=device,
        name=card.name,
        dtype=dtype,
        fp8_cache=fp8_cache,
        fp8_gemms=(card.major, card.minor) >= (8, 9),
        has_ordered_gemms=(card.major, card.minor) == (9, 0) and dtype.itemsize == 2,
        packs_for_cpu=False,
        ops=ops,
        graphs=ops is not reference and not options.enforce_eager,
        steps_in_flight=2,
        block_size=block_size,
        max_num_seqs=options.max_num_seqs or (512 if card.total_memory >= 40e9 else 128),
        max_num_batched_tokens=options.max_num_batched_tokens or step_tokens,
        swap_space=4 if options.swap_space is None else options.swap_space,
        step_timeout=options.step_timeout or 30,
        rendezvous=rendezvous,
        sharers=len(range(seat.slot % count, seat.slots, count)),
        planners=len(range(seat.rank % count, min(rendezvous.size, seat.slots), count)) or 1,
    )
