"""The front for callers on an event loop. It is the one path that the server's requests and `AsyncLLM`'s take."""

import asyncio
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

from relight.core.lora import LoRARequest
from relight.core.options import EngineOptions
from relight.core.params import SamplingParams
from relight.front.adapters.registry import LoadedAdapter
from relight.front.base import Front
from relight.front.inputs.processor import PendingRequest, cancelled_on_error
from relight.front.inputs.prompts import Prompt
from relight.front.outputs.stream import LoopWaker, Stream
from relight.front.pooling.processor import require_use
from relight.front.request import only_trace_headers


class AsyncFront(Front):
    def __init__(self, options: EngineOptions, notices: Sequence[str] = ()) -> None:
        super().__init__(options, notices)
        self._wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopWaker] = weakref.WeakKeyDictionary()

    @property
    def failure(self) -> str | None:
        """Why no request can be served, if that is so."""
        return self._dispatcher.failure

    @property
    def fatal_error(self) -> str | None:
        """Why this object will never serve again although nobody closed it, if that is so."""
        return self._dispatcher.fatal_error

    def randomize_seeds(self) -> None:
        """Give requests with no seed samples that no other server, and no later start of this one, will repeat."""
        self._inputs.randomize_seeds()

    async def submit(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        request_id: str = "",
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> Stream:
        """Accept all of the prompts or none. Use the result in a `with` block."""
        lora = await asyncio.to_thread(self.adapters.resolve, lora_request) if lora_request else self.adapters.default
        work = partial(self.prepare, prompts, params, request_id, priority, lora)
        started = await asyncio.to_thread(self.prompt_tokenizer.start, prompts, work)
        pending = started.result() if started.done() else await asyncio.wrap_future(started)
        for each in pending:
            each.request.trace_headers = only_trace_headers(trace_headers or {})
        return await self.accept(pending)

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        request_id: str,
        priority: int,
        lora: LoadedAdapter | None,
    ) -> list[PendingRequest]:
        """Check and tokenize prompts for `accept`. It may take long, so call it in a thread."""
        require_use(self.spec, "generate")
        checked = self._inputs.check_params(params)
        pending: list[PendingRequest] = []
        with cancelled_on_error(pending):
            for prompt in prompts:
                pending.append(self._inputs.process(prompt, checked, request_id, priority, lora))
        return pending

    async def accept(self, pending: list[PendingRequest]) -> Stream:
        """Wait until the requests' grammars have been checked, and submit all of them or none."""
        await wait_for_grammars(pending)
        loop = asyncio.get_running_loop()
        waker = self._wakers.get(loop) or self._wakers.setdefault(loop, LoopWaker())
        return Stream([each.result() for each in pending], self._outputs, waker)


async def wait_for_grammars(pending: list[PendingRequest]) -> None:
    """Raise if the grammar of one of the requests is refused."""
    with cancelled_on_error(pending):
        for check in (check for each in pending for check in each.grammar_checks):
            if not check.done():  # a check may take seconds, for which no thread is held
                await asyncio.wrap_future(check)
            check.result()
