"""`POST /v1/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Header, Response

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
from relight.core.params import DEFAULT_MAX_TOKENS, MAX_SAMPLES
from relight.server.openai.body import GenerationBody
from relight.server.openai.envelope import Envelope, floored, prompt_logprobs
from relight.server.openai.models import Served
from relight.server.replies import Generation, Json
from relight.text.tokenizer import Tokenizer

router = APIRouter()

MAX_PROMPTS = 1024


class CompletionBody(GenerationBody):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | {"suffix": ("",), "prompt_embeds": ()}

    prompt: str | list[Any]
    max_tokens: int = DEFAULT_MAX_TOKENS
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        listed = [self.prompt] if single else checks.items("prompt", self.prompt, MAX_PROMPTS)
        if len(listed) * self.n > MAX_SAMPLES:
            raise InvalidRequestError(f"n times the number of prompts may be at most {MAX_SAMPLES}", "n")
        settings = self.prompt_settings()
        return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} | settings for each in listed]


@router.post("/v1/completions")
async def complete(
    body: CompletionBody, served: Served, x_request_id: Annotated[str | None, Header()] = None
) -> Response:
    envelope = Envelope(body, served.name_for(body.model), x_request_id, "cmpl", ("text_completion",) * 2)
    scored = body.prompt_logprobs
    if body.echo and scored is None:
        # A request that generates nothing has to score its prompt.
        scored = 0 if body.logprobs is None and body.max_tokens == 0 else body.logprobs
    if body.max_tokens == 0 and not body.echo:
        raise InvalidRequestError("max_tokens may be 0 only with echo", "max_tokens")
    defaults = served.llm.generation_config.sampling
    params = body.sampling_params(defaults, max_tokens=body.max_tokens, prompt_logprobs=scored)
    submission = served.submit(body.prompts(), params, envelope.id, body.priority)
    return Generation(submission, CompletionWriter(body, envelope, served.llm.tokenizer), streamed=body.stream)


class CompletionWriter:
    def __init__(self, body: CompletionBody, envelope: Envelope, tokenizer: Tokenizer | None) -> None:
        self._body = body
        self._envelope = envelope
        self._tokenizer = tokenizer
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the length of its `tokens` so far

    def whole(self, outputs: list[RequestOutput]) -> Json:
        choices = []
        for index, output in enumerate(outputs):
            self._envelope.count(index, output)
            scores = {"prompt_logprobs": prompt_logprobs(self._body, output)}
            choices += [self._choice(index, output, sample) | scores for sample in output.outputs]
        return self._envelope.whole(choices)

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        self._envelope.count(index, output)
        for sample in output.outputs:
            yield self._envelope.chunk(index, sample.index, self._choice(index, output, sample))

    def last_chunks(self) -> Iterator[Json]:
        return self._envelope.last_chunks()

    def _choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        number = index * self._body.n + sample.index
        text, tokens, entries = sample.text, sample.token_ids, [*(sample.logprobs or ())]
        if self._body.echo and number not in self._offsets:
            prompt = output.prompt_token_ids
            text = (output.prompt or (self._tokenizer.decode(prompt) if self._tokenizer else "")) + text
            tokens, entries = prompt + tokens, [*(each or {} for each in output.prompt_logprobs or ()), *entries]
        self._offsets.setdefault(number, 0)
        return {
            "index": number,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(number, tokens, entries),
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }

    def _logprobs(self, number: int, tokens: list[int], entries: list[dict[int, Logprob]]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entry in zip(tokens, entries, strict=True):
            top: dict[str, float] = {}
            for other, found in entry.items():  # of two tokens with the same text, the likelier stays
                name = self._name(other)
                top[name] = floored(max(found.logprob, top.get(name, found.logprob)))
            lists["tokens"].append(self._name(token))
            lists["token_logprobs"].append(floored(entry[token].logprob) if entry else None)
            lists["top_logprobs"].append(top or None)
            lists["text_offset"].append(self._offsets[number])
            self._offsets[number] += len(lists["tokens"][-1])
        return lists

    def _name(self, token: int) -> str:
        return self._tokenizer.token_text(token) if self._tokenizer else f"token_id:{token}"
