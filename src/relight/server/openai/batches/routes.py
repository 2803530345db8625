"""`POST /v1/batches`, and the routes that list, read and cancel batches."""

import asyncio
import itertools
import re
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import Field

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.front.journal.journal import Db
from relight.front.journal.objects import Stored, update_object
from relight.server.body import JsonObject
from relight.server.durable import owned
from relight.server.durable.state import RETENTION, State, StateFolder
from relight.server.encoding import Json, json_response
from relight.server.openai.batches import table
from relight.server.openai.batches.runs import check_route
from relight.server.openai.batches.service import Batches
from relight.server.openai.batches.table import BATCH, Batch
from relight.server.openai.files.routes import ExpiresAfter
from relight.server.openai.files.table import find_file
from relight.server.openai.pages import list_page
from relight.server.served import Served, ServedModel

router = APIRouter()

MAX_UNFINISHED = 256  # batches of one API key
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class BatchBody(JsonObject):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: Metadata | None = Field(None, max_length=16)
    output_expires_after: ExpiresAfter = ExpiresAfter()

    def window_seconds(self) -> int:
        found = re.fullmatch(r"([1-9][0-9]{0,7})([smhd])", self.completion_window)
        if not found or (seconds := int(found[1]) * SECONDS[found[2]]) > RETENTION:
            checks.refuse(
                "completion_window", "a time of up to 30 days, such as 24h, 90m or 7d", self.completion_window
            )
        return seconds


async def _batches(request: Request) -> Batches:
    batches: Batches = request.app.state.batches
    return batches


Service = Annotated[Batches, Depends(_batches)]


@router.post("/v1/batches")
async def create_batch(body: BatchBody, served: Served, state: State, batches: Service) -> Response:
    check_route("endpoint", body.endpoint)
    window = body.window_seconds()
    if not (journal := state.existing):
        raise owned.not_found("input_file_id", body.input_file_id)
    stored = await asyncio.wrap_future(journal.accept(_add, body, window, served, state))
    batches.tasks.start(stored.id)
    return json_response(table.as_json(stored))


def _add(db: Db, body: BatchBody, window: int, served: ServedModel, state: StateFolder) -> Stored[Batch]:
    owner = state.owner(served.key_digest)
    if not (file := find_file(db, owner, body.input_file_id)):
        raise owned.not_found("input_file_id", body.input_file_id)
    if file.data.purpose != "batch":
        raise InvalidRequestError("input_file_id names the results of a batch, and not its input", "input_file_id")
    query = "SELECT count(*) FROM objects WHERE owner = ? AND kind = ? AND is_finished = 0"
    if db.execute(query, [owner, BATCH]).fetchone()[0] >= MAX_UNFINISHED:
        raise HTTPException(503, f"the queue is full, with {MAX_UNFINISHED} batches; try again once one has ended")
    stored = table.add_batch(db, owner, state.next_seed(db, BATCH))
    batch = stored.data
    batch.endpoint, batch.deadline = body.endpoint, batch.times["created"] + window
    batch.output_lifetime = body.output_expires_after.seconds
    batch.echoed = body.model_dump(include={"input_file_id", "completion_window", "metadata"}) | {
        "model": served.names[0]
    }
    update_object(db, stored.id, batch)
    table.set_input_file(db, stored.id, file.id)
    owned.make_room(db, owner, state.share, file.data.size)  # for its copy of the lines
    return stored


@router.get("/v1/batches")
async def list_batches(
    served: Served,
    state: State,
    batches: Service,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    def read(db: Db) -> list[Stored[Batch]]:
        return list(
            itertools.islice(owned.list_owned(db, Batch, BATCH, state.owner(served.key_digest), after), limit + 1)
        )

    return json_response(list_page([_as_json(each, batches) for each in await state.read(read) or []], limit))


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, served: Served, state: State, batches: Service) -> Response:
    return json_response(_as_json(await _find(batch_id, served, state), batches))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, served: Served, state: State, batches: Service) -> Response:
    stored, journal = await _find(batch_id, served, state), await state.create()
    stored = await asyncio.wrap_future(journal.accept(_cancel, stored.id))
    await batches.tasks.cancel(stored.id)
    batches.tasks.start(stored.id)  # It finds the new status, and writes the files.
    return json_response(table.as_json(stored))


def _cancel(db: Db, object_id: int) -> Stored[Batch]:
    stored = table.load(db, object_id)
    if stored.data.status not in ("cancelling", "cancelled"):
        if stored.is_finished:
            raise InvalidRequestError(f"the batch cannot be cancelled, since its status is {stored.data.status}")
        stored.data.move_to("cancelling")
        update_object(db, object_id, stored.data)
    return stored


async def _find(batch_id: str, served: ServedModel, state: StateFolder) -> Stored[Batch]:
    if stored := await state.read(owned.find_owned, Batch, BATCH, state.owner(served.key_digest), batch_id):
        return stored
    raise owned.not_found(BATCH, batch_id)


def _as_json(stored: Stored[Batch], batches: Batches) -> Json:
    return table.as_json(stored, batches.tasks.troubles.get(stored.id))
