"""Sends an OpenTelemetry trace of each finished request. Only a front that is asked for traces imports this.

Spans are made once a request has ended, from the times that it has anyway, so a step does no work for them. They hold
counts, times and parameters, and no text but the request's id and the cause of an engine's loss.
"""

import bisect
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from relight.core.errors import StartupError
from relight.core.version import VERSION
from relight.front.dispatch.stats import Outcome
from relight.front.request import Interruption, Request

MAX_ID_CHARS = 200


class Phase(NamedTuple):
    """A part of a request's life. The times are in seconds since the epoch."""

    name: str
    start: float
    end: float
    attributes: dict[str, Any] | None = None


class RequestTracer:
    """Has a provider of its own, so it leaves that of the user's program alone. The SDK reads the `OTEL_` variables.

    A thread of the SDK's sends the spans, and drops them if the collector does not keep up.
    """

    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        resource = Resource.create({SERVICE_NAME: "relight", SERVICE_VERSION: VERSION})
        resource = resource.merge(OTELResourceDetector().detect())  # `OTEL_SERVICE_NAME` wins.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("relight", VERSION)
        self._propagator = TraceContextTextMapPropagator()

    def trace(self, outcome: Outcome) -> None:
        request, times = outcome.request, outcome.request.metrics
        assert times.finished_time
        parent = self._propagator.extract(request.trace_headers)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=_ns(times.arrival_time))
        if span.is_recording():
            span.set_attributes(self._describe(outcome) | _latencies(request, times.finished_time))
            if request.has_failed:
                span.set_status(StatusCode.ERROR)  # The error's text may quote the request.
            context = set_span_in_context(span)
            for name, start, end, attributes in _phases(request, times.finished_time):
                self._tracer.start_span(name, context, attributes=attributes, start_time=_ns(start)).end(_ns(end))
        span.end(_ns(times.finished_time))

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()

    def _describe(self, outcome: Outcome) -> dict[str, Any]:
        """Return the attributes of a request's span. Those under `gen_ai` have vLLM's names."""
        request, params = outcome.request, outcome.request.params
        sampling = {"gen_ai.request.temperature": params.temperature, "gen_ai.request.top_p": params.top_p}
        return {
            "gen_ai.request.id": str(request.id)[:MAX_ID_CHARS].encode(errors="backslashreplace").decode(),
            "gen_ai.request.max_tokens": outcome.max_tokens,
            "gen_ai.request.n": params.n,
            **(sampling if outcome.max_tokens else {}),
            "gen_ai.response.model": self._model,
            "gen_ai.response.finish_reasons": sorted(set(outcome.finish_reasons)),
            "gen_ai.usage.prompt_tokens": len(request.prompt_ids),
            "gen_ai.usage.completion_tokens": sum(outcome.lengths),
            "gen_ai.usage.num_sequences": len(outcome.lengths),
            "relight.cached_tokens": request.num_cached_tokens,
            "relight.preemptions": request.num_preemptions,
            "relight.recoveries": len(request.interruptions),
        }


def _latencies(request: Request, end: float) -> dict[str, float]:
    times = request.metrics
    arrival, scheduled, first = times.arrival_time, times.first_scheduled_time, times.first_token_time
    bounds = {
        "e2e": (arrival, end),
        "time_in_queue": (arrival, scheduled),
        "time_to_first_token": (arrival, first),
        "time_in_model_prefill": (scheduled, first),
        "time_in_model_decode": (first, end),
        "time_in_model_inference": (scheduled, end),
    }
    return {f"gen_ai.latency.{name}": stop - start for name, (start, stop) in bounds.items() if start and stop}


def _phases(request: Request, end: float) -> Iterator[Phase]:
    """Yield the phases that a request has reached. The last of them lasts until its `end`."""
    times = request.metrics
    scheduled, first = times.first_scheduled_time, times.first_token_time
    yield Phase("queue", times.arrival_time, scheduled or end)
    if scheduled:
        yield Phase("prefill", scheduled, first or end)
    if first:
        yield Phase("decode", first, end)
    if times.hand_over_start_time and times.hand_over_end_time:
        yield Phase("hand_over", times.hand_over_start_time, times.hand_over_end_time)
    for interruption in request.interruptions:
        about = {"relight.cause": interruption.cause, "relight.replica": interruption.replica}
        yield Phase("recovery", interruption.began, _end_of(interruption, request) or end, about)


def _end_of(interruption: Interruption, request: Request) -> float | None:
    """Return when a request went on: with its next token if its output had begun, and otherwise on another engine."""
    token_times, resumed = request.metrics.token_times, interruption.resumed
    num_before = bisect.bisect(token_times, resumed) if resumed else 0
    return token_times[num_before] if 0 < num_before < len(token_times) else resumed


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)


def _exporter(endpoint: str) -> SpanExporter:
    """Make the exporter for the protocol that OpenTelemetry's variables name. As in vLLM, the default is gRPC."""
    protocol = _setting("PROTOCOL", "grpc")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        has_address = bool(url.hostname) and url.port != 0
    except ValueError:
        has_address = False
    if not has_address:
        raise StartupError("otlp_traces_endpoint must be a collector's address, such as http://localhost:4317")
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if url.scheme not in ("http", "https"):
            raise StartupError("over HTTP, otlp_traces_endpoint must be a URL, such as http://localhost:4318/v1/traces")
        return over_http.OTLPSpanExporter(endpoint)
    if protocol != "grpc":
        raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, got {protocol!r}")
    if url.path.strip("/"):
        raise StartupError(
            "otlp_traces_endpoint has a path, which gRPC does not take; "
            "to send over HTTP, set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"
        )
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    is_plain = url.scheme not in ("https", "grpcs") and _setting("INSECURE", "true").lower() == "true"
    return over_grpc.OTLPSpanExporter(endpoint, insecure=is_plain)


def _setting(name: str, default: str) -> str:
    own, general = (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "").strip() for kind in ("TRACES_", ""))
    return own or general or default
