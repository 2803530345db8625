"""What every route works with, and the one path by which their requests reach the engine."""

import asyncio
import dataclasses
import itertools
import reprlib
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar

import fastapi
from fastapi import Depends, HTTPException

from relight.core.errors import InvalidRequestError
from relight.front.adapters.registry import LoadedAdapter
from relight.front.async_front import AsyncFront
from relight.front.inputs.processor import PendingRequest, cancelled_on_error
from relight.front.inputs.tokenization import TokenizedPrompt
from relight.front.outputs.stream import Stream
from relight.front.pooling.processor import require_use
from relight.front.request import Request, only_trace_headers
from relight.server.access import KEY_DIGEST
from relight.server.body import SamplingBody
from relight.server.errors import respelled
from relight.server.exchange import EXCHANGE, MAX_ID_CHARS, Exchange
from relight.server.inputs import Inputs, RequestContext, salted
from relight.server.limiter import PREPARATION, RequestLimiter
from relight.server.options import ServerOptions
from relight.server.pooling.body import PoolingBody
from relight.server.replies import Generation, Writer, wait_for_disconnect

T = TypeVar("T")
B = TypeVar("B", bound=SamplingBody | PoolingBody)

MAX_SHOWN_ADAPTERS = 16


class Translation(NamedTuple):
    """A request's body in the front's terms, and the writer of its reply."""

    request_id: str
    inputs: Inputs
    writer: Writer
    note_prompts: Callable[[list[Request]], None] | None = None  # gets the tokenized prompts, in the worker thread
    waits_for_disk: bool = False  # whether the writer stores the finished reply in a journal


Prepared = tuple[Translation, list[PendingRequest]]
Resume = Callable[[list[Request]], None]


