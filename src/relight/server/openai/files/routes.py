"""`POST /v1/files`, and the routes that list, read and delete files."""

import asyncio
import itertools
import os
import tempfile
from contextlib import ExitStack
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from starlette.responses import StreamingResponse

from relight.core.errors import InvalidRequestError
from relight.front.journal.file import explaining
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import PAGE_BYTES, Stored, add_part, find_object
from relight.server.body import JsonObject
from relight.server.durable import owned
from relight.server.durable.state import RETENTION, State, StateFolder
from relight.server.encoding import Json, json_response
from relight.server.openai.files import form, table
from relight.server.openai.files.table import FILE, File
from relight.server.openai.pages import list_page
from relight.server.served import Served, ServedModel

router = APIRouter()

MAX_TEXT_BYTES = 256  # of a field other than the file
MIN_LIFETIME = 3600  # seconds


class ExpiresAfter(JsonObject):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=RETENTION, ge=MIN_LIFETIME, le=RETENTION)


class UploadBody(JsonObject):
    """The fields of an upload, with the file's name in place of the file."""

    file: str = Field(json_schema_extra={"format": "binary"})
    purpose: Literal["batch"]
    expires_after: ExpiresAfter = ExpiresAfter()


def _described() -> Json:
    schema = UploadBody.model_json_schema()
    schema["properties"]["expires_after"] = schema.pop("$defs")["ExpiresAfter"]
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@router.post("/v1/files", openapi_extra=_described())
async def upload(request: Request, served: Served, state: State) -> Response:
    boundary, journal = form.boundary_of(request), await state.create()
    with explaining(journal.path), ExitStack() as held:
        body = held.enter_context(tempfile.TemporaryFile(dir=state.folder))
        await form.spool(request, body, served.limiter, held)
        stored = await asyncio.to_thread(_store, body, boundary, journal, state, served)
    return json_response(table.as_json(stored))


def _store(body: IO[bytes], boundary: bytes, journal: Journal, state: StateFolder, served: ServedModel) -> Stored[File]:
    """Copy the uploaded file into the journal, in pieces between which other work is written."""
    fields, owner = form.find_fields(body, boundary), state.owner(served.key_digest)
    given, content = _check_fields(body, fields), fields["file"]
    if content.size > served.options.max_file_bytes:
        raise form.too_large(served.options.max_file_bytes)
    file = File(given.file, given.purpose, content.size)

    def begin(db: Db) -> int:
        object_id = table.begin_file(db, owner, file)
        owned.make_room(db, owner, state.share, content.size)
        return object_id

    def finish(db: Db) -> Stored[File] | None:
        owned.make_room(db, owner, state.share)  # other uploads may have begun meanwhile
        table.finish_file(db, object_id, file, given.expires_after.seconds)
        return find_object(db, File, object_id)

    object_id = journal.write(begin).result()
    try:
        for number, offset in enumerate(range(0, content.size, PAGE_BYTES)):
            piece = os.pread(body.fileno(), min(PAGE_BYTES, content.size - offset), content.start + offset)
            journal.write(add_part, object_id, number, piece).result()
        stored = journal.accept(finish).result()
    except BaseException:
        body.close()  # On a full disk, this makes the room that the deletion needs.
        journal.write(owned.delete, object_id)
        raise
    assert stored
    return stored


def _check_fields(body: IO[bytes], fields: dict[str, form.Field]) -> UploadBody:
    """Validate a form, in which the SDKs name an object's fields with brackets."""
    given: Json = {}
    for name, field in fields.items():
        text = os.pread(body.fileno(), min(field.size, MAX_TEXT_BYTES), field.start).decode(errors="replace")
        if name.startswith("expires_after["):
            given["expires_after"] = given.get("expires_after", {}) | {name.removeprefix("expires_after[")[:-1]: text}
        elif name == "expires_after":
            raise InvalidRequestError("expires_after is given as expires_after[anchor] and [seconds]", name)
        else:
            given[name] = (field.filename or "upload") if name == "file" else text
    return UploadBody.model_validate(given)


@router.get("/v1/files")
async def list_files(
    served: Served,
    state: State,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    def read(db: Db) -> list[Json]:
        files = owned.list_owned(db, File, FILE, state.owner(served.key_digest), after, newest_first=order == "desc")
        chosen = (table.as_json(each) for each in files if purpose in (None, each.data.purpose))
        return list(itertools.islice(chosen, limit + 1))

    return json_response(list_page(await state.read(read) or [], limit))


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, served: Served, state: State) -> Response:
    return json_response(table.as_json(await _find(file_id, served, state)))


@router.get("/v1/files/{file_id}/content")
async def file_content(file_id: str, served: Served, state: State) -> Response:
    stored = await _find(file_id, served, state)
    content = table.read_content(await state.create(), stored.id)
    first = await asyncio.to_thread(next, content, b"")  # so that a damaged file gets an error, and not a cut reply
    # With its length declared, a file that is deleted meanwhile is not taken for a whole one.
    headers = {"content-length": str(stored.data.size), "x-content-type-options": "nosniff"}
    return StreamingResponse(itertools.chain([first], content), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, served: Served, state: State) -> Response:
    journal, owner = state.existing, state.owner(served.key_digest)
    if not journal or not await asyncio.wrap_future(journal.accept(table.delete_file, owner, file_id)):
        raise owned.not_found(FILE, file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


async def _find(file_id: str, served: ServedModel, state: StateFolder) -> Stored[File]:
    if stored := await state.read(table.find_file, state.owner(served.key_digest), file_id):
        return stored
    raise owned.not_found(FILE, file_id)
