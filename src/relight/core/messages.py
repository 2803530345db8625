"""The messages between the front and an engine."""

from typing import Literal

import msgspec

from relight.core.grammar import Vocabulary
from relight.core.handover import Arrival, Offer, Role
from relight.core.images import Image
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.quantization import Storage
from relight.core.record import Record

Finish = Literal["stop", "length", "error"]
START_TIMEOUT = 3600  # seconds; large weights on a slow disk take a good part of this


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that the memory allows."""

    num_pages: int
    num_host_pages: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    standby: bool


class KeptWeights(msgspec.Struct, frozen=True):
    handles: list[bytes]  # these two have an entry for the model, and one for the draft model
    storages: list[Storage]
    checksum: int


class Kept(msgspec.Struct, tag=True, frozen=True):
    """The child has become the keeper. Engines map its memory, and follow its plan."""

    weights: KeptWeights | None  # unless each engine loads its own
    cache: list[bytes]  # the handles of the pages and of their checksums
    host: list[bytes]  # of both tiers' headers, and then of the host tier's pages unless they are served
    plan: Plan
    notices: list[str]
    slab_socket: str = ""  # at which it serves the host tier's memory, on a GPU whose driver allows that


class Seat(msgspec.Struct, frozen=True, kw_only=True):
    """A process's place in its engine, and on its machine. Rank 0 leads."""

    role: Role = "engine"
    rank: int = 0
    slot: int = 0  # the ranks of all replicas that see the same GPUs take them in turn
    slots: int = 1
    host: str = "127.0.0.1"  # the address at which the other ranks reach it
    secret: bytes = b""  # of this launch
    node: str = ""  # processes on the same one can map each other's memory
    node_host: str = "127.0.0.1"  # the address at which other engines reach it


class Start(msgspec.Struct, tag=True):
    """Each rank answers with `Ready`; or with `Kept`, where a standby is wanted and there is no keeper yet."""

    options: EngineOptions
    spec: ModelSpec
    kept: Kept | None = None
    vocabulary: Vocabulary | None = None
    seat: Seat = Seat()


class Post(msgspec.Struct, tag=True):
    """What a rank tells the others of its engine, as it starts or takes over. The front passes it on to them."""

    key: str
    value: bytes


class Activate(msgspec.Struct, tag=True):
    """No other engine is alive to touch the cache, so this one may serve. Each rank answers."""

    failed_tokens: int = 0  # the step for which the engine before it had no memory
    empties_cache: bool = False  # whether to use nothing that earlier engines left there
    takes_over: bool = False  # whether it replaces an engine that has served, with or without a keeper


class Activated(msgspec.Struct, tag=True):
    weights_intact: bool
    kept_tokens: int = 0  # of the cache that it has adopted, counted as `Ready.cache_tokens` is


class TokenRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of `Sampling` that may be large."""

    logit_bias: dict[int, float] = {}
    allowed_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    stop_ids: frozenset[int] = frozenset()
    grammar: str = ""


class PackedRecord(msgspec.Struct, array_like=True):
    """A record without its prompt, its token rules and its images, which it names by key."""

    record: Record
    prompt_key: int
    rules_key: int
    images: list[tuple[int, int]] = []  # each one's start and key


class Submit(msgspec.Struct, tag=True):
    """New records, as `core/packing.py` writes and reads them."""

    records: list[PackedRecord]
    prompts: dict[int, list[int]] = {}  # by key, those that the engine does not have yet
    rules: dict[int, TokenRules] = {}
    images: dict[int, Image] = {}
    dropped: list[int] = []  # keys that no later record will name


class Abort(msgspec.Struct, tag=True):
    """This also ends the leases of records that were handed over."""

    ids: list[int]


class Renew(msgspec.Struct, tag=True):
    """The leases of these records last for another step timeout."""

    ids: list[int]


class Forget(msgspec.Struct, tag=True):
    """No later record will have the salt of any block so far, so the idle ones are of no use to any engine."""


class Ready(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """The engine is warmed up. These are the sizes that it settled on."""

    device: str
    device_name: str
    dtype: str
    cache_dtype: str
    quantization: str | None  # the method, and the kinds of weight
    fp8_activations: bool
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    cache_tokens: int
    host_tokens: int  # that the host tier may come to hold
    num_parameters: int  # of the dense language model
    num_active_parameters: int  # without the experts that a token is not routed to
    weight_bytes: int  # packed, as a GPU holds them
    active_bytes: int  # of the active parameters, packed
    expert_bytes: int = 0  # of all routed experts, packed
    num_graphs: int
    graph_tokens: int  # of the largest step with prompts for which there can be one
    batch_invariant: bool
    step_timeout: float
    notices: list[str]

    @property
    def types(self) -> str:
        """Such as "bfloat16", or "bfloat16 (gptq int4 weights, fp8 cache)"."""
        narrow = [f"{self.quantization} weights"] if self.quantization else []
        if self.fp8_activations:
            narrow.append("fp8 activations")
        if self.cache_dtype != self.dtype:
            narrow.append("fp8 cache")
        return f"{self.dtype} ({', '.join(narrow)})" if narrow else self.dtype


class Failed(msgspec.Struct, tag=True):
    """The child cannot start, or has met an error that it cannot undo, and exits."""

    reason: str
    stack: str = ""  # the traceback, unless the reason is the whole story
    failed_tokens: int = 0  # the size of a step that ran out of memory, which several ranks cannot undo
    secondary: bool = False  # it only lost its connection to another rank, whose own failure is the cause
    shortage: bool = False  # it lacked memory or another resource, which a later start may find
    cannot_share: bool = False  # a keeper and its engines cannot share the GPU, but an engine alone may start


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """Where one token stood at its position, and the likeliest tokens there."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Progress(msgspec.Struct, array_like=True, gc=False):
    """What one step did for one sequence."""

    id: int
    position: int  # in the sequence, of the first prompt logprob if there is one, and otherwise of the token
    token: int | None = None
    logprob: float = 0.0
    finish: Finish | None = None
    num_cached: int = 0  # prompt tokens that were found in the cache
    token_logprobs: TokenLogprobs | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    started: float = 0.0  # when the sequence was first scheduled, in seconds since the epoch
    error: str | None = None
    offer: Offer | None = None  # with the token of a record that hands over; the engine has let go of the sequence
    arrival: Arrival | None = None  # with the first token after a pull
    num_cached_on_host: int = 0  # those of `num_cached` that follow the first block which came from the host tier
    num_preemptions: int = 0  # since the sequence's last progress
    pooled: bytes = b""  # in float32: a pooling model's vector, with which the sequence finishes


class GroupLoad(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One cache group's share of the device's cache, counted as `Ready.cache_tokens` is."""

    name: str
    held_tokens: int
    idle_tokens: int  # that later sequences can find, until they are evicted


class Load(msgspec.Struct, array_like=True, frozen=True):
    running: int = 0
    waiting: int = 0
    held_tokens: int = 0
    host_tokens: int = 0
    token_budget: int = 0
    # The counts of preemptions, tokens, steps and drafts run from the engine's start.
    preemptions: int = 0
    computed_tokens: int = 0
    recomputed_tokens: int = 0  # those of them that sequences with some output had to compute again
    retried_steps: int = 0
    restored_tokens: int = 0
    peak_memory: int = 0  # bytes, as of the last idle moment
    drafts: int = 0  # a draft is one sequence's in one step
    draft_tokens: int = 0
    accepted_tokens: int = 0
    stalled: bool = False  # it has sequences and no step, because they wait for leases, pulls or grammars
    deferred: int = 0  # waiting sequences that are out of the queue, for a grammar, a prefix or an adapter's slot
    groups: tuple[GroupLoad, ...] = ()


class Report(msgspec.Struct, tag=True):
    """One message per step, for all sequences; and one per heartbeat when there is no step, or from a worker."""

    progress: list[Progress]
    load: Load


Command = Start | Post | Activate | Submit | Abort | Renew | Forget
Event = Post | Kept | Ready | Activated | Failed | Report


def heartbeat(step_timeout: float) -> float:
    """Seconds between the reports of an idle engine."""
    return min(step_timeout / 4, 1.0)
