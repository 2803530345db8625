"""Keeps responses in the journal: ordinary ones once they are finished, and background ones from the start."""

import time

import msgspec

from relight.front.journal.journal import Db
from relight.front.journal.objects import Stored, add_object, find_object, finish_object, update_object
from relight.server.durable import links, owned
from relight.server.durable.owned import STORED_RESPONSE
from relight.server.durable.state import RETENTION
from relight.server.openai.responses.memory_store import StoredResponse

BACKGROUND = "background response"


class Row(msgspec.Struct):
    head: bytes
    settings: bytes  # the key of their link
    last_item: bytes | None  # the key of its link
    num_outputs: int
    seed: int = 0  # of a background response
    has_begun: bool = False  # whether a background response has had an output


def add_response(db: Db, name: str, kind: str, owner: str, response: StoredResponse, seed: int = 0) -> int:
    """Add an unfinished response with its input, and return its id in the journal."""
    object_id = add_object(db, name, kind, owner, response.head)
    [settings] = links.add_chain(db, owner, [response.settings])
    last_item = next(reversed(links.add_chain(db, owner, response.inputs)), None)
    for key in filter(None, (settings, last_item)):
        links.hold(db, object_id, key)
    update_object(db, object_id, Row(response.head, settings, last_item, 0, seed))
    return object_id


def finish_response(db: Db, stored: Stored[Row], response: StoredResponse, output_ids: list[str]) -> None:
    keys = links.add_chain(db, stored.owner, response.inputs + response.outputs)
    for key, item_id in zip(keys[len(response.inputs) :], output_ids, strict=True):
        links.hold(db, stored.id, key, item_id)
    row = Row(response.head, stored.data.settings, keys[-1] if keys else None, len(output_ids))
    finish_object(db, stored.id, row, int(time.time()) + RETENTION)


def put(db: Db, name: str, owner: str, share: int, response: StoredResponse, output_ids: list[str]) -> None:
    """Store an ordinary response. It raises, and changes nothing, if its owner's share has no room for it."""
    object_id = add_response(db, name, STORED_RESPONSE, owner, response)
    owned.make_room(db, owner, share, sum(map(len, response.outputs)))
    stored = find_object(db, Row, object_id)
    assert stored
    finish_response(db, stored, response, output_ids)


def find(db: Db, owner: str, name: str) -> Stored[Row] | None:
    found = (owned.find_owned(db, Row, kind, owner, name) for kind in (STORED_RESPONSE, BACKGROUND))
    return next(filter(None, found), None)


def load(db: Db, row: Row) -> StoredResponse:
    items = links.read_chain(db, row.last_item)
    num_inputs = len(items) - row.num_outputs
    return StoredResponse(row.head, links.read_link(db, row.settings)[0], items[:num_inputs], items[num_inputs:])


def get(db: Db, owner: str, name: str) -> StoredResponse | None:
    stored = find(db, owner, name)
    return load(db, stored.data) if stored else None


def output_item(db: Db, owner: str, item_id: str) -> bytes | None:
    query = "SELECT link FROM holds JOIN objects ON id = object WHERE item_id = ? AND owner = ? AND expires_at > ?"
    row = db.execute(query, [item_id, owner, time.time()]).fetchone() if item_id.isascii() else None
    return links.read_link(db, row[0])[0] if row else None


def delete(db: Db, owner: str, name: str) -> bool:
    """Delete a response, and say whether there was one."""
    if stored := find(db, owner, name):
        owned.delete(db, stored.id)
    return stored is not None
