"""Lets the device finish inputs that the host has made before it knew a round's verdict.

The host makes a pass's arrays as if all drafts stand. For each word that depends on that, it also sends what the word
would be with one draft rejected, with two, and so on. The device has the verdict, and picks. So it needs to know
nothing of slots, plans or noise.
"""

import msgspec
import numpy as np
from torch import Tensor

from relight.engine.copies import upload


class Alternatives(msgspec.Struct, array_like=True, gc=False):
    words: np.ndarray  # indices into an int32 tensor
    rows: np.ndarray  # for each word, the row of the sequence that it belongs to
    values: np.ndarray  # [words, 1 + most rejected drafts], flattened

    def apply(self, target: Tensor, rejected: Tensor) -> None:
        """Write the values that hold into `target`. `rejected` is `Tables.rejected`."""
        firsts = np.arange(0, len(self.values), len(self.values) // len(self.words))
        words, rows, values, sent_firsts = upload(target.device, self.words, self.rows, self.values, firsts)
        target.index_put_((words,), values.index_select(0, rejected.index_select(0, rows).add_(sent_firsts)))
