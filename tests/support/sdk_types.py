"""Sends requests, and validates each reply and each event strictly against the official SDKs' types."""

import functools
import json
from typing import Literal

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

H, R, M = "/v1/chat/completions", "/v1/responses", "/v1/messages"


class Ping(BaseModel):
    """Anthropic's SDK skips this event by its name, so it has no type for it."""

    type: Literal["ping"]


REPLIES = {H: [ChatCompletion], R: [Response], M: [Message]}
EVENTS = {H: [ChatCompletionChunk], R: [ResponseStreamEvent], M: [RawMessageStreamEvent, Ping, ErrorResponse]}


@functools.cache
def _by_type(*hints):
    """Map each value of `type` to its class."""
    classes = {}
    for hint in hints:
        if isinstance(hint, type) and issubclass(hint, BaseModel):
            field = hint.model_fields.get("type")
            classes |= dict.fromkeys(field.annotation.__args__ if field else [None], hint)
        else:
            classes |= _by_type(*hint.__args__)
    return classes


def validate(hints, value):
    """Validate a value as the class that its `type` names, since a validator for a large union is slow to build."""
    kind = _by_type(*hints)[value.get("type")]
    inner = next((name for name in ("response", "item") if name in kind.model_fields), None)
    if inner is None:
        kind.model_validate_json(json.dumps(value), strict=True)
        return value
    # Each of these events would build such a validator again.
    validate([kind.model_fields[inner].annotation], value[inner])
    for name in kind.model_fields.keys() - {inner, "type"}:
        field = kind.model_fields[name]
        if name in value or field.is_required():
            TypeAdapter(field.annotation).validate_python(value[name], strict=True)
    return value


def events_of(route, text):
    """Parse and validate a stream, whose events must also be named and numbered as its protocol has it."""
    events = []
    for frame in filter(None, text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(validate(EVENTS[route], json.loads(fields["data"])))
            assert fields.get("event") == events[-1].get("type")
    if route == R:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def post(server, route, headers=None, **body):
    """Return the validated reply, or the list of the validated events."""
    response = server.http.post(route, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return events_of(route, response.text) if body.get("stream") else validate(REPLIES[route], response.json())
