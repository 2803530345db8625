"""What a prefill engine offers of a sequence's KV, and what came of pulling it."""

from typing import Literal

import msgspec

Role = Literal["engine", "prefill", "decode"]  # the first does both jobs


class SenderRank(msgspec.Struct, frozen=True, kw_only=True):
    """One rank of a prefill engine, as those that pull from it see it."""

    address: tuple[str, int]
    encrypted: bool  # whether its connections are, as they must be wherever another machine can reach it
    node: str
    handles: tuple[bytes, ...]  # by which its own node maps its store and its checksums; none if that cannot be done
    tensor_size: int
    num_stages: int
    rank: int  # with the two sizes and the model, this gives the layout of its store
    num_pages: int
    cache_dtype: str  # which may differ between nodes, since `--dtype auto` follows the GPU


class KVSource(msgspec.Struct, frozen=True):
    """A prefill engine, as those that pull from it see it."""

    ranks: tuple[SenderRank, ...] = ()
    secret: bytes = b""


class Offer(msgspec.Struct, frozen=True):
    """Where the KV lies that another engine needs to go on from a sequence's last token."""

    source: KVSource
    blocks: list[list[tuple[int, ...]]]  # the pages of each block, by cache group; no group if none is of use


class Arrival(msgspec.Struct, array_like=True, frozen=True):
    """What came of a pull."""

    ended: float  # in seconds since the epoch
    num_tokens: int
    error: str | None = None  # why they were computed again instead
