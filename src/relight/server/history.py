"""Makes the parts of chat messages into which the protocols translate a conversation's history."""

import json
from collections.abc import Iterable

from relight.server.encoding import Json
from relight.text.parts import text_part

Content = str | list[Json]  # It is a list of parts only if it has an image.


def image_content(url: str) -> Content:
    return [{"type": "image_url", "image_url": {"url": url}}]


def joined(pieces: Iterable[Content]) -> Content:
    """Join texts with newlines. If there is an image among the pieces, each stays a part of its own."""
    listed = list(pieces)
    texts = [piece for piece in listed if isinstance(piece, str)]
    if len(texts) == len(listed):
        return "\n".join(texts)
    return [part for piece in listed for part in ([text_part(piece)] if isinstance(piece, str) else piece)]


def prefixed(text: str, content: Content) -> Content:
    if isinstance(content, str):
        return text + content
    first, *rest = content
    if first["type"] == "text":
        return [text_part(text + first["text"]), *rest]
    return [text_part(text), *content] if text else content


def json_text(value: object) -> str:
    """Write structured data as the text that the model is shown."""
    return json.dumps(value, ensure_ascii=False)


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: object, content: Content) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def without_fields(fields: Json, *names: str) -> Json:
    """Return an object's fields, less those that are named and those that are null."""
    return {name: value for name, value in fields.items() if value is not None and name not in names}
