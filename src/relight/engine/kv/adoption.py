"""Rebuilds a tier's index from the headers that a dead engine left, as far as every rank's pages bear them out."""

import itertools
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relight.core.collector import collector_paused
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Header, HeaderTable
from relight.engine.kv.pool import HELD, Block, BlockPool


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

    def agreeing_with(self, other: "Verified") -> "Verified":
        """Keep what another rank has found too."""
        pages, ours, theirs = np.intersect1d(self.pages, other.pages, assume_unique=True, return_indices=True)
        same = self.serials[ours] == other.serials[theirs]
        num_spans = np.minimum(self.num_spans[ours], other.num_spans[theirs])
        return Verified(pages[same], self.serials[ours][same], num_spans[same])


@collector_paused()
def adopt(pool: BlockPool, config: CacheConfig, table: HeaderTable, verified: Verified) -> int:
    """Fill a pool that has never been used with idle blocks, and return how many pages they have."""
    # A block may have been saved to the host twice. Its later copy has more spans, and is entered last.
    order = np.argsort(verified.num_spans)
    pages, serials, num_spans = (column[order].tolist() for column in verified)
    by_serial = dict(zip(serials, zip(pages, num_spans, strict=True), strict=True))
    headers = sorted(table.read(verified.pages, verified.serials))
    keys_of_states = {header.key for header in headers if header.group == config.state_group}
    found = []
    for (serial, group), own in itertools.groupby(headers, attrgetter("serial", "group")):
        parts = [by_serial.get(serial + number, (0, 0)) for number in range(pool.pages_per_block[group])]
        pages, num_spans = zip(*parts, strict=True)
        block = Block(group, pages, pool.on_host)
        block.serial, standing = serial, int(table.standing[pages[0]])
        if valid := _settle(block, list(own), min(num_spans), config):
            block.was_held = standing == HELD and not pool.on_host
            # Within a full block, only a running sequence or one with a recurrent state would resume.
            keys = [each.key for each in valid[:-1] if block.was_held or each.key in keys_of_states]
            block.is_worth_saving = group != config.state_group or 0 < standing < HELD
            found.append((standing, -serial, block, [*keys, valid[-1].key]))
    found.sort(key=lambda each: each[:2])  # Among those that were held, the ends of sequences are evicted first.
    pool.adopt([(block, keys, standing > 0) for standing, _, block, keys in found])
    return pool.num_pages - pool.num_blank


def _settle(block: Block, headers: list[Header], num_spans: int, config: CacheConfig) -> list[Header]:
    """Tell a block how much it holds, given the spans that match in all of its pages. Return the headers that hold."""
    lags = block.group < config.state_group and config.groups[block.group].policy.lags
    valid = headers if lags and num_spans else [header for header in headers if header.span < num_spans]
    if valid:
        num_tokens = (valid[-1].span + 1) * config.span
        block.num_summed = block.num_written = min(num_tokens, num_spans * config.span)
        block.open_at = num_tokens % config.block_size
    return valid
