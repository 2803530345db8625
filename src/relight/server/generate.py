"""`POST /generate`: the route of vLLM's first server, with what DistServe's adds to it."""

import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict

from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind
from relight.server.body import SamplesBody
from relight.server.errors import respelled
from relight.server.replies import NUL_DELIMITED, Generation, Json
from relight.server.served import Served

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
    kind = RequestOutputKind.CUMULATIVE if body.stream else RequestOutputKind.FINAL_ONLY
    with respelled(body.names()):
        params = body.sampling_params({}, output_kind=kind)
    prompt: Any = {"prompt": body.prompt} | body.prompt_settings()
    submission = served.submit([prompt], params, uuid.uuid4().hex, body.priority, body.names(), repeats_prompt=True)
    return Generation(submission, GenerateWriter(), streamed=body.stream)


class GenerateWriter:
    framing = NUL_DELIMITED

    def whole(self, outputs: list[RequestOutput]) -> Json:
        [output] = outputs
        reply: Json = {"text": [f"{output.prompt}{sample.text}" for sample in output.outputs]}
        if not output.finished:
            return reply
        logprobs = [sample.logprobs for sample in output.outputs if sample.logprobs is not None]
        scores = {"logprobs": logprobs, "prompt_logprobs": output.prompt_logprobs}
        return reply | _timings(output) | {name: each for name, each in scores.items() if each}

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        yield self.whole([output])

    def last_chunks(self) -> tuple[()]:
        return ()

    def failure(self, body: Json) -> Json:
        return body


def _timings(output: RequestOutput) -> Json:
    """On the clock of `time.perf_counter`. Where nothing was handed over, the migration takes no time."""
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
