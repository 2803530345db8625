"""Runs the serving benchmark. The keywords of both functions are the fields of `ServeOptions`."""

import asyncio
import functools
import logging
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from relight.bench.acceptance import acceptance, read_counts
from relight.bench.api_key import ApiKey
from relight.bench.client import ReplyError, chunks, connect, fetch_metrics, first_model
from relight.bench.serve.arrivals import chat_arrival_times
from relight.bench.serve.load import Schedule, apply_load, enough_senders
from relight.bench.serve.messages import Target
from relight.bench.serve.metrics import Result, summarize
from relight.bench.serve.options import ServeOptions, check_positive
from relight.bench.serve.recorded import custom_runs, sharegpt_runs
from relight.bench.serve.request import Request, make_body
from relight.bench.serve.synthetic import random_runs, workload_runs
from relight.core.errors import StartupError
from relight.core.options import EngineOptions
from relight.front.checkpoint.hub import tokenizer_folder
from relight.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def measure(request_rate: float = math.inf, **keywords: Any) -> Result:
    """One measurement, as in `measure(8, port=8000, num_prompts=200, goodput=["ttft:250"])`."""
    [result] = sweep([request_rate], **keywords)
    return result


def sweep(request_rates: Sequence[float], **keywords: Any) -> Iterator[Result]:
    """A measurement at each rate in turn, each with new prompts."""
    options = ServeOptions.from_keywords(keywords)
    for rate in request_rates:
        check_positive("request_rate", rate)
    if options.burstiness != 1 and all(rate == math.inf for rate in request_rates):
        logger.warning("--burstiness has no effect without --request-rate: all requests are sent at once")
    api_key = ApiKey(options.url)
    model_name, model_id = api_key.call(lambda key: asyncio.run(_model_names(options, key)))
    tokenizer_id = None if options.skip_tokenizer_init or options.workload else options.tokenizer or model_id
    tokenizer = load_tokenizer(tokenizer_id, options) if tokenizer_id else None

    for number, (rate, requests) in enumerate(zip(request_rates, request_runs(options, tokenizer), strict=False)):
        if number == 0:
            trial = make_body(_trial(requests[0]), options, model_name, uuid.uuid4().hex)
            api_key.call(functools.partial(_try_one, options, trial))
        target = Target(options.url, api_key.in_use, options.timeout)
        salt = uuid.uuid4().hex
        bodies = [make_body(request, options, model_name, salt) for request in requests]
        arrivals = chat_arrival_times(len(bodies), options.random_turns, rate, options.burstiness, options.seed)
        schedule = Schedule(arrivals, options.random_turns, options.think_time)
        concurrency = min(options.max_concurrency or len(arrivals), len(arrivals))
        processes = min(options.processes or enough_senders(concurrency), concurrency)
        logger.info("sending %d requests at rate %g, with --processes %d", len(bodies), rate, processes)
        before = asyncio.run(_draft_counts(options, target))
        trace = asyncio.run(apply_load(target, bodies, schedule, concurrency, processes))
        after = asyncio.run(_draft_counts(options, target)) if before else {}
        result: Result = {
            "date": time.strftime("%Y%m%d-%H%M%S"),
            "backend": options.backend,
            "model_id": model_id,
            "tokenizer_id": tokenizer_id,
            "num_prompts": len(bodies),
            "request_rate": _for_json(rate),
            "burstiness": _for_json(options.burstiness),
            "max_concurrency": options.max_concurrency,
            "processes": processes,
        } | summarize(requests, trace, options, tokenizer)
        result |= acceptance(before, after)
        for warning in result["warnings"]:
            logger.warning("%s", warning)
        yield result


async def _model_names(options: ServeOptions, api_key: str | None) -> tuple[str, str]:
    """The name for requests, and the model's hub id or folder."""
    if options.model:
        return options.served_model_name or options.model, options.model
    async with connect(None, options.timeout, api_key) as session:
        card = await first_model(session, f"{options.server_url}/v1/models")
    return options.served_model_name or card.id, card.root or card.id


async def _draft_counts(options: ServeOptions, target: Target) -> dict[str, int]:
    async with connect(None, target.timeout, target.api_key) as session:
        return read_counts(await fetch_metrics(session, f"{options.server_url}/metrics"))


def load_tokenizer(name: str, options: ServeOptions) -> Tokenizer:
    settings = EngineOptions("", tokenizer=name, trust_remote_code=options.trust_remote_code)
    try:
        folder = tokenizer_folder(settings, Path())
    except StartupError:
        raise StartupError(
            f"cannot find the tokenizer {name!r}, as a folder or on the hub (a gated one needs HF_TOKEN); "
            "name one with --tokenizer, or send token ids with --skip-tokenizer-init"
        ) from None
    return Tokenizer(folder, options.trust_remote_code)


def request_runs(options: ServeOptions, tokenizer: Tokenizer | None) -> Iterator[list[Request]]:
    """The requests of each run, without end."""
    if options.workload:
        return workload_runs(options.workload, options)
    if not options.dataset_path:
        return random_runs(options, tokenizer)
    if options.dataset_name == "sharegpt" and tokenizer:
        return sharegpt_runs(options.dataset_path, options, tokenizer)
    return custom_runs(options.dataset_path, options, tokenizer)


def _trial(request: Request) -> Request:
    """A short request of the same kind. Being backwards, it leaves nothing in the cache for the real one."""
    return Request(request.prompt[::-1][:32], 2)


def _try_one(options: ServeOptions, body: dict[str, Any], api_key: str | None) -> None:
    async def read_reply() -> None:
        async with connect(None, options.timeout, api_key) as session:
            async for _ in chunks(session, options.url, body):
                pass

    try:
        asyncio.run(read_reply())
    except ReplyError as error:
        raise type(error)(f"a trial request to {options.url} failed: {error}") from None


def _for_json(number: float) -> float | str:
    return "inf" if number == math.inf else float(number)
