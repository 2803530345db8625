"""What the device knows of each running sequence, which owns one row of each table."""

import numpy as np
import torch
from torch import Tensor

from relight.engine.run.transfer import upload
from relight.engine.schedule.blocks import SCRATCH_BLOCK
from relight.engine.schedule.step import Step


class Tables:
    def __init__(self, cache: Tensor, max_num_seqs: int, max_model_len: int, most_drafts: int = 0) -> None:
        self.num_rows = max_num_seqs
        self.host_blocks = np.full((max_num_seqs, -(-max_model_len // cache.shape[-2])), SCRATCH_BLOCK, np.int32)
        self.blocks = torch.tensor(self.host_blocks, device=cache.device)
        # Each row's newest sampled token; then, for each row, the one after its first draft, and so on. A forward pass
        # reads them here, and need not wait for the host to see them.
        self.sampled = torch.zeros((1 + most_drafts) * max_num_seqs, dtype=torch.int32, device=cache.device)

    def update(self, step: Step) -> None:
        if step.new_blocks:
            rows, places, blocks = np.array(step.new_blocks).T
            self.host_blocks[rows, places] = blocks
            *where, values = upload(self.blocks.device, rows, places, blocks)
            self.blocks.index_put_(tuple(where), values)
