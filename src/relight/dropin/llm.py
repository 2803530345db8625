"""`LLM`: the blocking API."""

import contextlib
import logging
import os
import queue
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.collector import full_collections_deferred
from relight.core.errors import InvalidRequestError, of_entry
from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind, SamplingParams
from relight.dropin.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from relight.dropin.calls import LoRARequests, attach_outputs, list_prompts, per_prompt, resolve_adapters, wait_for_all
from relight.dropin.llm_engine import LLMEngine
from relight.dropin.llm_pooling import PoolingLLM
from relight.front.inputs.processor import CheckedParams
from relight.front.inputs.prompts import ChatPrompt, Prompt
from relight.front.journal.calls import resume_call
from relight.front.journal.journal import Journal
from relight.front.outputs.state import RequestState
from relight.front.pooling.processor import require_use
from relight.front.request import Request
from relight.text.chat import Conversation, read_template
from relight.text.parts import asks_for_detail
from relight.text.template.traits import Message

logger = logging.getLogger(__name__)


class LLM(PoolingLLM):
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
        listed = list_prompts("prompts", prompts) if prompt_token_ids is None else _with_ids(prompts, prompt_token_ids)
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        states: list[RequestState] = []
        try:
            self._require_owner()
            with contextlib.ExitStack() as files:
                with full_collections_deferred():  # The engine would be idle during one.
                    requests = self._process(listed, sampling_params, priority, lora_request)
                    opened = None if journal is None else files.enter_context(_open_journal(journal))
                    if opened:
                        identity = self.identity.with_settings(seed=self.options.seed)
                        resume_call(opened, identity, listed, requests, self.engine_info.max_model_len)
                    states = self._outputs.submit(requests, finished.put)
                wait_for_all(states, finished, use_tqdm, opened)
                return _warn_of_failures([state.final_output() for state in states])
        except BaseException as error:
            if states:  # after Ctrl-C the engine is idle again, and usable
                self._outputs.abort(state.request for state in states)
            if not isinstance(error, InvalidRequestError):
                complete = {index: state.final_output() for index, state in enumerate(states) if state.is_complete}
                attach_outputs(error, complete, len(listed))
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
        loras = resolve_adapters(self.adapters, lora_request, len(conversations))
        templates = [template or self.chat_template_for(lora, has_tools=bool(tools)) for lora in loras]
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

    def _process(
        self,
        prompts: list[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: int | Sequence[int] | None,
        lora_request: LoRARequests,
    ) -> list[Request]:
        require_use(self.spec, "generate")
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = list(per_prompt("sampling_params", sampling_params, len(prompts)))
        priorities = per_prompt("priority", priority or 0, len(prompts))
        loras = resolve_adapters(self.adapters, lora_request, len(prompts))
        checked = self._check_params(params)
        truncate_to = [each.params.truncate_prompt_tokens for each in checked]
        requests = []
        with contextlib.closing(self.prompt_tokenizer.encode_all(prompts, truncate_to)) as tokenized:
            for index, own in enumerate(checked):
                try:
                    pending = self._inputs.process_tokenized(
                        next(tokenized), own, next(self._request_ids), priorities[index], loras[index]
                    )
                    requests.append(pending.result())
                except InvalidRequestError as error:
                    raise of_entry(error, "prompt", index, len(prompts)) from None
        return requests

    def _check_params(self, params: list[SamplingParams]) -> list[CheckedParams]:
        """Check each prompt's parameters. An object that several prompts share is checked once."""
        checked: dict[int, CheckedParams] = {}  # by the identity of the caller's object
        for index, own in enumerate(params):
            if id(own) not in checked:
                try:
                    checked[id(own)] = self._inputs.check_params(own)
                except InvalidRequestError as error:
                    raise of_entry(error, "prompt", index, len(params)) from None
                checked[id(own)].params.output_kind = RequestOutputKind.FINAL_ONLY
        return [checked[id(own)] for own in params]


def _open_journal(path: object) -> Journal:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        checks.refuse("journal", "the path of a file", path)
    return Journal(Path(path).expanduser())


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


def _with_ids(texts: object, token_ids: object) -> list[Any]:
    """Make prompts from vLLM's older arguments, in which the texts are only handed back."""
    ids = list_prompts("prompt_token_ids", token_ids)
    labels = per_prompt("prompts", None if texts is None else list_prompts("prompts", texts), len(ids))
    return [{"prompt": text, "prompt_token_ids": each} for text, each in zip(labels, ids, strict=True)]
