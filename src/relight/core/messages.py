"""The messages between the front and an engine."""

from typing import Literal

import msgspec

from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.record import Record

Finish = Literal["stop", "length", "error"]


class Start(msgspec.Struct, tag=True):
    options: EngineOptions
    spec: ModelSpec


class Submit(msgspec.Struct, tag=True):
    records: list[Record]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Ready(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """The engine takes records now. These are the sizes that it settled on."""

    device: str
    device_name: str
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    cache_tokens: int
    num_parameters: int
    num_graphs: int
    notices: list[str]


class Refused(msgspec.Struct, tag=True):
    """The engine cannot start, and exits."""

    reason: str


class Ranking(msgspec.Struct, array_like=True, gc=False):
    """Where one token stood at its position, and the likeliest tokens there."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Progress(msgspec.Struct, array_like=True, gc=False):
    """What one step did for one sequence."""

    id: int
    position: int  # in the sequence, of the first prompt ranking if there is one, and otherwise of the token
    token: int | None = None
    logprob: float = 0.0
    finish: Finish | None = None
    num_cached: int = 0  # prompt tokens that were found in the cache
    ranking: Ranking | None = None
    prompt_rankings: list[Ranking] | None = None


class Load(msgspec.Struct, array_like=True, frozen=True):
    running: int = 0
    waiting: int = 0
    held_tokens: int = 0
    preemptions: int = 0
    peak_memory: int = 0  # bytes, as of the last idle moment


class Report(msgspec.Struct, tag=True):
    """One message per step, for all sequences."""

    progress: list[Progress]
    load: Load


Command = Start | Submit | Abort
Event = Ready | Refused | Report
