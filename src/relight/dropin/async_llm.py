"""`AsyncLLM`: the streaming API."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.lora import LoRARequest
from relight.core.outputs import RequestOutput
from relight.core.params import SamplingParams
from relight.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput
from relight.dropin.base import PublicFront
from relight.dropin.pooling import TEXT_KEYS, make_output, make_settings, read_kwargs, use_of_encode
from relight.front.async_front import AsyncFront
from relight.front.inputs.processor import PendingRequest
from relight.front.inputs.prompts import Prompt
from relight.front.pooling.prompts import read_prompt
from relight.front.request import Request, only_trace_headers


def random_uuid() -> str:
    """Make an id for a request."""
    return uuid.uuid4().hex


class AsyncLLM(PublicFront, AsyncFront):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._running: dict[str, list[Request]] = {}  # by id; empty while the prompt is processed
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
        with (
            self._named(name),
            await self.submit(
                [given], params, name, priority=priority, lora_request=lora_request, trace_headers=trace_headers
            ) as stream,
        ):
            self._note_submitted(name, stream.requests)
            async for _, output in stream:
                yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        trace_headers: Mapping[str, str] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput]]:
        """Yield a pooling model's one output for a prompt, or none if the request is aborted."""
        use = use_of_encode(self.spec, None)
        processor = self.pooling_processor(use)
        params = processor.check_params(pooling_params, use)
        checked = read_prompt("prompt", prompt, make_settings(params, read_kwargs(tokenization_kwargs, TEXT_KEYS)))
        name = random_uuid() if request_id is None else request_id

        def prepare() -> Request:
            lora = self.adapters.resolve(lora_request)
            return next(processor.process("prompt", [checked], iter([name]), iter([lora]), priority))

        with self._named(name):
            request = await asyncio.to_thread(prepare)
            request.trace_headers = only_trace_headers(trace_headers or {})
            with await self.accept([PendingRequest(request, [])]) as stream:
                self._note_submitted(name, stream.requests)
                await anext(stream)
        if request.pooled:
            yield make_output((PoolingRequestOutput, PoolingOutput), processor.finish(request, params), [request])

    @contextlib.contextmanager
    def _named(self, name: str) -> Iterator[None]:
        """Keep an id for one request, by which `abort` finds it."""
        if name in self._running:
            raise InvalidRequestError(f"request_id {name!r} is in use by a running request", "request_id")
        self._running[name] = []
        try:
            yield
        finally:
            del self._running[name]
            self._aborted_early.discard(name)

    def _note_submitted(self, name: str, requests: list[Request]) -> None:
        self._running[name] = requests
        if name in self._aborted_early:
            self._outputs.abort(requests)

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
