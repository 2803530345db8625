"""`AsyncLLM`: the streaming API."""

import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.lora import LoRARequest
from relight.core.outputs import RequestOutput
from relight.core.params import SamplingParams
from relight.dropin.base import PublicFront
from relight.front.async_front import AsyncFront
from relight.front.inputs.prompts import Prompt
from relight.front.request import Request


def random_uuid() -> str:
    """Make an id for a request."""
    return uuid.uuid4().hex


class AsyncLLM(PublicFront, AsyncFront):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._running: dict[str, list[Request]] = {}  # those of `generate`; empty while the prompt is processed
        self._aborted_early: set[str] = set()

    async def check_health(self) -> None:
        self._require_owner()
        if self.failure:
            raise EngineUnavailableError(self.failure)

    async def generate(
        self,
        prompt: Prompt | None = None,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        prompt_token_ids: list[int] | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        trace_headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield outputs as `sampling_params.output_kind` asks. Closing or cancelling this aborts the request."""
        self._require_owner()
        given: Any = prompt if prompt_token_ids is None else {"prompt": prompt, "prompt_token_ids": prompt_token_ids}
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        name = random_uuid() if request_id is None else request_id
        if name in self._running:
            raise InvalidRequestError(f"request_id {name!r} is in use by a running request", "request_id")
        self._running[name] = []
        try:
            with await self.submit(
                [given], params, name, priority=priority, lora_request=lora_request, trace_headers=trace_headers
            ) as stream:
                self._running[name] = stream.requests
                if name in self._aborted_early:
                    self._outputs.abort(stream.requests)
                async for _, output in stream:
                    yield output
        finally:
            del self._running[name]
            self._aborted_early.discard(name)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, whose last output then has the finish reason "abort". An unknown id is no error."""
        self._require_owner()
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if requests := self._running.get(name):
                self._outputs.abort(requests)
            elif name in self._running:
                self._aborted_early.add(name)

    async def reset_prefix_cache(self) -> bool:
        """Keep later requests from reusing anything that earlier ones computed."""
        self.forget_prefixes()
        return True

    async def get_model_config(self) -> SimpleNamespace:
        return self.model_config
