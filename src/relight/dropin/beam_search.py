"""The arguments and results of `LLM.beam_search`, which is vLLM's other spelling of `use_beam_search`."""

import dataclasses
from dataclasses import dataclass

from relight.core import checks
from relight.core.outputs import Logprob
from relight.core.params import MAX_BEAMS, SamplingParams


@dataclass
class BeamSearchParams:
    """The parameters of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        self.as_sampling_params()

    def as_sampling_params(self) -> SamplingParams:
        settings = dataclasses.asdict(self)
        width = checks.integer("beam_width", settings.pop("beam_width"), 1, MAX_BEAMS)
        return SamplingParams(n=width, use_beam_search=True, logprobs=0, **settings)


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam of a finished search. Its `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first
