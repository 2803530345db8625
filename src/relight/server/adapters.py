"""`POST /v1/load_lora_adapter` and `POST /v1/unload_lora_adapter`."""

import asyncio
import contextlib
import logging
import reprlib
from typing import ClassVar

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse

from relight.core.errors import InvalidRequestError, JournalError
from relight.core.lora import LoRARequest
from relight.server.body import JsonObject
from relight.server.durable import adapters as remembered
from relight.server.durable.state import State, StateFolder
from relight.server.field_rules import Refused, harmless
from relight.server.served import Served, ServedModel

logger = logging.getLogger(__name__)

router = APIRouter()


class LoadBody(JsonObject):
    RULES: ClassVar = {"is_3d_lora_weight": Refused("adapters on experts are not applied", (False,))}

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadBody(JsonObject):
    RULES: ClassVar = harmless("lora_int_id")

    lora_name: str


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadBody, served: Served, state: State) -> Response:
    _check_allowed(served)
    name = body.lora_name
    if name in served.names:
        raise InvalidRequestError(f"lora_name {name!r} is the name of the model; choose another", "lora_name")
    async with served.adapter_lock:
        # A client does not know of an adapter that came back with unfinished work, and may well load it again.
        replaces = body.load_inplace or name in state.restored_adapters
        await asyncio.to_thread(served.llm.adapters.load, LoRARequest(name, 1, body.lora_path, load_inplace=replaces))
        await _remember(state, name, body.lora_path)
    logger.info("loaded the adapter %r from %r", name, body.lora_path)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, served: Served, state: State) -> Response:
    _check_allowed(served)
    name = body.lora_name
    async with served.adapter_lock:
        if not await asyncio.to_thread(served.llm.adapters.unload, name):
            raise HTTPException(404, f"the adapter {reprlib.repr(name)} is not loaded")
        await _remember(state, name, None)
    logger.info("unloaded the adapter %r", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _check_allowed(served: ServedModel) -> None:
    if not served.options.allow_runtime_lora_updating:
        raise HTTPException(404, "this route needs --allow-runtime-lora-updating")


async def _remember(state: StateFolder, name: str, path: str | None) -> None:
    state.restored_adapters.discard(name)
    if state.share:
        with contextlib.suppress(JournalError):  # A journal that cannot be written takes no work that would need it.
            journal = await state.create()
            await asyncio.wrap_future(journal.accept(remembered.note, name, path))
