"""One rank's checksums of a keeper's cache, in both tiers."""

import itertools

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import upload_int64
from relight.engine.kv.adoption import Verified
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.pool import SCRATCH_PAGE
from relight.engine.kv.store import Int64s, KVStore
from relight.engine.step import Copy, Spans
from relight.ops import Ops

PIECE_SPANS = 2**15  # are verified at a time, which bounds the memory that this takes


def blank_table(layout: CacheLayout, num_pages: int, num_host_pages: int) -> Tensor:
    """Return a tensor without memory that has the shape of `PageChecksums`' table."""
    shape = 1 + num_pages + num_host_pages, 1 + layout.config.spans_per_block
    return torch.empty(shape, dtype=torch.int64, device="meta")


class PageChecksums:
    """The table lies on the device, and has a row for each of its pages and then for each of the host tier's.

    A row begins with the length of a *run*, the words of one head in one span, or with 0 if the page was never used.
    For each span it then has the checksum plus the page's serial number. Subtracting the checksum of what the page
    holds now gives that number back only if nothing has changed.
    """

    def __init__(self, store: KVStore, table: Tensor, ops: Ops) -> None:
        self._table, self._ops, self._device = table, ops, table.device
        self._pages, self._first_host_row = store.as_pages(), store.num_pages
        layout, config = store.layout, store.layout.config
        self._num_spans = config.spans_per_block
        runs = [
            config.span * head_dim * layout.itemsizes.cache // torch.int32.itemsize for head_dim in layout.head_dims
        ]
        self._runs = [*runs, runs[0]]  # by group. A state has no heads, so any length serves it.

    def warm_up(self) -> None:
        """Load the kernels. Only the scratch page's row is written, so another engine may be serving."""
        for group, count in itertools.product(range(len(self._runs)), (1, self._num_spans)):
            self.update([Spans(group, (SCRATCH_PAGE,), 0, 0, count)])
        self._copy_rows(*np.full((2, 1), SCRATCH_PAGE))

    def clear(self) -> None:
        self._table.zero_()

    def update(self, completed: list[Spans]) -> None:
        """Queue the checksums of spans that have been written."""
        for run in {self._runs[each.group] for each in completed}:
            alike = [each for each in completed if self._runs[each.group] == run]
            pages, spans, serials = _expand(alike)
            cells = pages * self._table.shape[1]
            columns = pages, spans, np.concatenate([serials, np.full_like(pages, run)]), np.r_[cells + 1 + spans, cells]
            on_pages, on_spans, values, on_cells = upload_int64(self._device, *columns)
            values[: len(pages)] += self._ops.checksum_spans(self._words(self._pages, run), on_pages, on_spans)
            self._table.view(-1).index_put_((on_cells,), values)

    def note_saves(self, copies: list[Copy]) -> None:
        """Let the checksums follow the pages that a step saves to the host tier."""
        if saves := [(copy.source, self._first_host_row + copy.target) for copy in copies if copy.kind == "save"]:
            self._copy_rows(*np.array(saves).T.copy())

    def read_rows(self) -> tuple[Int64s, Int64s]:
        """Return the rows of the device's pages and those of the host tier's, each indexed by page."""
        rows = self._table.cpu().numpy()
        return rows[: self._first_host_row + 1], rows[self._first_host_row :].copy()

    def last_used(self, rows: Int64s) -> int:
        """Return the last page that these rows have checksums for, or 0."""
        return int(np.flatnonzero(np.isin(rows[:, 0], self._runs)).max(initial=0))

    def verify(self, rows: Int64s, slab: Tensor | None = None, first: int = 1) -> Verified:
        """Check the device's pages against their rows, or else a copy on the device of host pages from `first` on."""
        memory, found = self._pages[first:] if slab is None else slab, []
        for run in set(self._runs):
            used = first + np.flatnonzero(rows[first : first + len(memory), 0] == run)
            for pages in filter(len, np.array_split(used, 1 + len(used) * self._num_spans // PIECE_SPANS)):
                which = np.repeat(pages - first, self._num_spans), np.tile(np.arange(self._num_spans), len(pages))
                sums = self._ops.checksum_spans(self._words(memory, run), *upload_int64(self._device, *which))
                serials = rows[pages, 1:] - sums.cpu().numpy().reshape(len(pages), -1)
                found.append(Verified(pages, serials[:, 0], (serials == serials[:, :1]).cumprod(1).sum(1)))
        return Verified.joined(found)

    def _words(self, pages: Tensor, run: int) -> Tensor:
        return pages.view(torch.int32).view(*pages.shape[:2], -1, self._num_spans, run)

    def _copy_rows(self, sources: Int64s, targets: Int64s) -> None:
        on_sources, on_targets = upload_int64(self._device, sources, targets)
        self._table.index_put_((on_targets,), self._table.index_select(0, on_sources))


def _expand(completed: list[Spans]) -> tuple[Int64s, Int64s, Int64s]:
    """Return the page, the number and the page's serial number of each span."""
    _, pages, serials, starts, stops = zip(*completed, strict=True)
    sizes = np.array([len(each) for each in pages])
    counts = np.repeat(np.subtract(stops, starts), sizes)  # by page
    spans = np.repeat(np.repeat(starts, sizes), counts) + _count_within(counts)
    by_page = (
        np.fromiter(itertools.chain.from_iterable(pages), np.int64),
        np.repeat(serials, sizes) + _count_within(sizes),
    )
    return np.repeat(by_page[0], counts), spans, np.repeat(by_page[1], counts)


def _count_within(sizes: Int64s) -> Int64s:
    """Count from 0 up to each of the sizes in turn."""
    counted: Int64s = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return counted