class Job(NamedTuple):
    """A request that runs the model, whether a client waits for it or it comes from a journal."""

    body: SamplingBody | PoolingBody
    translate: Callable[[], Translation]


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncFront
    names: list[str]
    limiter: RequestLimiter
    created: int = field(default_factory=lambda: int(time.time()))
    # Held while an adapter is loaded or unloaded. Those that waited in threads would leave none for requests.
    adapter_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    key_digest: str = ""  # of the API key that the request in hand came with
    http_request: fastapi.Request | None = None  # that request, unless it comes from a journal
    exchange: Exchange | None = None  # what is noted of it

    @property
    def options(self) -> ServerOptions:
        return self.limiter.options

    def new_id(self) -> str:
        """Return the id of the request in hand, as the access log has it. One from a journal gets a random id."""
        return self.exchange.id if self.exchange else uuid.uuid4().hex

    def reply_id(self, prefix: str, from_body: str | None = None) -> str:
        """Make a reply's id from the request's X-Request-Id, or else from its body's id, or else from `new_id`."""
        from_header = self.http_request.headers.get("x-request-id") if self.http_request else None
        return prefix + (from_header or from_body or self.new_id())

    def name_for(self, requested: str) -> str:
        """Return the name that replies carry. A request may leave the model out."""
        return self.names[0] if self.adapter_for(requested) is self.llm.adapters.default else requested

    def adapter_for(self, requested: str) -> LoadedAdapter | None:
        """Return the adapter that a request's model stands for, if it stands for one."""
        adapters = self.llm.adapters
        if not requested or requested in self.names:
            return adapters.default
        if not (lora := adapters.named.get(requested)):
            known = [*self.names, *itertools.islice(adapters.named, MAX_SHOWN_ADAPTERS)]
            raise HTTPException(404, f"model {reprlib.repr(requested)} does not exist; this server has {known}")
        return lora

    def for_key(self, key_digest: str) -> "ServedModel":
        return dataclasses.replace(self, key_digest=key_digest) if key_digest else self

    async def generate(self, body: B, translate: Callable[[B, "ServedModel"], Translation]) -> Generation:
        """Translate and prepare a request in a thread, and return the response that will run it."""
        job, names = Job(body, partial(translate, body, self)), body.names()
        with respelled(names):
            translation, pending = await self.wait_for(await asyncio.to_thread(self.prepare, job))
        return Generation(
            self._submit(translation.inputs, pending, names),
            translation.writer,
            self.limiter,
            streamed=body.stream,
            waits_for_disk=translation.waits_for_disk,
        )

    async def tokenize(self, translate: Callable[[], dict[str, Any]]) -> list[int]:
        """Translate a prompt in a thread, and return its ids, however many they are."""
        prompt_tokenizer = self.llm.prompt_tokenizer

        def start() -> Future[TokenizedPrompt]:
            prompt = salted(translate(), self.key_digest)
            return prompt_tokenizer.start([prompt], partial(prompt_tokenizer.encode, prompt, must_fit=False))

        return (await self.wait_for(await asyncio.to_thread(start))).ids

    async def wait_for(self, started: Future[T]) -> T:
        """Wait for a request's pictures, if it has any, for as long as its client does.

        The request gives up its turn to be prepared, so that no other waits for them.
        """
        if started.done():
            return started.result()
        if self.http_request is None:
            return await asyncio.wrap_future(started)
        self.http_request.scope[PREPARATION].close()
        loading = asyncio.wrap_future(started)
        leaving: asyncio.Future[Any] = asyncio.create_task(wait_for_disconnect(self.http_request.receive))
        try:
            await asyncio.wait([loading, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not loading.done():
                raise HTTPException(400, "the client left before its images were loaded")
            return loading.result()
        finally:
            loading.cancel()
            leaving.cancel()

    def prepare(self, job: Job, resume: Resume | None = None) -> Future[Prepared]:
        """Translate, check and tokenize a request. For one from a journal, `resume` then restores its records.

        Call it in a thread, and pass its result to `wait_for`.
        """
        lora = self.adapter_for(job.body.model)
        require_use(self.llm.spec, job.body.USE)
        translation = job.translate()
        context = RequestContext(
            self.llm, self.options, translation.request_id, job.body.priority, lora, self.key_digest
        )
        work = partial(self._make_requests, translation, context, resume)
        return self.llm.prompt_tokenizer.start(translation.inputs.prompts, work)

    def _make_requests(self, translation: Translation, context: RequestContext, resume: Resume | None) -> Prepared:
        if len(translation.request_id) > MAX_ID_CHARS:  # every chunk repeats it
            raise InvalidRequestError(f"X-Request-Id makes an id of over {MAX_ID_CHARS} characters", "X-Request-Id")
        inputs = translation.inputs
        if not resume:  # before the work of making their records; a journal's requests have a window of their own
            self.limiter.extra_samples.check(inputs.num_samples - 1)
        pending = inputs.make_requests(context)
        requests = [each.request for each in pending]
        with cancelled_on_error(pending):
            if resume:
                resume(requests)
            inputs.check_size(requests, self.options)
            if translation.note_prompts:
                translation.note_prompts(requests)
        return translation, pending

    def _note_requests(self, requests: list[Request]) -> None:
        """Tie requests that are about to be submitted to the HTTP request in hand, for its log line and its trace."""
        if self.exchange:
            self.exchange.requests = requests
        if self.http_request:
            trace_headers = only_trace_headers(self.http_request.headers)
            for request in requests:
                request.trace_headers = trace_headers

    @asynccontextmanager
    async def _submit(
        self, inputs: Inputs, pending: list[PendingRequest], names: Mapping[str, str]
    ) -> AsyncIterator[Stream]:
        requests = [each.request for each in pending]
        self._note_requests(requests)
        with (
            cancelled_on_error(pending),
            self.limiter.extra_samples.hold(inputs.num_samples - 1),
            inputs.hold_memory(requests, self.limiter),
            respelled(names),
            await self.llm.accept(pending) as stream,
        ):
            yield stream


async def _served(request: fastapi.Request) -> ServedModel:
    served: ServedModel = request.app.state.served
    key_digest, exchange = request.scope.get(KEY_DIGEST, ""), request.scope[EXCHANGE]
    return dataclasses.replace(served, key_digest=key_digest, http_request=request, exchange=exchange)


Served = Annotated[ServedModel, Depends(_served)]
