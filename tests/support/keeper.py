"""A keeper inside the test's process."""

import dataclasses

import numpy as np
import torch

from relight.core.messages import Activate
from relight.engine.startup.device import choose_platform
from relight.engine.startup.rank_memory import RankMemory
from tests.support.engines import LocalEngine, describe
from tests.support.processes import wait_until

OPTIONS = {"kv_cache_tokens": 448, "block_size": 32, "swap_space": 0.02, "max_num_batched_tokens": 96, "standby": True}


class Keeper:
    """The memory that a keeper process would own, and a succession of engines that map it."""

    @torch.inference_mode()
    def __init__(self, folder, platform=None, **options):
        self.start_standby = lambda: LocalEngine(folder, platform=platform, kept=self.kept, **options)
        chosen, spec = describe(folder, options)
        own = dataclasses.replace(choose_platform(chosen, spec, []), **platform or {})
        # A process cannot open its own CUDA handles, so on a GPU `tests/front/test_recovery_gpu.py` does this.
        self.memory = RankMemory(chosen, spec, own, [], is_keeper=True)
        self.kept = self.memory.describe_for_engines()

    @torch.inference_mode()
    def take_over(self, **command):
        local = self.start_standby()
        take_over = local.engine.take_over
        local.engine.advance()  # A standby runs its loop too.
        assert local.scheduler.cache.host.pool.num_pages == 0
        local.activated = take_over.begin(Activate(**command))
        wait_until(lambda: take_over.poll() or not take_over.awaits_host_tier)
        return local

    @torch.inference_mode()
    def damage(self, rng):
        """Overwrite, swap or zero rows of everything that an engine can write to."""
        memory, headers = self.memory, self.memory.headers
        host_pages = memory.host_memory._bytes.view(-1, memory.store.layout.page_bytes)
        in_use = host_pages[: 1 + int(np.flatnonzero(headers.host.standing).max(initial=0))]
        books = [memory.checksums._table, *(torch.from_numpy(table._headers) for table in headers)]
        for rows in [memory.store.as_pages(), in_use.view(torch.int64)] * 3 + books:
            count = min(len(rows), len(in_use) + memory.store.num_pages)
            one, other = rows[rng.randrange(count)], rows[rng.randrange(count)]
            match rng.randrange(4):
                case 0:
                    one.zero_()
                case 1:
                    one[...], other[...] = other.clone(), one.clone()
                case 2:
                    one.copy_(other.clone())
                case 3:
                    one[..., rng.randrange(one.shape[-1])] = 0x7F
