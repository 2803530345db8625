"""Words a stored response's history as `GET /v1/responses/{id}/input_items` lists it."""

import json

from relight.server.encoding import Json
from relight.server.history import without_fields
from relight.server.openai.responses.memory_store import StoredResponse


def listed_inputs(response: StoredResponse) -> list[Json]:
    """Return the input items with the fields that a request may leave out and a listing must have."""
    items, ids = [], set()
    for position, data in enumerate(response.inputs):
        item = {"type": "message"} | without_fields(json.loads(data))
        if not isinstance(item.get("id"), str) or item["id"] in ids:  # Paging needs each id to be distinct.
            item["id"] = f"item_{position}"
        ids.add(item["id"])
        if item["type"] == "message" or item["type"].endswith(("_call", "_output")):
            item.setdefault("status", "completed")
        if item["type"] == "message":
            item["content"] = _listed_parts(item.get("content", ""), is_output=item.get("role") == "assistant")
        items.append(item)
    return items


def _listed_parts(content: str | list[Json], *, is_output: bool) -> list[Json]:
    parts = [{"text": content}] if isinstance(content, str) else content
    if is_output:
        return [{"annotations": []} | part | {"type": "output_text"} if "text" in part else part for part in parts]
    return list(map(_listed_input_part, parts))


def _listed_input_part(part: Json) -> Json:
    if part.get("type") == "input_image":
        return part | {"detail": part.get("detail") or "auto"}
    return part | {"type": "input_text"} if "text" in part else part
