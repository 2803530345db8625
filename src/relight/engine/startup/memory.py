"""The memory plan: what is left for the KV cache once the weights and the worst step have theirs."""

import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from relight.core.errors import ShortageError, StartupError
from relight.core.options import DEFAULT_GPU_MEMORY_UTILIZATION, EngineOptions
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.layout import CacheLayout

MiB, GiB = 2**20, 2**30
CUDA_CONTEXT = 768 * MiB  # the driver's and the libraries' share of the card, which torch does not count
GPU_SLACK = 512 * MiB  # for CUDA graphs, and for the gaps that steps of other shapes leave in the allocator
NCCL_BUFFERS = 1 * GiB
CPU_CACHE = 4 * GiB
HOST_TIER_SHARE = 0.8  # the most that it may take of the machine's free memory


@dataclass(frozen=True, kw_only=True)
class Card:
    """A GPU's bytes. `free` is the card's reading while this process holds `held`."""

    total: int
    free: int
    held: int
    weights: int
    worst_step: int
    models: int = 1  # each has graphs of its own
    sharers: int = 1  # the ranks on this card, which get equal parts
    nccl: bool = False
    planners: int = 1  # those of them that are this engine's, and have no cache yet; the others may have theirs


@dataclass(frozen=True)
class Room:
    """Bytes for the cache."""

    available: int  # the most that it can have
    preferred: int  # what it takes unless a size is asked for
    account: str  # where the rest went, and how to get more


