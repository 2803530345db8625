"""Keeps finished responses in bounded memory, so that later requests can continue them or refer to their items.

Items are encoded JSON, and each is linked to the one before it. Conversations that start alike share those links, so
a turn costs only its new items, whether the client names a previous response or sends its whole history again.
"""

import hmac
import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from starlette.exceptions import HTTPException

from relight.server.once_log import quoted

# What Python spends on each of these besides its JSON, with its entries in the dicts.
LINK_BYTES, RESPONSE_BYTES, ITEM_ID_BYTES = 300, 500, 300
RANDOM_BYTES, TAG_BYTES = 16, 8  # of an id; with its prefix, it stays within OpenAI's 64 characters


@dataclass(slots=True, eq=False)
class Link:
    data: bytes
    previous: "Link | None"
    num_holders: int = 0  # responses that end here, and links that follow this one


class StoredResponse(NamedTuple):
    head: bytes  # the reply, less its output and the request's settings
    settings: bytes  # what the reply echoes of the request, which is mostly the same in each turn
    inputs: list[bytes]  # the whole history that the model was shown
    outputs: list[bytes]


class LinkedResponse(NamedTuple):
    """A stored response whose settings and items are links, which other responses may share."""

    head: bytes
    settings: Link
    last_item: Link | None
    output_ids: list[str]


class MemoryStore:
    """The responses of one API key. The least recently used go first. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._secret = secrets.token_bytes(32)
        self._lock = threading.Lock()
        self._responses: OrderedDict[str, LinkedResponse] = OrderedDict()
        self._links: dict[tuple[Link | None, bytes], Link] = {}
        self._output_items: dict[str, tuple[str, Link]] = {}  # by item id, with the id of the item's response

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._responses

    def new_id(self, prefix: str) -> str:
        """Make an id that nobody can guess. Its tag lets the store tell it from a foreign one after it has expired."""
        name = f"{prefix}_{secrets.token_hex(RANDOM_BYTES)}"
        return name + self._tag(name)

    def put(self, response_id: str, response: StoredResponse, output_ids: list[str]) -> bool:
        """Store a response, and return whether it fits. One that is too large evicts nothing."""
        contents = [response.settings, *response.inputs, *response.outputs]
        own_bytes = _own_bytes(response.head, output_ids)
        if own_bytes + sum(map(len, contents)) + LINK_BYTES * len(contents) > self.max_bytes:
            return False
        with self._lock:
            last = None
            for data in response.inputs:
                last = self._link(data, last)
            for item_id, data in zip(output_ids, response.outputs, strict=True):
                last = self._link(data, last)
                self._output_items[item_id] = response_id, last
            linked = LinkedResponse(response.head, self._link(response.settings, None), last, output_ids)
            linked.settings.num_holders += 1
            if last:
                last.num_holders += 1
            self._responses[response_id] = linked
            self.num_bytes += own_bytes
            while self.num_bytes > self.max_bytes:
                self._drop(next(iter(self._responses)))
        return True

    def get(self, response_id: str) -> StoredResponse:
        with self._lock:
            linked = self._use(response_id)
        items, link = [], linked.last_item
        while link:
            items.append(link.data)
            link = link.previous
        items.reverse()
        num_inputs = len(items) - len(linked.output_ids)
        return StoredResponse(linked.head, linked.settings.data, items[:num_inputs], items[num_inputs:])

    def output_item(self, item_id: str) -> bytes:
        with self._lock:
            if item_id not in self._output_items:
                raise self._not_found("item", item_id)
            response_id, link = self._output_items[item_id]
            self._use(response_id)
            return link.data

    def delete(self, response_id: str) -> None:
        """Forget a response. Its items stay in the history of any response that continued it."""
        with self._lock:
            self._use(response_id)
            self._drop(response_id)

    def _use(self, response_id: str) -> LinkedResponse:
        if response_id not in self._responses:
            raise self._not_found("response", response_id)
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def _link(self, data: bytes, previous: Link | None) -> Link:
        link = self._links.get((previous, data))
        if link is None:
            link = self._links[previous, data] = Link(data, previous)
            self.num_bytes += LINK_BYTES + len(data)
            if previous:
                previous.num_holders += 1
        return link

    def _drop(self, response_id: str) -> None:
        linked = self._responses.pop(response_id)
        self.num_bytes -= _own_bytes(linked.head, linked.output_ids)
        for item_id in linked.output_ids:
            del self._output_items[item_id]
        self._release(linked.settings)
        self._release(linked.last_item)

    def _release(self, link: Link | None) -> None:
        while link:
            link.num_holders -= 1
            if link.num_holders:
                return
            del self._links[link.previous, link.data]
            self.num_bytes -= LINK_BYTES + len(link.data)
            link = link.previous

    def _tag(self, name: str) -> str:
        return hmac.digest(self._secret, name.encode(), "sha256")[:TAG_BYTES].hex()

    def _not_found(self, noun: str, given_id: str) -> HTTPException:
        name, tag = given_id[: -2 * TAG_BYTES], given_id[-2 * TAG_BYTES :]
        if not self.max_bytes:
            cause = "was not found, because --response-store-bytes is 0 and nothing is stored"
        elif given_id.isascii() and hmac.compare_digest(tag, self._tag(name)):
            cause = "has expired, was deleted or never finished; --response-store-bytes keeps responses for longer"
        else:
            cause = (
                "was not found; nothing is stored with store set to false or for other API keys, nor across a restart "
                "without --state-dir"
            )
        return HTTPException(404, f"{noun} {quoted(given_id)} {cause}. Send the whole history as input instead")


def _own_bytes(head: bytes, output_ids: list[str]) -> int:
    return RESPONSE_BYTES + len(head) + ITEM_ID_BYTES * len(output_ids)
