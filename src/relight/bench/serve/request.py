"""One request of a data set, and its body on the wire."""

from dataclasses import dataclass
from typing import Any

from relight.bench.client import Reply
from relight.bench.serve.options import ServeOptions
from relight.bench.workloads import WORKLOADS


@dataclass(frozen=True)
class Request:
    prompt: str | list[int]  # of a chat's later turn, only what it adds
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
    if options.random_turns > 1 and options.sends_ids:
        body["return_token_ids"] = True
    return body


def next_turn(earlier: dict[str, Any], reply: Reply, body: dict[str, Any]) -> dict[str, Any]:
    """Return `body` with its chat so far, which is the `earlier` body's prompt and its reply, before its own prompt."""
    if "messages" in body:
        answer = {"role": "assistant", "content": reply.text}
        return body | {"messages": [*earlier["messages"], answer, *body["messages"]]}
    output = reply.text if isinstance(body["prompt"], str) else reply.token_ids
    return body | {"prompt": earlier["prompt"] + output + body["prompt"]}
