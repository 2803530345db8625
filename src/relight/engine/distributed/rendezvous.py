"""Lets the ranks of an engine exchange values while they start. The front relays their messages."""

import time
from typing import Any, TypeVar

import msgspec
from torch._C._distributed_c10d import Store

from relight.core.errors import StartupError
from relight.core.link import Link
from relight.core.messages import START_TIMEOUT, Command, Event, Post, Seat

Value = TypeVar("Value", int, str)


class Rendezvous:
    """A key-value store that all ranks of an engine share. With no arguments it serves one rank, and needs no link."""

    def __init__(self, seat: Seat | None = None, size: int = 1, link: Link[Event, Command] | None = None) -> None:
        self.seat = seat or Seat()
        self.size = size
        self.posts: dict[str, bytes] = {}
        self._link = link

    def post(self, key: str, value: bytes) -> None:
        self.posts[key] = value
        if self._link and self.size > 1:
            self._link.send(Post(key, value))

    def read(self, key: str) -> bytes:
        """Wait until some rank has posted `key`, and return its value.

        The wait may be long, since another rank may still be loading. If one is lost, the front ends them all.
        """
        deadline = time.monotonic() + START_TIMEOUT
        while key not in self.posts:
            if not self._link or time.monotonic() > deadline:
                raise StartupError(f"the other ranks did not post {key!r} in {START_TIMEOUT} s")
            message = self._link.receive(1)
            if isinstance(message, Post):
                self.posts[message.key] = message.value
        return self.posts[key]

    def exchange(self, topic: str, value: Value) -> list[Value]:
        """Post this rank's value, and return the values of all ranks, in the order of the ranks."""
        self.post(f"{topic}/{self.seat.rank}", msgspec.json.encode(value))
        return [msgspec.json.decode(self.read(f"{topic}/{rank}"), type=type(value)) for rank in range(self.size)]

    def minimum(self, topic: str, value: int) -> int:
        return min(self.exchange(topic, value))


class RendezvousStore(Store):
    """Adapts a `Rendezvous` for torch.distributed, whose own store would listen on every address, for anyone."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: str | bytes) -> None:
        self._rendezvous.post(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._rendezvous.read(key)

    def wait(self, keys: list[str], *_: Any) -> None:
        for key in keys:
            self._rendezvous.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._rendezvous.posts for key in keys)
