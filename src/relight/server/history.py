"""Makes the parts of chat messages into which the protocols translate a conversation's history."""

import json

from relight.server.encoding import Json


def json_text(value: object) -> str:
    """Write structured data as the text that the model is shown."""
    return json.dumps(value, ensure_ascii=False)


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: object, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def without_fields(fields: Json, *names: str) -> Json:
    """Return an object's fields, less those that are named and those that are null."""
    return {name: value for name, value in fields.items() if value is not None and name not in names}
