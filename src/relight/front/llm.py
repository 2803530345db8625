"""`LLM`: the blocking API."""

import functools
import itertools
import os
import queue
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from relight.core import checks
from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind, SamplingParams
from relight.front.base import Front
from relight.front.progress import ProgressBar
from relight.front.prompts import ChatPrompt, Prompt
from relight.front.request import Request
from relight.text.chat import Conversation, Message, read_template

T = TypeVar("T")


class LLM(Front):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._request_numbers = itertools.count()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. If any prompt is refused, none runs."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        if listed and isinstance(listed[0], int):  # one prompt, as token ids
            listed = [listed]
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = _per_prompt("sampling_params", sampling_params, len(listed))
        priorities = _per_prompt("priority", priority or 0, len(listed))
        requests = []
        for index, prompt in enumerate(listed):
            try:
                request = self._door.admit(prompt, params[index], str(next(self._request_numbers)), priorities[index])
            except InvalidRequestError as error:
                where = f"prompt {index}: " if len(listed) > 1 else ""
                raise InvalidRequestError(f"{where}{error}", error.param, error.code) from None
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
            requests.append(request)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list."""
        listed = checks.items("messages", messages)
        conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
        template = chat_template and read_template(chat_template)
        settings = add_generation_prompt, continue_final_message, tools, template, chat_template_kwargs
        prompts = [ChatPrompt(conversation=Conversation(each, *settings)) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def _run(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index, request in enumerate(requests):
            request.on_news = functools.partial(finished.put, index)
        outputs: dict[int, RequestOutput] = {}
        try:
            self._dispatcher.submit(requests)
            with ProgressBar(requests, show_progress) as bar:
                while len(outputs) < len(requests):
                    index = finished.get()
                    if output := self._dispatcher.take_output(requests[index]):
                        outputs[index] = output
                        bar.advance()
        finally:  # after Ctrl-C the engine is idle again, and usable
            self._dispatcher.abort(requests)
        failed = any(sample.finish_reason == "error" for output in outputs.values() for sample in output.outputs)
        if failed and self._dispatcher.failure:
            raise EngineUnavailableError(self._dispatcher.failure)
        return [outputs[index] for index in range(len(requests))]


def _per_prompt(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value
