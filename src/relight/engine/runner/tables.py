"""What the device knows of each running sequence, which owns one row of each table."""

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.kv.pool import SCRATCH_BLOCK


class Tables:
    def __init__(self, cache: Tensor, max_num_seqs: int, max_model_len: int, max_drafts: int = 0) -> None:
        self.num_rows = max_num_seqs
        self.host_blocks = np.full((max_num_seqs, -(-max_model_len // cache.shape[-2])), SCRATCH_BLOCK, np.int32)
        self.blocks = torch.tensor(self.host_blocks, device=cache.device)
        # Each row's newest sampled token; then, for each row, the one after its first draft, and so on. A forward pass
        # reads them here, and need not wait for the host to see them.
        self.sampled = torch.zeros((1 + max_drafts) * max_num_seqs, dtype=torch.int32, device=cache.device)

    def note(self, new_blocks: list[tuple[int, int, int]]) -> None:
        """On the host, which in a pipeline is several steps ahead of the device."""
        for row, place, block in new_blocks:
            self.host_blocks[row, place] = block

    def send(self, new_blocks: list[tuple[int, int, int]]) -> None:
        if new_blocks:
            *where, values = upload(self.blocks.device, *np.array(new_blocks).T)
            self.blocks.index_put_(tuple(where), values)
