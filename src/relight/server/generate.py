"""`POST /generate`: the route of vLLM's first server, with what DistServe's adds to it."""

import time
from collections.abc import Iterator
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict

from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind
from relight.server.body import SamplesBody
from relight.server.encoding import Json
from relight.server.inputs import GenerationInputs
from relight.server.replies import NUL_DELIMITED
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()


class GenerateBody(SamplesBody):
    model_config = ConfigDict(extra="forbid")

    prompt: str
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: Literal[True] = True

    @classmethod
    def keeps_null(cls, name: str) -> bool:
        return name == "max_tokens"  # which then fills the context


def _inlined(schema: Json) -> Json:
    schema["properties"]["structured_outputs"] = schema.pop("$defs")["StructuredOutputs"]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


@router.post("/generate", openapi_extra=_inlined(GenerateBody.model_json_schema()))
async def generate(request: Request, served: Served) -> Response:
    body = GenerateBody.model_validate_json(await request.body())  # its clients need not say that it is JSON
    return await served.generate(body, translate)


def translate(body: GenerateBody, served: ServedModel) -> Translation:
    kind = RequestOutputKind.CUMULATIVE if body.stream else RequestOutputKind.FINAL_ONLY
    params = body.sampling_params({}, output_kind=kind)
    prompt = {"prompt": body.prompt} | body.prompt_settings()
    return Translation(served.new_id(), GenerationInputs([prompt], params, repeats_prompt=True), GenerateWriter())


class GenerateWriter:
    framing = NUL_DELIMITED

    def whole(self, outputs: list[RequestOutput]) -> Json:
        [output] = outputs
        reply: Json = {"text": (f"{output.prompt}{sample.text}" for sample in output.outputs)}
        if not output.finished:
            return reply
        if output.outputs[0].logprobs is not None:
            reply["logprobs"] = (iter(sample.logprobs or ()) for sample in output.outputs)
        if output.prompt_logprobs:
            reply["prompt_logprobs"] = iter(output.prompt_logprobs)
        return reply | _timings(output)

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        yield self.whole([output])

    def last_chunks(self) -> tuple[()]:
        return ()

    def keep_alive(self) -> tuple[()]:
        return ()

    def failure(self, body: Json) -> list[Json]:
        return [body]


def _timings(output: RequestOutput) -> Json:
    """List a request's events on the clock of `time.perf_counter`. With no hand-over, migration takes no time."""
    times, shift = output.metrics, time.perf_counter() - time.time()
    events = {"issued": times.arrival_time, "context_begin": times.first_scheduled_time}
    events["context_end"] = first = times.first_token_time
    events["migration_begin"] = times.hand_over_start_time or first
    events["migration_end"] = events["decoding_begin"] = times.hand_over_end_time or first
    events["decoding_end"] = times.finished_time
    return {
        "timestamps": [when + shift for when in times.token_times],
        "lifetime_events": [{"timestamp": when + shift, "event_type": name} for name, when in events.items() if when],
    }
