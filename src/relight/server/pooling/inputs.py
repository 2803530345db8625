"""The `Inputs` of a request to a pooling model, and the memory that they take."""

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass

from relight.core.errors import InvalidRequestError
from relight.front.inputs.processor import PendingRequest
from relight.front.pooling.processor import PoolingProcessor
from relight.front.pooling.prompts import PoolingPrompt
from relight.front.request import Request
from relight.server.inputs import RequestContext
from relight.server.limiter import RequestLimiter
from relight.server.options import ServerOptions

BYTES_PER_ID = 8  # in a prompt
BYTES_PER_DIMENSION = 4  # of a vector


@dataclass
class PoolingInputs:
    prompts: list[PoolingPrompt]
    processor: PoolingProcessor

    @property
    def num_samples(self) -> int:
        return len(self.prompts)

    def make_requests(self, context: RequestContext) -> list[PendingRequest]:
        """Tokenize the prompts, and refuse them as soon as they take too much memory."""
        ids, loras = itertools.repeat(context.request_id), itertools.repeat(context.lora)
        pending: list[PendingRequest] = []
        size, limit = 0, context.options.max_reply_bytes
        for request in self.processor.process("input", self.prompts, ids, loras, context.priority):
            pending.append(PendingRequest(request, []))
            size += self._num_bytes(request)
            if size > limit:
                raise InvalidRequestError(
                    f"input has {len(pending)} or more entries, whose tokens and vectors would take over the limit of "
                    f"{limit} bytes; split the request, or raise --max-reply-bytes",
                    "input",
                )
        return pending

    def check_size(self, requests: list[Request], options: ServerOptions) -> None:
        """Accept the requests, which `make_requests` has measured."""

    def hold_memory(self, requests: list[Request], limiter: RequestLimiter) -> AbstractContextManager[None]:
        """Count all but the first prompt, so that a request for one is never turned away."""
        return limiter.pooled_bytes.hold(sum(map(self._num_bytes, requests[1:])))

    def _num_bytes(self, request: Request) -> int:
        """Measure a prompt and its vector. Each pair has its own copy of the query."""
        return BYTES_PER_ID * len(request.prompt_ids) + BYTES_PER_DIMENSION * self.processor.pooler.size
