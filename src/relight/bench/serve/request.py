"""One request of a data set, and its body on the wire."""

from dataclasses import dataclass
from typing import Any

from relight.bench.serve.options import ServeOptions
from relight.bench.workloads import WORKLOADS


@dataclass(frozen=True)
class Request:
    prompt: str | list[int]
    max_tokens: int


def make_body(request: Request, options: ServeOptions, model_name: str, salt: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model_name, "stream_options": {"include_usage": True}}
    if options.chat:
        body["messages"] = [{"role": "user", "content": [{"type": "text", "text": request.prompt}]}]
        body["max_completion_tokens"] = request.max_tokens
    else:
        body |= {"prompt": request.prompt, "max_tokens": request.max_tokens, "repetition_penalty": 1.0}
    if options.ignore_eos or options.dataset_name == "random":
        body["ignore_eos"] = True
    if options.workload:
        # The model's generation config must not add cut-offs that the offline benchmark does not pay for.
        body |= {"temperature": WORKLOADS[options.workload].temperature, "top_p": 1.0, "top_k": -1}
    if options.temperature is not None:
        body["temperature"] = options.temperature
    if options.cache_salt:
        body["cache_salt"] = salt
    return body
