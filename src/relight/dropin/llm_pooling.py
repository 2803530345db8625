"""The calls of `LLM` for a pooling model: `embed`, `classify`, `score` and `encode`."""

import functools
import itertools
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from relight.core import checks
from relight.core.collector import full_collections_deferred
from relight.core.errors import EngineError, InvalidRequestError, of_entry
from relight.core.lora import LoRARequest
from relight.core.pooling import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from relight.dropin.calls import LoRARequests, attach_outputs, list_prompts, per_prompt, resolve_adapters, wait_for_all
from relight.dropin.llm_engine import LLMEngine
from relight.dropin.pooling import PAIR_KEYS, TEXT_KEYS, Kind, make_output, make_settings, read_kwargs, use_of_encode
from relight.front.inputs.prompts import Prompt
from relight.front.outputs.state import RequestState
from relight.front.pooling.processor import Use
from relight.front.pooling.prompts import read_prompt
from relight.front.pooling.scoring import Scoring, read_texts
from relight.front.request import Request
from relight.text.chat import read_template

Params = PoolingParams | Sequence[PoolingParams] | None  # for all prompts, or for each

FIRST_GROUP = 256  # A large call is submitted in groups that double, so one runs while the next is tokenized.


class PoolingLLM(LLMEngine):
    """Each call returns one output for each prompt, in order. A prompt that is refused ends the whole call.

    Whatever ends a call early has the finished outputs as `outputs`, and the indices of the others as `unfinished`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._request_ids = map(str, itertools.count())

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return each prompt's embedding."""
        kwargs = read_kwargs(tokenization_kwargs, TEXT_KEYS, truncate_prompt_tokens)
        kind = EmbeddingRequestOutput, EmbeddingOutput
        return self._pool("embed", kind, prompts, pooling_params, use_tqdm, lora_request, kwargs)

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Return the probability of each label, for each prompt."""
        kwargs, kind = read_kwargs(tokenization_kwargs, TEXT_KEYS), (ClassificationRequestOutput, ClassificationOutput)
        return self._pool("classify", kind, prompts, pooling_params, use_tqdm, lora_request, kwargs)

    def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        pooling_task: str | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Return each prompt's vector as an array, whether the model embeds or classifies."""
        use, kwargs = use_of_encode(self.spec, pooling_task), read_kwargs(tokenization_kwargs, TEXT_KEYS)
        kind = PoolingRequestOutput, PoolingOutput
        return self._pool(use, kind, prompts, pooling_params, use_tqdm, lora_request, kwargs)

    def score(
        self,
        data_1: str | Iterable[str],
        data_2: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        instruction: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or each query against the document in its place."""
        processor = self.pooling_processor("score")
        params = processor.check_params(pooling_params, "score")
        kwargs = read_kwargs(tokenization_kwargs, (*TEXT_KEYS, *PAIR_KEYS), truncate_prompt_tokens)
        settings = make_settings(params, kwargs)._replace(
            template=chat_template and read_template(checks.text("chat_template", chat_template)),
            instruction=None if instruction is None else checks.text("instruction", instruction),
        )
        per_query, per_document = (checks.integer(key, kwargs.get(key, 0), 0) for key in PAIR_KEYS)
        texts = read_texts("data_1", data_1), read_texts("data_2", data_2)
        scoring = Scoring(processor, *texts, settings, (per_query, per_document))
        loras = itertools.repeat(self.adapters.resolve(lora_request))
        made = processor.process("data_2", scoring.prompts, self._request_ids, loras)

        def output_of(requests: list[Request], index: int) -> object:
            if len(requests) < len(scoring.prompts):
                return None
            own = scoring.requests_of(requests, index)
            if not all(request.pooled for request in own):
                return None
            return make_output((ScoringRequestOutput, ScoringOutput), scoring.score(requests, index, params), own)

        return self._run_pooled(made, scoring.num_pairs, output_of, use_tqdm)

    def _pool(
        self,
        use: Use,
        kind: Kind,
        prompts: object,
        pooling_params: Params,
        use_tqdm: bool,
        lora_request: LoRARequests,
        kwargs: dict[str, Any],
    ) -> list[Any]:
        processor, listed = self.pooling_processor(use), list_prompts("prompts", prompts)
        given = per_prompt("pooling_params", pooling_params, len(listed))
        distinct = {id(each): each for each in given}
        params = {key: processor.check_params(each, use) for key, each in distinct.items()}
        settings = {key: make_settings(each, kwargs) for key, each in params.items()}
        read = []
        for index, (prompt, own) in enumerate(zip(listed, given, strict=True)):
            try:
                read.append(read_prompt("prompt", prompt, settings[id(own)]))
            except InvalidRequestError as error:
                raise of_entry(error, "prompt", index, len(listed)) from None
        loras = iter(resolve_adapters(self.adapters, lora_request, len(listed)))
        made = processor.process("prompt", read, self._request_ids, loras)

        def output_of(requests: list[Request], index: int) -> object:
            if index >= len(requests) or not requests[index].pooled:
                return None
            return make_output(kind, processor.finish(requests[index], params[id(given[index])]), [requests[index]])

        return self._run_pooled(made, len(listed), output_of, use_tqdm)

    @full_collections_deferred()  # The engine would run out of prompts during one.
    def _run_pooled(
        self, made: Iterator[Request], num_outputs: int, output_of: Callable[[list[Request], int], Any], use_tqdm: bool
    ) -> list[Any]:
        """Run a call's requests. `output_of` makes one output from those made so far, or None if it is unfinished."""
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        requests: list[Request] = []
        states: list[RequestState] = []
        outputs: list[Any] = [None] * num_outputs

        def make_early(index: int) -> None:  # while the engine runs the later prompts
            if index < num_outputs:
                outputs[index] = output_of(requests, index)

        def make_rest() -> list[Any]:
            return [output or output_of(requests, index) for index, output in enumerate(outputs)]

        try:
            while group := list(itertools.islice(made, max(FIRST_GROUP, len(requests)))):
                note_finished = functools.partial(_put_shifted, finished, len(requests))
                requests += group
                states += self._outputs.submit(group, note_finished)
            wait_for_all(states, finished, use_tqdm, on_finished=make_early)
            for index, state in enumerate(states):
                if not state.request.pooled:  # A vector has no finish reason that could tell of a failure.
                    raise EngineError(f"prompt {index}: {state.samples[0].stop_reason}")
        except BaseException as error:
            if states:  # after Ctrl-C the engine is idle again, and usable
                self._outputs.abort(requests)
            attach_outputs(error, {index: output for index, output in enumerate(make_rest()) if output}, num_outputs)
            raise
        return make_rest()


def _put_shifted(finished: queue.SimpleQueue[int], first: int, index: int) -> None:
    finished.put(first + index)
