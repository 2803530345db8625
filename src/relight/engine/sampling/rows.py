"""What the sampler knows of the sequence in each row. It learns all of it from steps."""

from dataclasses import dataclass

from relight.core.record import Sampling


@dataclass(slots=True)
class RowState:
    sampling: Sampling
    prompt_len: int
    history: list[int]  # the tokens that were known when its latest step was scheduled, if it `needs_history`
