"""What the sampler knows of the sequence in each row. It learns all of it from steps."""

from dataclasses import dataclass

import msgspec
import numpy as np

from relight.core.record import Sampling
from relight.engine.copies import Fence


class PendingToken(msgspec.Struct, gc=False):
    """A sampled token on its way to the host: `tokens[index]`, once `fence` is passed."""

    fence: Fence
    tokens: np.ndarray
    index: int

    def wait(self) -> int:
        self.fence.wait()
        token: int = self.tokens.item(self.index)
        return token


@dataclass(slots=True)
class RowState:
    sampling: Sampling
    prompt_len: int
    history: list[int]  # its tokens but for one that may be in flight, if it `needs_history`
    newest: PendingToken | None = None  # the token sampled last, if its grammar or its thinking budget may need that
