"""What surrounds the results of a pooling model's reply: its id, the model's name, and usage."""

import time
from collections.abc import Iterable
from typing import ClassVar

from relight.core.outputs import RequestOutput
from relight.core.pooling import PoolingParams
from relight.front.pooling.prompts import PoolingPrompt
from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.pooling.body import PoolingBody
from relight.server.pooling.inputs import PoolingInputs
from relight.server.replies import DATA_EVENTS
from relight.server.served import ServedModel, Translation


class PoolingWriter:
    """A `Writer` whose replies are never streamed. The vectors are in the requests, and not in their outputs."""

    PREFIX: ClassVar[str]  # of the id
    framing = DATA_EVENTS

    def __init__(self, body: PoolingBody, served: ServedModel, params: PoolingParams) -> None:
        self.processor = served.llm.pooling_processor(body.USE)
        self.params = self.processor.check_params(params, body.USE)
        self.requests: list[Request] = []
        self._id = served.reply_id(f"{self.PREFIX}-", body.request_id)
        self._head = {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": served.name_for(body.model),
        }

    def translation(self, prompts: list[PoolingPrompt]) -> Translation:
        return Translation(self._id, PoolingInputs(prompts, self.processor), self, note_prompts=self.requests.extend)

    def results(self) -> Json:
        """Make the part of the reply that differs between the routes."""
        raise NotImplementedError

    def whole(self, outputs: list[RequestOutput]) -> Json:
        num_tokens = sum(len(request.prompt_ids) for request in self.requests)
        details = {"cached_tokens": sum(request.num_cached_tokens for request in self.requests)}
        usage = {"prompt_tokens": num_tokens, "completion_tokens": 0, "total_tokens": num_tokens}
        return self._head | self.results() | {"usage": usage | {"prompt_tokens_details": details}}

    def chunks(self, index: int, output: RequestOutput) -> Iterable[Json]:
        return ()

    def last_chunks(self) -> Iterable[Json]:
        return ()

    def keep_alive(self) -> Iterable[bytes]:
        return ()

    def failure(self, body: Json) -> Iterable[Json]:
        return ()
