"""`POST /v1/completions`."""

from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response

from relight.core.errors import InvalidRequestError
from relight.core.outputs import CompletionOutput, RequestOutput
from relight.core.params import SamplingParams
from relight.front.outputs.sample_text import make_detokenizer
from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.inputs import GenerationInputs
from relight.server.openai.completion_logprobs import ChoiceLogprobs, prompt_offsets
from relight.server.openai.completions_body import CompletionBody
from relight.server.openai.envelope import Envelope
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()


@router.post("/v1/completions")
async def complete(body: CompletionBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: CompletionBody, served: ServedModel) -> Translation:
    served.name_for(body.model)
    scored = body.prompt_logprobs
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):  # one that generates nothing has to score
        if body.use_beam_search:
            raise InvalidRequestError("echo cannot score the prompt with use_beam_search", "echo")
        wanted = body.logprobs or 0, scored or 0
        scored = min(wanted) if min(wanted) < 0 else max(wanted)
    if body.max_tokens == 0 and not body.echo:
        raise InvalidRequestError("max_tokens may be 0 only with echo", "max_tokens")
    defaults = served.llm.generation_config.sampling
    params = body.sampling_params(defaults, max_tokens=body.max_tokens, prompt_logprobs=scored)
    writer = CompletionWriter(body, served, params)
    repeats_prompt = body.echo or body.return_token_ids or scored is not None
    inputs = GenerationInputs(body.prompts(), params, repeats_prompt)
    return Translation(writer.id, inputs, writer, note_prompts=writer.note_prompts)


class CompletionWriter(Envelope):
    PREFIX, KINDS = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, served: ServedModel, params: SamplingParams) -> None:
        super().__init__(body, served)
        self._completion = body
        self._params = params
        self._tokenizer = served.llm.tokenizer
        self._begun: dict[int, ChoiceLogprobs | None] = {}  # by the number of each choice that has had a chunk
        self._echoes: list[tuple[str, Sequence[int]]] = []  # each prompt's text, and its tokens' offsets in it

    def note_prompts(self, requests: list[Request]) -> None:
        """Work out what `echo` returns of each prompt. It takes long for a long one, so call it in a thread."""
        for request in requests if self._completion.echo else ():
            tokens, tokenizer = request.prompt_ids, self._tokenizer
            text = request.prompt or (tokenizer.decode(tokens) if tokenizer else "")
            offsets = () if self._completion.logprobs is None else prompt_offsets(tokenizer, text, tokens)
            self._echoes.append((text, offsets))

    def whole(self, outputs: list[RequestOutput]) -> Json:
        for index, output in enumerate(outputs):
            self.count(index, output)
        return self.wrap(
            self._choice(index, output, sample) for index, output in enumerate(outputs) for sample in output.outputs
        )

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        self.count(index, output)
        for sample in output.outputs:
            yield self.chunk(index, sample.index, self._choice(index, output, sample))

    def _choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        body, number = self._completion, index * self._completion.n + sample.index
        choice = self.choice(number, sample)
        choice["text"] = sample.text
        if number not in self._begun:
            choice |= self.about_prompt(output)
            self._begun[number] = None if body.logprobs is None else self._follow_logprobs(output)
            if body.echo:
                text, offsets = self._echoes[index]
                choice["text"] = text + sample.text
                if logprobs := self._begun[number]:
                    logprobs.add_prompt(text, output.prompt_token_ids, output.prompt_logprobs or [], offsets)
        if logprobs := self._begun[number]:
            choice["logprobs"] = logprobs.take(sample)
        return choice

    def _follow_logprobs(self, output: RequestOutput) -> ChoiceLogprobs:
        if self._tokenizer is None:
            return ChoiceLogprobs(self.token_name, None)
        grammar = self._params.structured_outputs is not None
        detokenizer = make_detokenizer(self._tokenizer, self._params, output.prompt_token_ids, grammar=grammar)
        return ChoiceLogprobs(self.token_name, detokenizer)
