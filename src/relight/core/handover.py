"""What a prefill engine offers of a sequence's KV, and what came of pulling it."""

from typing import Literal

import msgspec

Role = Literal["engine", "prefill", "decode"]  # the first does both jobs


class SenderRank(msgspec.Struct, frozen=True, kw_only=True):
    """One rank of a prefill engine, as those that pull from it see it."""

    address: tuple[str, int]
    encrypted: bool  # whether its connections are, as they must be wherever another machine can reach it
    node: str
    handles: tuple[bytes, ...]  # by which its own node maps its cache and its seals; none if that cannot be done
    layers: tuple[int, int]  # this and the next are a start and an end, in the whole model
    kv_heads: tuple[int, int]
    num_blocks: int  # with the scratch block
    row_bytes: int  # of one head's keys in one block
    cache_dtype: str  # which may differ between nodes, since `--dtype auto` follows the card


class KVSource(msgspec.Struct, frozen=True):
    """A prefill engine."""

    holders: tuple[SenderRank, ...] = ()
    secret: bytes = b""


class Offer(msgspec.Struct, frozen=True):
    """Where the KV of all tokens but the last lies. Without blocks, there is none of any use."""

    source: KVSource
    blocks: list[int]


class Arrival(msgspec.Struct, array_like=True, frozen=True):
    ended: float  # in seconds since the epoch
    num_tokens: int
    error: str | None = None  # why they were computed again instead
