"""Rank 0's part when its engine begins to serve: it adopts the blocks that every rank has found intact.

A keeper's cache outlives its engine, but the index does not. The next engine rebuilds it and trusts nothing, since a
dying engine may have written anywhere.

- Sealing. A block gets a *serial number* that is never used again. In the step that completes a *span* of 16 tokens,
  every rank stores the span's checksum plus that number (`PageChecksums`). When the step commits, rank 0 writes a
  *header* that gives the number a key (`Sealer`). Nothing waits for the device.
- Verifying. Each rank of the new engine sums its pages again and subtracts (`Inspection`). An intact page gives its
  serial number back, and any other gives noise. A block is adopted as far as every rank finds all of its pages, and a
  header with a good CRC names them. No header is ever cleared, so a kill at any moment can cause only a miss.
- Resuming is an ordinary lookup. A running sequence's partly filled blocks, and its newest state, have the key of their
  last whole span. The keys of earlier spans stay, for a front that had not received the last tokens. Tails are not
  sealed. The first sequence to resume in a partly filled block goes on in it, so a full cache needs no room for copies.
  Such sequences start ahead of the queue, which would evict their blocks. The order of eviction is kept too.
- A block in the host tier has its checksums and headers with it. Host memory is slow to read, so a thread verifies it
  on the device, a slab at a time, while the steps go on. The tier is not used until then.
- The old engine must be reaped first, since nothing else shows that its copies have ended, even after a CUDA fault. If
  it reported its own failure, the standby reads the running sequences' prompts meanwhile. `kv/slab_server.py` says how
  reaping is kept short. On the CPU, and where the driver refuses such slabs, the host tier is a memfd.
"""

import functools

from relight.core.messages import Activate, Activated, Post
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.adoption import Verified, adopt
from relight.engine.kv.headers import Headers
from relight.engine.kv.host_store import HostStore
from relight.engine.kv.manager import KVCacheManager
from relight.engine.runner.inspection import Inspection, Tier, post_key, size_key


class TakeOver:
    """Without a keeper's `headers`, there is nothing to adopt."""

    def __init__(
        self,
        cache: KVCacheManager,
        host: HostStore,
        headers: Headers | None,
        inspection: Inspection,
        rendezvous: Rendezvous,
    ) -> None:
        # Until the host tier is adopted it gets no pages, so nothing is saved there or restored from there.
        self.awaits_host_tier = headers is not None
        self._cache, self._host, self._headers = cache, host, headers
        self._inspection, self._rendezvous = inspection, rendezvous

    @property
    def num_host_pages(self) -> int:
        """The host pages that steps may use. With keepers, no rank may have to wait for one, which could be frozen."""
        if not self._headers:
            return self._host.num_pages
        posted = (int(self._rendezvous.posts[size_key(rank)]) for rank in range(1, self._rendezvous.size))
        return min([self._host.num_pages, *posted])

    def begin(self, command: Activate) -> Activated:
        """Adopt the device's blocks, and return the answer to the front."""
        self._inspection.begin(command)
        weights_intact, num_pages = self._inspection.check_weights(), 0  # The device sums while the host adopts.
        if self._headers:
            num_pages = adopt(self._cache.pool, self._cache.config, self._headers.device, self._gather("device"))
        return Activated(weights_intact(), self._cache.config.as_tokens(num_pages))

    def note_post(self, post: Post) -> None:
        self._rendezvous.posts[post.key] = post.value

    def poll(self) -> None:
        """Adopt the host tier's blocks, if every rank has checked its pages by now."""
        if not (self._headers and self.awaits_host_tier):
            return
        self._inspection.poll()
        if all(key in self._rendezvous.posts for key in self._keys("host")):
            pool = self._cache.host.pool
            pool.grow(self.num_host_pages)
            adopt(pool, self._cache.config, self._headers.host, self._gather("host"))
            self.awaits_host_tier = False

    def _keys(self, tier: Tier) -> list[str]:
        return [post_key(tier, rank) for rank in range(self._rendezvous.size)]

    def _gather(self, tier: Tier) -> Verified:
        by_rank = (Verified.from_bytes(self._rendezvous.read(key)) for key in self._keys(tier))
        return functools.reduce(Verified.agreeing_with, by_rank)
