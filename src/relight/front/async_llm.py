"""`AsyncLLM`: the streaming API, and the one path that the server's requests take."""

import asyncio
import contextlib
import functools
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Self

from relight.core.errors import EngineError, EngineUnavailableError, InvalidRequestError
from relight.core.outputs import RequestOutput
from relight.core.params import SamplingParams
from relight.front.base import Front
from relight.front.dispatcher import Dispatcher
from relight.front.prompts import Prompt
from relight.front.request import Request


class AsyncLLM(Front):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._streams: dict[str, Stream] = {}

    @property
    def failure(self) -> str | None:
        """Why no request can be served, if that is so."""
        return self._dispatcher.failure

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Outputs as `sampling_params.output_kind` asks. Closing or cancelling the generator aborts the request."""
        with await self.submit([prompt], sampling_params, request_id, priority=priority) as stream:
            async for _, output in stream:
                yield output

    async def submit(
        self,
        prompts: Sequence[Prompt],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> "Stream":
        """Accept all of the prompts or none. Use the result in a `with` block."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        name = uuid.uuid4().hex if request_id is None else request_id
        # Tokenizing and templating stay off the event loop.
        requests = await asyncio.to_thread(lambda: [self._door.admit(each, params, name, priority) for each in prompts])
        if name in self._streams:
            raise InvalidRequestError(f"request_id {name!r} is in use by a running request", "request_id")
        stream = Stream(self._dispatcher, requests, on_close=lambda: self._streams.pop(name))
        self._dispatcher.submit(requests)
        self._streams[name] = stream
        return stream

    async def abort(self, request_id: str) -> None:
        """End a request, whose last output then has the finish reason "abort". An unknown id is no error."""
        if stream := self._streams.get(request_id):
            self._dispatcher.abort(stream.requests)


class Stream:
    """The outputs of some prompts as they come, each with its prompt's index. Leaving `with` aborts what still runs."""

    def __init__(self, dispatcher: Dispatcher, requests: list[Request], on_close: Callable[[], object]) -> None:
        self.requests = requests
        self._dispatcher = dispatcher
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[int] = asyncio.Queue()
        self._announced: set[int] = set()  # keeps the queue to one entry per request, however slow the reader
        self._num_unfinished = len(requests)
        for index, request in enumerate(requests):
            request.on_news = functools.partial(self._announce, index)

    def _announce(self, index: int) -> None:
        if index not in self._announced:
            self._announced.add(index)
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                self._loop.call_soon_threadsafe(self._news.put_nowait, index)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput]:
        while self._num_unfinished:
            index = await self._news.get()
            self._announced.remove(index)
            if output := self._dispatcher.take_output(self.requests[index]):
                for sample in output.outputs:
                    if sample.finish_reason == "error":
                        unavailable = sample.stop_reason == self._dispatcher.failure
                        raise (EngineUnavailableError if unavailable else EngineError)(str(sample.stop_reason))
                self._num_unfinished -= output.finished
                return index, output
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dispatcher.abort(self.requests)
        self._on_close()
