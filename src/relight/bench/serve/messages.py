"""What passes between the benchmark and its senders. Times are `time.monotonic`'s, which all processes share."""

import asyncio
from typing import Any, TypeVar

import msgspec

from relight.bench.client import Reply

T = TypeVar("T")


class Target(msgspec.Struct):
    """The first message to a sender, which answers with its process id once it is ready."""

    url: str
    api_key: str | None
    timeout: float


class Order(msgspec.Struct):
    index: int
    due: float
    body: dict[str, Any]


class Outcome(msgspec.Struct):
    index: int
    due: float
    sent: float
    reply: Reply
    read_lags: list[float]  # how late the sender's event loop was, at each probe since its last outcome


def write(writer: asyncio.StreamWriter, message: object) -> None:
    data = msgspec.msgpack.encode(message)
    writer.write(len(data).to_bytes(4) + data)


async def read(reader: asyncio.StreamReader, kind: type[T]) -> T | None:
    """None once the other process is gone."""
    try:
        size = int.from_bytes(await reader.readexactly(4))
        return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
