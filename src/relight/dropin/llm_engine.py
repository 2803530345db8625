"""`LLMEngine`: vLLM's loop of `add_request` and `step`. The engine runs on between the calls."""

import os
import queue
from collections.abc import Iterable
from typing import Any

from relight.core.errors import InvalidRequestError
from relight.core.lora import LoRARequest
from relight.core.outputs import RequestOutput
from relight.core.params import SamplingParams
from relight.dropin.base import PublicFront
from relight.front.inputs.prompts import Prompt
from relight.front.outputs.state import RequestState
from relight.front.pooling.processor import require_use


class LLMEngine(PublicFront):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._added: dict[str, RequestState] = {}
        self._ready: queue.SimpleQueue[str] = queue.SimpleQueue()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        self._require_owner()
        require_use(self.spec, "generate")
        if request_id in self._added:
            raise InvalidRequestError(f"request_id {request_id!r} is in use by a running request", "request_id")
        params = params or sampling_params or self.get_default_sampling_params()
        checked, lora = self._inputs.check_params(params), self.adapters.resolve(lora_request)
        request = self._inputs.process(prompt, checked, request_id, priority, lora).result()
        ready = self._ready  # a callback that held `self` would keep a dropped engine from being collected
        [self._added[request_id]] = self._outputs.submit([request], lambda _: ready.put(request_id))

    def step(self) -> list[RequestOutput]:
        """Wait until some request has a new output, and return one for each that has."""
        self._require_owner()
        outputs: dict[str, RequestOutput] = {}
        while self._added and not outputs:
            for name in dict.fromkeys(self._ready.get() for _ in range(max(self._ready.qsize(), 1))):
                if name in self._added and (output := self._added[name].take_output()):
                    outputs[name] = output
                    if output.finished:
                        del self._added[name]
        return list(outputs.values())

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """End requests, which give no more outputs. An unknown id is no error."""
        self._require_owner()
        names = [request_id] if isinstance(request_id, str) else request_id
        self._outputs.abort([self._added.pop(name).request for name in names if name in self._added])

    def reset_prefix_cache(self) -> bool:
        """Keep later requests from reusing anything that earlier ones computed."""
        self.forget_prefixes()
        return True

    def has_unfinished_requests(self) -> bool:
        return bool(self._added)

    def get_num_unfinished_requests(self) -> int:
        return len(self._added)
