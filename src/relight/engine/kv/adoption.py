"""Rebuilds a tier's index from the headers that a dead engine left, as far as every rank's pages bear them out."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relight.core.collector import collector_paused
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import HeaderTable
from relight.engine.kv.pool import FORGOTTEN, HELD, Block, BlockPool


class Verified(NamedTuple):
    """What the checksums say of some pages. Of a damaged page they give a serial number that no header has."""

    pages: NDArray[np.int64]
    serials: NDArray[np.int64]
    num_spans: NDArray[np.int64]  # how many of its first spans match

    def to_bytes(self) -> bytes:
        return np.stack(self).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Verified":
        return cls(*np.frombuffer(data, np.int64).reshape(3, -1))

    @classmethod
    def joined(cls, parts: list["Verified"]) -> "Verified":
        return cls(*np.concatenate([np.empty((3, 0), np.int64), *parts], axis=1))

    def agreeing_with(self, other: "Verified") -> "Verified":
        """Keep what another rank has found too."""
        pages, ours, theirs = np.intersect1d(self.pages, other.pages, assume_unique=True, return_indices=True)
        same = self.serials[ours] == other.serials[theirs]
        num_spans = np.minimum(self.num_spans[ours], other.num_spans[theirs])
        return Verified(pages[same], self.serials[ours][same], num_spans[same])

    def look_up(self, serials: NDArray[np.int64]) -> "Verified":
        """Return the page that has each of these serial numbers. Where none has it, no span matches."""
        # A block may have been saved to the host twice. Its later copy has more spans, and is sorted last.
        order = np.lexsort((self.num_spans, self.serials))
        nearest = order[np.searchsorted(self.serials[order], serials, side="right") - 1]
        return Verified(self.pages[nearest], serials, self.num_spans[nearest] * (self.serials[nearest] == serials))


@collector_paused()
def adopt(pool: BlockPool, config: CacheConfig, table: HeaderTable, verified: Verified) -> int:
    """Fill a pool that has never been used with idle blocks, and return how many pages they have."""
    headers = table.read(verified.pages, verified.serials)
    headers = headers.take(np.lexsort((headers["span"], headers["serial"])))
    found = [
        each
        for group in np.flatnonzero(np.bincount(headers["group"])).tolist()
        for each in _rebuild_group(group, pool, config, headers, table.standing, verified)
        if each[0] != FORGOTTEN
    ]
    # The sort is stable, so among those that were held the newest, which end their sequences, are evicted first.
    found.sort(key=lambda each: each[1].serial, reverse=True)
    found.sort(key=itemgetter(0))
    pool.adopt([(block, keys, standing > 0) for standing, block, keys in found])
    return pool.num_pages - pool.num_blank


def _rebuild_group(
    group: int,
    pool: BlockPool,
    config: CacheConfig,
    headers: NDArray[np.void],  # of all groups, in the order of their serial numbers and spans
    standings: NDArray[np.int64],
    verified: Verified,
) -> Iterator[tuple[int, Block, list[bytes]]]:
    """Yield the standing, the block and its keys for each of a group's blocks that has a header which still holds."""
    is_state = group == config.state_group
    keys_of_states = set(headers["key"][headers["group"] == config.state_group].tolist())
    headers = headers.compress(headers["group"] == group)
    parts = verified.look_up(headers["serial"][:, None] + np.arange(pool.pages_per_block[group]))
    num_spans = parts.num_spans.min(1)  # that match in all pages of each header's block
    lags = not is_state and config.groups[group].policy.lags
    holds = num_spans > (0 if lags else headers["span"])
    headers, pages, num_spans = headers.compress(holds), parts.pages[holds], num_spans[holds]

    # A block's last header says how much it holds.
    lasts = np.flatnonzero(np.diff(headers["serial"], append=0))
    num_tokens = (headers["span"][lasts].astype(np.int64) + 1) * config.span
    columns = (
        lasts,
        headers["serial"][lasts],
        standings[pages[lasts, 0]],
        np.minimum(num_tokens, num_spans[lasts] * config.span),
        num_tokens % config.block_size,
    )
    keys, first = headers["key"].tolist(), 0
    rows = zip(map(tuple, pages[lasts].tolist()), *(column.tolist() for column in columns), strict=True)
    for own_pages, last, serial, standing, num_summed, open_at in rows:
        block = Block(group, own_pages, pool.on_host)
        block.serial, block.open_at = serial, open_at
        block.num_summed = block.num_written = num_summed
        block.was_held = standing == HELD and not pool.on_host
        block.is_worth_saving = not is_state or 0 < standing < HELD
        own_keys = keys[first : last + 1]
        # Within a full block, only a running sequence or one with a recurrent state would resume.
        if first < last and not block.was_held:
            own_keys[:-1] = filter(keys_of_states.__contains__, own_keys[:-1])
        yield standing, block, own_keys
        first = last + 1
