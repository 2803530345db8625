"""`POST /v1/responses`, and the routes that read, cancel and delete stored responses."""

import asyncio
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.responses import StreamingResponse

from relight.core.errors import InvalidRequestError
from relight.server.encoding import json_response
from relight.server.once_log import quoted
from relight.server.openai.pages import list_page
from relight.server.openai.responses.background import BackgroundResponses
from relight.server.openai.responses.body import LOGPROBS, ResponsesBody
from relight.server.openai.responses.input_items import listed_inputs
from relight.server.openai.responses.reply_encoding import load_reply
from relight.server.openai.responses.tiered_store import Store
from relight.server.openai.responses.translation import translate
from relight.server.replies import EVENT_STREAM
from relight.server.served import Served

router = APIRouter()


async def _background(request: Request) -> BackgroundResponses:
    background: BackgroundResponses = request.app.state.background
    return background


Background = Annotated[BackgroundResponses, Depends(_background)]
# The SDKs spell a list in a query with brackets.
Include = Annotated[list[str] | None, Query(alias="include[]")]


@router.post("/v1/responses")
async def respond(
    body: ResponsesBody, request: Request, served: Served, store: Store, background: Background
) -> Response:
    if not body.background:
        return await served.generate(body, partial(translate, store=store))
    object_id, reply = await background.create(body, await request.json(), served, store)
    return _events(background, object_id, -1) if body.stream else json_response(reply)


@router.get("/v1/responses/{response_id}")
async def retrieve(
    response_id: str,
    store: Store,
    background: Background,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, lt=2**62)] = None,
    include: Include = None,
) -> Response:
    if starting_after is not None and not stream:
        raise InvalidRequestError("starting_after needs stream to be true", "starting_after")
    if (object_id := await store.find_background(response_id)) is not None:
        if stream:
            return _events(background, object_id, -1 if starting_after is None else starting_after)
        return json_response(await background.reply(object_id))
    response = await asyncio.to_thread(store.get, response_id)  # A long history is read off the event loop.
    if stream:
        raise InvalidRequestError(
            "stream must be false, because only a background response's events are stored", "stream"
        )
    _check_include(include)
    return json_response(await asyncio.to_thread(load_reply, response))


def _events(background: BackgroundResponses, object_id: int, after: int) -> Response:
    headers = {"content-type": EVENT_STREAM.decode(), "cache-control": "no-cache"}
    return StreamingResponse(background.follow(object_id, after), headers=headers)


@router.post("/v1/responses/{response_id}/cancel")
async def cancel(response_id: str, store: Store, background: Background) -> Response:
    if (object_id := await store.find_background(response_id)) is None:
        await asyncio.to_thread(store.get, response_id)
        raise InvalidRequestError("only a response that was created with background set to true can be cancelled")
    return json_response(await background.cancel(object_id))


@router.delete("/v1/responses/{response_id}")
async def delete(response_id: str, store: Store, background: Background) -> Response:
    object_id = await store.find_background(response_id)
    await asyncio.to_thread(store.delete, response_id)
    if object_id is not None:
        await background.forget(object_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


# This is not async, so that a long history is decoded off the event loop.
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
    return json_response(list_page(items, limit))


def _check_include(include: list[str] | None) -> None:
    if LOGPROBS in (include or ()):
        raise InvalidRequestError("include asks for logprobs, which are returned once and not stored", "include")
