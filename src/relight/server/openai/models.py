"""`GET /v1/models`, and the model that a request names."""

import itertools
import reprlib
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from relight.core.params import SamplingParams
from relight.front.async_llm import AsyncLLM, Stream
from relight.front.prompts import Prompt
from relight.server.gate import Gate
from relight.server.replies import Json, json_response

router = APIRouter()


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncLLM
    names: list[str]
    gate: Gate
    created: int = field(default_factory=lambda: int(time.time()))
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def name_for(self, requested: str) -> str:
        """The name that replies carry. A request may leave the model out."""
        if requested and requested not in self.names:
            raise HTTPException(404, f"model {reprlib.repr(requested)} does not exist; this server has {self.names}")
        return self.names[0]

    @asynccontextmanager
    async def submit(
        self, prompts: list[Prompt], params: SamplingParams, request_id: str, priority: int
    ) -> AsyncIterator[Stream]:
        with self.gate.samples(len(prompts) * params.n):
            # A client chooses the reply's id, and need not keep it unique.
            name = f"{request_id}#{next(self._numbers)}"
            with await self.llm.submit(prompts, params, name, priority=priority) as stream:
                yield stream

    def card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "relight",
            "root": self.llm.options.model,
            "parent": None,
            "max_model_len": self.llm.engine_info.max_model_len,
            "permission": [],
        }


async def _served(request: Request) -> ServedModel:
    served: ServedModel = request.app.state.served
    return served


Served = Annotated[ServedModel, Depends(_served)]


@router.get("/v1/models")
async def list_models(served: Served) -> Response:
    return json_response({"object": "list", "data": [served.card(name) for name in served.names]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, served: Served) -> Response:
    first = served.name_for(name)
    return json_response(served.card(name or first))
