"""Encodes a reply into the form in which it is stored, and decodes it again."""

import json

from relight.server.encoding import Json, encode
from relight.server.history import without_fields
from relight.server.openai.responses.memory_store import StoredResponse

SETTINGS = "instructions", "tools"  # They are long, and most turns repeat them.


def as_stored(inputs: list[bytes], reply: Json) -> tuple[StoredResponse, list[str]]:
    """Encode a reply with the history that led to it, and list the ids of its output items."""
    head = {name: value for name, value in reply.items() if name not in (*SETTINGS, "output")}
    settings = {name: reply[name] for name in SETTINGS}
    outputs = [encode(_without_logprobs(item)) for item in reply["output"]]
    return StoredResponse(encode(head), encode(settings), inputs, outputs), [item["id"] for item in reply["output"]]


def _without_logprobs(item: Json) -> Json:
    """Leave out the logprobs, which would take hundreds of times the memory of their text."""
    if item["type"] != "message":
        return item
    return item | {"content": [without_fields(part, "logprobs") for part in item["content"]]}


def load_reply(response: StoredResponse) -> Json:
    reply: Json = json.loads(response.head) | json.loads(response.settings)
    return reply | {"output": list(map(json.loads, response.outputs))}
