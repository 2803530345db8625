"""`LLM`: the blocking API."""

import contextlib
import itertools
import logging
import os
import queue
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from relight.core import checks
from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.lora import LoRARequest
from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind, SamplingParams
from relight.dropin.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from relight.dropin.llm_engine import LLMEngine
from relight.dropin.progress import ProgressBar
from relight.front.adapters.registry import LoadedAdapter
from relight.front.inputs.processor import CheckedParams
from relight.front.inputs.prompts import ChatPrompt, Prompt
from relight.front.journal.calls import resume_call
from relight.front.journal.journal import Journal
from relight.front.outputs.state import RequestState
from relight.front.request import Request
from relight.text.chat import Conversation, read_template
from relight.text.parts import asks_for_detail
from relight.text.template.traits import Message

logger = logging.getLogger(__name__)

T = TypeVar("T")
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or for each

SIGNAL_LATENCY = 0.1  # seconds


class LLM(LLMEngine):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._request_numbers = itertools.count()

    @property
    def llm_engine(self) -> LLMEngine:
        return self

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. If any prompt is refused, none runs.

        Whatever ends the call early, be it an `EngineError` or Ctrl-C, has the finished outputs as `outputs`, and the
        indices of the other prompts as `unfinished`. With `journal`, that file keeps the work as it is done, and the
        same call goes on from there in a later run.
        """
        listed = _listed("prompts", prompts) if prompt_token_ids is None else _with_ids(prompts, prompt_token_ids)
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        states: list[RequestState] = []
        try:
            self._require_owner()
            requests = self._process(listed, sampling_params, priority, lora_request)
            with contextlib.nullcontext() if journal is None else _open_journal(journal) as opened:
                if opened:
                    identity = self.identity.with_settings(seed=self.options.seed)
                    resume_call(opened, identity, listed, requests, self.engine_info.max_model_len)
                states = self._outputs.submit(requests, finished.put)
                return self._wait(states, finished, use_tqdm, opened)
        except BaseException as error:
            if states:  # after Ctrl-C the engine is idle again, and usable
                self._outputs.abort(state.request for state in states)
            if not isinstance(error, InvalidRequestError):
                _attach_outputs(error, states, len(listed))
            raise

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list."""
        listed = checks.items("messages", messages)
        conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
        if any(map(asks_for_detail, conversations)):
            logger.warning("an image's detail has no effect; mm_processor_kwargs sets the size of every image")
        template = chat_template and read_template(chat_template)
        templates = [template or self.chat_template_for(lora) for lora in self._resolve(lora_request, conversations)]
        settings = add_generation_prompt, continue_final_message, tools
        prompts = [
            ChatPrompt(conversation=Conversation(each, *settings, own, chat_template_kwargs))
            for each, own in zip(conversations, templates, strict=True)
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request, journal=journal)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        try:
            outputs = self.generate(prompts, params.as_sampling_params(), use_tqdm=use_tqdm, lora_request=lora_request)
        except BaseException as error:
            if finished := vars(error).get("outputs"):
                vars(error)["outputs"] = [BeamSearchOutput(self._beams(output)) for output in finished]
            raise
        return [BeamSearchOutput(self._beams(output)) for output in outputs]

    def _beams(self, output: RequestOutput) -> list[BeamSearchSequence]:
        ids = output.prompt_token_ids
        prompt = output.prompt or (self.tokenizer.decode(ids) if self.tokenizer else "")
        return [
            BeamSearchSequence(
                tokens=ids + beam.token_ids,
                logprobs=list(beam.logprobs or ()),
                cum_logprob=beam.cumulative_logprob,
                text=prompt + beam.text,
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
            )
            for beam in output.outputs
        ]

    def _resolve(self, lora_request: LoRARequests, prompts: Sequence[object]) -> list[LoadedAdapter | None]:
        """Return each prompt's adapter. One that is to be read again is read once for all of them."""
        requests = _per_prompt("lora_request", lora_request, len(prompts))
        resolved = {key: self.adapters.resolve(each) for key, each in {id(each): each for each in requests}.items()}
        return [resolved[id(each)] for each in requests]

    def _process(
        self,
        prompts: list[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: int | Sequence[int] | None,
        lora_request: LoRARequests,
    ) -> list[Request]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = list(_per_prompt("sampling_params", sampling_params, len(prompts)))
        priorities = _per_prompt("priority", priority or 0, len(prompts))
        loras = self._resolve(lora_request, prompts)
        checked: dict[int, CheckedParams] = {}  # by the identity of the caller's object
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            try:
                if id(own) not in checked:
                    checked[id(own)] = self._inputs.check_params(own)
                    checked[id(own)].params.output_kind = RequestOutputKind.FINAL_ONLY
                name = str(next(self._request_numbers))
                pending = self._inputs.process(prompt, checked[id(own)], name, priorities[index], loras[index])
                requests.append(pending.result())
            except InvalidRequestError as error:
                where = f"prompt {index}: " if len(prompts) > 1 else ""
                raise InvalidRequestError(f"{where}{error}", error.param, error.code) from None
        return requests

    def _wait(
        self, states: list[RequestState], finished: queue.SimpleQueue[int], shown: bool, journal: Journal | None
    ) -> list[RequestOutput]:
        with ProgressBar(states, shown) as bar:
            num_left = len(states)
            while num_left:
                if journal and journal.failure:
                    journal.save_trails().result()  # raises, unless the trouble has passed
                # Python sees a signal that comes just before a wait only when the wait ends.
                with contextlib.suppress(queue.Empty):
                    finished.get(timeout=SIGNAL_LATENCY)
                    num_left -= 1
                    bar.advance()
        if journal:
            journal.save_trails().result()
        for state in states:
            if state.request.found_no_engine:
                raise EngineUnavailableError(state.request.found_no_engine)
        return _warn_of_failures([state.final_output() for state in states])


def _open_journal(path: object) -> Journal:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        checks.refuse("journal", "the path of a file", path)
    return Journal(Path(path).expanduser())


def _attach_outputs(error: BaseException, states: list[RequestState], num_prompts: int) -> None:
    """Put a call's finished outputs, and the indices of its other prompts, on the exception that ends it."""
    outputs = {index: state.final_output() for index, state in enumerate(states) if state.is_complete}
    unfinished = [index for index in range(num_prompts) if index not in outputs]
    vars(error).update(outputs=list(outputs.values()), unfinished=unfinished)
    if outputs:
        error.add_note(f"{len(outputs)} of {num_prompts} outputs are finished, and are this exception's `outputs`")


def _warn_of_failures(outputs: list[RequestOutput]) -> list[RequestOutput]:
    """Log that some prompts failed alone, since a script that reads only the text would never learn of it."""
    failed = [
        (index, sample.stop_reason)
        for index, output in enumerate(outputs)
        for sample in output.outputs
        if sample.finish_reason == "error"
    ]
    if failed:
        message = '%d samples have the finish reason "error", and are incomplete; the first is of prompt %d: %s'
        logger.warning(message, len(failed), *failed[0])
    return outputs


def _listed(name: str, prompts: object) -> list[Any]:
    listed = [prompts] if isinstance(prompts, str | Mapping) else checks.items(name, prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed  # one prompt, as token ids


def _with_ids(texts: object, token_ids: object) -> list[Any]:
    """Make prompts from vLLM's older arguments, in which the texts are only handed back."""
    ids = _listed("prompt_token_ids", token_ids)
    labels = _per_prompt("prompts", None if texts is None else _listed("prompts", texts), len(ids))
    return [{"prompt": text, "prompt_token_ids": each} for text, each in zip(labels, ids, strict=True)]


def _per_prompt(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value
