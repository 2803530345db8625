"""What the sampler knows of the sequence in each row. It learns all of it from steps."""

from dataclasses import dataclass

from relight.core.record import Sampling


@dataclass(slots=True)
class RowState:
    sampling: Sampling
    prompt_len: int
    history: list[int]  # its tokens but for one that may be in flight, if it `needs_history`