@dataclass(frozen=True)
class CacheCosts:
    """What a rank's cache costs in bytes. A *block* here is one of every group, as `--kv-cache-tokens` counts them."""

    config: CacheConfig
    page_bytes: int
    max_pages: int  # that the kernels can address

    @classmethod
    def of(cls, layout: CacheLayout) -> "CacheCosts":
        return cls(layout.config, layout.page_bytes, layout.max_pages)

    @property
    def block_bytes(self) -> int:
        return self.config.pages_per_block * self.page_bytes

    @property
    def table_bytes(self) -> int:
        """What a page adds to `Tables.state_pages`, in an engine and in its standby, and to a keeper's checksums."""
        checksums = torch.int64.itemsize * (1 + self.config.spans_per_block)
        return 2 * torch.int32.itemsize * max(self.config.recurrent) + checksums

    def sequence_bytes(self, length: int) -> int:
        """Return the bytes of the smallest cache, in whole blocks, in which a sequence can reach `length` tokens."""
        return -(-self.config.peak_pages(length) // self.config.pages_per_block) * self.block_bytes


def gpu_room(options: EngineOptions, card: Card, *, keeper: bool = False, standby: bool = False) -> Room:
    """Work out how much of a GPU is left for the cache.

    A keeper plans for its engine's process too, and a standby may warm up while that runs its worst step. What they
    need comes from the allocator's counts, never from the difference of two readings of the card, which other
    processes change. Their memory matters only as a ceiling.
    """
    share = options.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
    engine = card.worst_step + card.models * GPU_SLACK + card.nccl * NCCL_BUFFERS
    needed = card.weights + engine * (1 + standby) + CUDA_CONTEXT * (keeper + standby)
    unused = card.free // card.planners + card.held - needed
    allowed = int(card.total * share) // card.sharers - CUDA_CONTEXT - needed
    account = f"the card has {gib(card.total)}, the weights take {gib(card.weights)} "
    account += f"and the largest step {gib(card.worst_step)}; "
    account += f"{card.sharers} ranks share it; " * (card.sharers > 1)
    # A size that is asked for outright overrides the default share, but not one that is given with it.
    sized = options.kv_cache_tokens or options.kv_cache_memory_bytes
    if unused < allowed or (sized and options.gpu_memory_utilization is None):
        others = max(card.total - card.free - card.held - CUDA_CONTEXT, 0)
        return Room(unused, unused, account + f"other processes hold {gib(others)}")
    return Room(allowed, allowed, account + f"--gpu-memory-utilization {share} allows {gib(card.total * share)}")


def fit_standby(options: EngineOptions, card: Card, costs: CacheCosts, notices: list[str]) -> tuple[bool, Room]:
    """Decide whether there is a standby, and return the room then left. It may not take what was asked for, or half."""
    without, room = (gpu_room(options, card, keeper=True, standby=standby) for standby in (False, True))
    token_bytes = costs.block_bytes // costs.config.block_size
    sized = options.kv_cache_memory_bytes or (options.kv_cache_tokens or 0) * token_bytes
    if options.kv_cache_tokens:
        sized += costs.config.pages_for_states * costs.page_bytes
    if room.available > (sized or max(without.available // 2, costs.sequence_bytes(options.max_model_len or 0))):
        return True, room
    notices.append(
        f"there is no standby, because it would take {gib(without.available - room.available)} of the "
        f"{gib(max(without.available, 0))} left for the KV cache; a recovery will take seconds"
    )
    return False, without


def cpu_room(free: int, one_sequence: int, all_sequences: int) -> Room:
    """Work out the room for a cache on the CPU. Memory is taken only as it is first used, but it has to be there."""
    preferred = min(max(CPU_CACHE, one_sequence), all_sequences, free // 2)
    return Room(free, preferred, f"the machine has {gib(free)} free")


def plan_pages(options: EngineOptions, room: Room, costs: CacheCosts) -> int:
    """Return how many pages the cache gets, besides the scratch page. They make whole blocks of every group."""
    block_size, block_bytes, pages_per_block = costs.config.block_size, costs.block_bytes, costs.config.pages_per_block
    max_blocks = (min(room.available // (costs.page_bytes + costs.table_bytes), costs.max_pages) - 1) // pages_per_block
    for_states = -(-costs.config.pages_for_states // pages_per_block)  # in blocks
    if max_blocks <= for_states:
        raise ShortageError(f"no memory is left for the KV cache: {room.account}")
    if options.kv_cache_tokens:
        num_blocks = -(-options.kv_cache_tokens // block_size) + for_states
    elif options.kv_cache_memory_bytes:
        num_blocks = options.kv_cache_memory_bytes // block_bytes
        if num_blocks <= for_states:
            needed = f"one block of {block_bytes} bytes"
            if for_states:
                needed += f" and the recurrent states of one sequence, {for_states * block_bytes} bytes"
            raise StartupError(f"kv_cache_memory_bytes {options.kv_cache_memory_bytes} is less than {needed}")
    else:
        wanted = max(room.preferred, costs.sequence_bytes(options.max_model_len or 1))
        num_blocks = min(wanted // block_bytes, max_blocks)
    if num_blocks > max_blocks:
        asked, allowed = ((count - for_states) * block_size for count in (num_blocks, max_blocks))
        raise ShortageError(
            f"a KV cache of {asked} tokens ({gib(num_blocks * block_bytes)}) does not fit: "
            f"{room.account}; ask for at most {allowed} tokens"
        )
    return num_blocks * pages_per_block


def plan_host_blocks(swap_space: float, free: int, block_bytes: int, notices: list[str]) -> int:
    """Return how many blocks of every group the host tier may come to hold."""
    size = min(swap_space * GiB, max(free, 0) * HOST_TIER_SHARE)
    if size < swap_space * GiB:
        notices.append(f"swap_space is lowered from {swap_space:g} GiB to {gib(size)}: {gib(max(free, 0))} is free")
    elif 0 < size < block_bytes:
        notices.append(f"swap_space {swap_space:g} GiB holds no block of {block_bytes} bytes, so it is not used")
    return int(size // block_bytes)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    try:  # a container's limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        counts = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return min(free, limit - int(counts["anon"]) - int(counts["shmem"]))
    except (OSError, ValueError, KeyError):
        return free


def peak_memory(device: torch.device) -> int:
    """Return the most that this process has held: of the card by torch's count, or else resident on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gib(size: float) -> str:
    return f"{size / GiB:.2f} GiB"
