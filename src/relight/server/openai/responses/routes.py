"""`POST /v1/responses`, and the routes that read and delete stored responses."""

import time
import uuid
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Response

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.encoding import Json, json_response
from relight.server.field_rules import notices
from relight.server.once_log import quoted
from relight.server.openai.responses.body import LOGPROBS, ResponsesBody
from relight.server.openai.responses.store import ResponseStore
from relight.server.openai.responses.stored import Store, listed_inputs, load_reply, save_reply, whole_history
from relight.server.openai.responses.writer import Keeping, ResponsesWriter
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()

ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
NOT_KEPT = Keeping(new_id=lambda prefix: f"{prefix}_{uuid.uuid4().hex[:24]}", save=lambda reply: False)

# The SDKs spell a list in a query with brackets.
Include = Annotated[list[str] | None, Query(alias="include[]")]


@router.post("/v1/responses")
async def respond(
    body: ResponsesBody, served: Served, store: Store, x_request_id: Annotated[str | None, Header()] = None
) -> Response:
    return await served.generate(body, partial(_translate, body, served, store, x_request_id))


def _translate(body: ResponsesBody, served: ServedModel, store: ResponseStore, request_id: str | None) -> Translation:
    name, config = served.name_for(body.model), served.llm.generation_config
    history = whole_history(body, store, served.options.max_body_bytes)
    body = body.model_copy(update={"input": history.items})
    limit = next((n for n in (body.max_output_tokens, body.max_tokens) if n is not None), config.max_tokens)
    logprobs = body.num_top_logprobs(served.llm.options.max_logprobs)
    params = body.sampling_params(config.sampling, max_tokens=limit, logprobs=logprobs)
    transcript = body.transcript()
    conversation = body.chat_request(transcript).conversation(served)

    keeping = NOT_KEPT
    logged_id = reply_id = f"resp_{request_id or uuid.uuid4().hex}"
    if body.store and store.max_bytes:
        # Whoever knows a stored id can read the conversation, so no client may choose it.
        keeping, reply_id = Keeping(store.new_id, partial(_save, store, history.encoded)), store.new_id("resp")
    head: Json = {"id": reply_id, "object": "response", "created_at": int(time.time()), "model": name}
    head |= {"temperature": params.temperature, "top_p": params.top_p, "store": keeping is not NOT_KEPT}
    writer = ResponsesWriter(conversation, served, head | _echoed(body), transcript.origins, keeping)
    prompt = conversation.as_prompt(**body.prompt_settings())
    return Translation(logged_id if request_id else reply_id, [prompt], params, writer, False, writer.note_prompts)


def _echoed(body: ResponsesBody) -> Json:
    """Return the fields that a reply repeats from its request. Tools that were passed over are left out."""
    tools = [_echoed_tool(tool.model_dump()) for tool in body.tools if tool.offered()]
    choice = body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(exclude_none=True)
    checks.json_object("metadata", body.metadata)
    checks.json_object("tools", {"tools": tools})
    checks.json_object("tool_choice", {"tool_choice": choice})
    return body.model_dump(include=ECHOED) | {"tools": tools, "tool_choice": choice}


def _echoed_tool(tool: Json) -> Json:
    """Leave out the fields that a tool's class declares for other types than this one."""
    if tool["type"] in ("local_shell", "apply_patch"):
        return {"type": tool["type"]}
    if tool["type"] == "custom" and tool["format"]["type"] == "text":
        return tool | {"format": {"type": "text"}}
    return tool | {"tools": list(map(_echoed_tool, tool["tools"]))} if tool["type"] == "namespace" else tool


def _save(store: ResponseStore, inputs: list[bytes], reply: Json) -> bool:
    is_stored = save_reply(store, inputs, reply)
    if not is_stored:
        notices.warn(
            "a response was not stored: with its history, it is over its key's share of --response-store-bytes"
        )
    return is_stored


# These are not async, so that a long history is decoded off the event loop.
@router.get("/v1/responses/{response_id}")
def retrieve(response_id: str, store: Store, stream: bool = False, include: Include = None) -> Response:
    response = store.get(response_id)
    if stream:
        raise InvalidRequestError("stream must be false, because a response's events are not stored", "stream")
    _check_include(include)
    return json_response(load_reply(response))


@router.delete("/v1/responses/{response_id}")
def delete(response_id: str, store: Store) -> Response:
    store.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
def input_items(
    response_id: str,
    store: Store,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    include: Include = None,
) -> Response:
    items = listed_inputs(store.get(response_id))
    _check_include(include)
    if order == "desc":
        items.reverse()
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise InvalidRequestError(f"after names {quoted(after)}, which is no input item of this response", "after")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return json_response({"object": "list", "data": page, **ends, "has_more": len(items) > limit})


def _check_include(include: list[str] | None) -> None:
    if LOGPROBS in (include or ()):
        raise InvalidRequestError("include asks for logprobs, which are returned once and not stored", "include")
