"""Assembles a request's whole history from its own items and the stored ones that it names."""

import json
from typing import NamedTuple

from pydantic import TypeAdapter

from relight.core.errors import InvalidRequestError
from relight.server.encoding import Json
from relight.server.openai.responses.body import ResponsesBody
from relight.server.openai.responses.items import Item, ItemReference
from relight.server.openai.responses.memory_store import StoredResponse
from relight.server.openai.responses.tiered_store import TieredStore

MAX_HISTORY_ITEMS = 2**15

ITEM: TypeAdapter[Item] = TypeAdapter(Item)


class History(NamedTuple):
    """All items that a request stands for, with those that it only names."""

    items: list[Item]
    encoded: list[bytes]  # the same items as JSON, if the response is to be stored


def whole_history(body: ResponsesBody, store: TieredStore, max_bytes: int) -> History:
    """Put the previous response's items before the request's own, and replace each reference with its item.

    A few bytes of a request can name much of the store, so what is taken from there may have `max_bytes` at most.
    """
    sources: list[bytes | int] = []  # an item from the store, or the index of one that the request holds
    previous = None if body.previous_response_id is None else store.get(body.previous_response_id)
    if previous:
        sources += previous.inputs + previous.outputs
    own_items, given_items = body.items(), body.given_items()
    for index, item in enumerate(own_items):
        sources.append(store.output_item(item.id) if isinstance(item, ItemReference) else index)
    _check_size(sources, max_bytes)
    if previous:
        _check_finished(previous)
    items = [own_items[each] if isinstance(each, int) else decode_item(each) for each in sources]
    if not body.store:
        return History(items, [])
    return History(items, [_encode_given(given_items[each]) if isinstance(each, int) else each for each in sources])


def decode_item(data: bytes) -> Item:
    return ITEM.validate_python(json.loads(data))


def _check_finished(previous: StoredResponse) -> None:
    """Refuse to continue a background response that has no output."""
    if (status := json.loads(previous.head)["status"]) not in ("completed", "incomplete"):
        message = f"previous_response_id names a response that is {status}, and only a finished one can be continued"
        raise InvalidRequestError(message, "previous_response_id")


def _check_size(sources: list[bytes | int], max_bytes: int) -> None:
    if len(sources) > MAX_HISTORY_ITEMS:
        message = f"input and its stored history have {len(sources)} items, and the limit is {MAX_HISTORY_ITEMS}"
        raise InvalidRequestError(message, "input")
    size = sum(len(source) for source in sources if isinstance(source, bytes))
    if size > max_bytes:
        message = f"input names {size} bytes of stored items, and the limit is {max_bytes}; --max-body-bytes raises it"
        raise InvalidRequestError(message, "input")


def _encode_given(item: Json) -> bytes:
    try:
        return json.dumps(item, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError as error:  # It holds a lone surrogate, or a number that is not finite.
        raise InvalidRequestError(f"input is not valid JSON in Unicode: {error}", "input") from None
