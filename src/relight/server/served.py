"""What every route works with, and the one path by which their requests reach the engine."""

import itertools
import reprlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from relight.core.params import SamplingParams
from relight.front.async_llm import AsyncLLM, Stream
from relight.front.prompts import Prompt
from relight.server.errors import respelled
from relight.server.gate import Gate
from relight.server.options import ServerOptions


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncLLM
    names: list[str]
    gate: Gate
    created: int = field(default_factory=lambda: int(time.time()))
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def options(self) -> ServerOptions:
        return self.gate.options

    def name_for(self, requested: str) -> str:
        """The name that replies carry. A request may leave the model out."""
        if requested and requested not in self.names:
            raise HTTPException(404, f"model {reprlib.repr(requested)} does not exist; this server has {self.names}")
        return self.names[0]

    @asynccontextmanager
    async def submit(
        self, prompts: list[Prompt], params: SamplingParams, request_id: str, priority: int, names: Mapping[str, str]
    ) -> AsyncIterator[Stream]:
        """`names` has the protocol's own names for the door's fields."""
        with self.gate.samples(len(prompts) * params.width), respelled(names):
            # A client chooses the reply's id, and need not keep it unique.
            name = f"{request_id}#{next(self._numbers)}"
            with await self.llm.submit(prompts, params, name, priority=priority) as stream:
                yield stream


async def _served(request: Request) -> ServedModel:
    served: ServedModel = request.app.state.served
    return served


Served = Annotated[ServedModel, Depends(_served)]
