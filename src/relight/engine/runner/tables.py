"""What the device knows of each running sequence, which owns one row of each table."""

import itertools

import numpy as np
import torch

from relight.engine.copies import ALIGNMENT, upload
from relight.engine.kv.store import KVStore

TableEntry = tuple[int, int, int, int]  # block table, row, index in the row, page


class Tables:
    """The block tables begin as zeros, which point at the scratch page. Entries for freed blocks stay, unread."""

    def __init__(self, store: KVStore, max_num_seqs: int, max_model_len: int, max_drafts: int = 0) -> None:
        layout, device = store.layout, store.buffer.device
        config = layout.config
        width = -(-max_model_len // (config.block_size * ALIGNMENT)) * ALIGNMENT
        self.num_rows, self.max_drafts = max_num_seqs, max_drafts
        self.host_blocks = np.zeros((config.pages_per_block, max_num_seqs, width), np.int32)
        self.blocks = torch.zeros(self.host_blocks.shape, dtype=torch.int32, device=device)
        # Each row's newest sampled token; then each row's first draft, and so on. A forward pass reads them here, and
        # need not wait for the host to see them. Until a round's verdict, a draft's place has the token after it.
        self.sampled = torch.zeros((1 + max_drafts) * max_num_seqs, dtype=torch.int32, device=device)
        self.rejected = torch.zeros(max_num_seqs, dtype=torch.int32, device=device)  # drafts, in each row's last round
        # For each table, what turns a page into a block number of `KVStore.layer_cache`.
        self._scales = np.repeat(layout.layers_per_slice, [group.pages_per_block for group in config.groups])
        # The pages of each recurrent state and tail, by its first page.
        self.state_pages = torch.zeros(1 + store.num_pages, max(config.recurrent), dtype=torch.int32, device=device)

    def update_host(self, entries: list[TableEntry]) -> None:
        """Enter new blocks in the host's tables, which in a pipeline are several steps ahead of the device's."""
        if entries:
            tables, rows, indices, blocks = self._columns(entries)
            self.host_blocks[tables, rows, indices] = blocks

    def update_device(self, entries: list[TableEntry]) -> None:
        if entries:
            *where, blocks = upload(self.blocks.device, *self._columns(entries))
            self.blocks.index_put_(tuple(where), blocks)

    def enter_states(self, states: list[tuple[int, ...]]) -> None:
        """Enter the pages of new states and tails on the device."""
        if states:
            width = self.state_pages.shape[1]
            padded = np.array([pages + (0,) * (width - len(pages)) for pages in states], np.int32)
            handles, pages = upload(self.state_pages.device, padded[:, 0], padded.ravel())
            self.state_pages.index_put_((handles,), pages.view(-1, width))

    def _columns(self, entries: list[TableEntry]) -> np.ndarray:
        columns = np.fromiter(itertools.chain.from_iterable(entries), np.int64).reshape(-1, 4).T
        columns[3] *= self._scales[columns[0]]
        return columns
