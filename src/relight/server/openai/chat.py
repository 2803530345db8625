"""`POST /v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Header, Response

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
from relight.server.openai.body import GenerationBody
from relight.server.openai.envelope import Envelope, floored, prompt_logprobs
from relight.server.openai.models import Served
from relight.server.replies import Generation, Json
from relight.text.chat import Conversation
from relight.text.tokenizer import Tokenizer

router = APIRouter()


class ChatBody(GenerationBody):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | {
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "functions": ([],),
        "modalities": (["text"],),
    }

    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Any = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    reasoning_effort: str | None = None

    def prompt(self) -> Any:
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise InvalidRequestError(
                'tool calls are not supported; with tool_choice "none" the tools are shown to the model', "tool_choice"
            )
        variables = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        conversation = Conversation(
            self.messages,
            self.add_generation_prompt,
            self.continue_final_message,
            self.tools or None,
            template_kwargs=variables | self.chat_template_kwargs,
        )
        return {"conversation": conversation} | self.prompt_settings()

    def output_limit(self) -> int | None:
        for name in "max_completion_tokens", "max_tokens":
            if (limit := getattr(self, name)) is not None:
                return checks.integer(name, limit, 1)
        return None

    def alternatives(self, most: int) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        bounds = (-1,) if most < 0 else (0, most)
        return checks.integer("top_logprobs", self.top_logprobs, *bounds) if self.logprobs else None


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, served: Served, x_request_id: Annotated[str | None, Header()] = None) -> Response:
    kinds = "chat.completion", "chat.completion.chunk"
    envelope = Envelope(body, served.name_for(body.model), x_request_id, "chatcmpl", kinds)
    llm, config = served.llm, served.llm.generation_config
    if llm.tokenizer is None:
        raise InvalidRequestError("chat needs a tokenizer, and --skip-tokenizer-init loaded none", "messages")
    params = body.sampling_params(
        config.sampling,
        max_tokens=body.output_limit() or config.max_tokens,
        logprobs=body.alternatives(llm.options.max_logprobs),
    )
    submission = served.submit([body.prompt()], params, envelope.id, body.priority)
    return Generation(submission, ChatWriter(body, envelope, llm.tokenizer), streamed=body.stream)


class ChatWriter:
    def __init__(self, body: ChatBody, envelope: Envelope, tokenizer: Tokenizer) -> None:
        self._body = body
        self._envelope = envelope
        self._tokenizer = tokenizer
        self._opened = False

    def whole(self, outputs: list[RequestOutput]) -> Json:
        [output] = outputs
        self._envelope.count(0, output)
        choices = [
            self._choice(sample) | {"message": {"role": "assistant", "content": sample.text}}
            for sample in output.outputs
        ]
        return self._envelope.whole(choices) | {"prompt_logprobs": prompt_logprobs(self._body, output)}

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        self._envelope.count(index, output)
        if not self._opened:  # clients need every choice to begin, in order, and to get its role just once
            self._opened = True
            for number in range(self._body.n):
                opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
                yield self._envelope.chunk(index, number, {"index": number} | opening)
        for sample in output.outputs:
            yield self._envelope.chunk(index, sample.index, self._choice(sample) | {"delta": {"content": sample.text}})

    def last_chunks(self) -> Iterator[Json]:
        return self._envelope.last_chunks()

    def _choice(self, sample: CompletionOutput) -> Json:
        logprobs = None
        if sample.logprobs is not None:
            logprobs = {"content": [self._position(entries) for entries in sample.logprobs]}
        return {
            "index": sample.index,
            "logprobs": logprobs,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }

    def _position(self, entries: dict[int, Logprob]) -> Json:
        described = [
            {"token": e.decoded_token, "logprob": floored(e.logprob), "bytes": list(self._tokenizer.token_bytes(other))}
            for other, e in entries.items()
        ]
        count = self._body.top_logprobs
        return described[0] | {"top_logprobs": described if count < 0 else described[:count]}
