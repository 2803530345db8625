"""`GET /metrics`, under vLLM's present and former names, and Relight's own."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from functools import partial

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from relight.core import logs
from relight.core.errors import StartupError
from relight.dropin.names import METRIC_ALIASES, SLEEP_STATES, ZERO_GAUGES
from relight.server import process_metrics
from relight.server.http_metrics import HttpMetrics
from relight.server.served import Served, ServedModel

logger = logging.getLogger(__name__)

router = APIRouter()

Family = type[GaugeMetricFamily] | type[CounterMetricFamily]


@router.get("/metrics")
async def metrics(request: Request, served: Served) -> Response:
    scrape = Scrape(served, request.app.state.http_metrics)
    return Response(generate_latest(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@contextlib.contextmanager
def serving_metrics(served: ServedModel) -> Iterator[None]:
    """Serve the metrics alone, from a thread, for a command that has no server."""
    host, port = served.options.host, served.options.port
    registry = CollectorRegistry()
    registry.register(LiveMetrics(served))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot serve the metrics on {host} port {port}: {error}") from None
    with server:
        logger.info("the metrics are on %s port %d", host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()


class LiveMetrics(Collector):
    def __init__(self, served: ServedModel) -> None:
        self._served = served

    def collect(self) -> Iterator[Metric]:
        return Scrape(self._served).collect()


class Scrape(Collector):
    """The metrics at one moment."""

    def __init__(self, served: ServedModel, http: HttpMetrics | None = None) -> None:
        self._llm, self._limiter, self._http = served.llm, served.limiter, http
        self._stats, self._status = served.llm.stats()
        self._labels = {"model_name": served.names[0], "engine": "0"}

    def collect(self) -> Iterator[Metric]:
        for kind, values in (GaugeMetricFamily, self._gauges()), (CounterMetricFamily, self._counters()):
            for present, (value, meaning) in values.items():
                for name in _spellings(present):
                    family = kind(name, meaning, labels=list(self._labels))
                    family.add_metric(list(self._labels.values()), value)
                    yield family
        for histogram in self._stats.histograms.values():
            yield from (self._labelled(histogram, name) for name in _spellings(histogram.name))
        yield from self._gauges_by_label()
        yield from self._counters_by_label()
        yield self._refusals()
        yield self._cache_config()
        if self._llm.options.enable_lora:
            yield self._adapters_in_use()
        yield from process_metrics.of_children(self._status["processes"], self._labels)
        yield from process_metrics.of_the_front()
        if self._http:
            yield from self._http.collect()

    def _gauges(self) -> dict[str, tuple[float, str]]:
        status, kv, counts = self._status, self._status["kv"], self._stats.counts
        standbys = {child["replica"] for child in status["processes"] if child["role"] == "standby" and child["ready"]}
        hit_rate = counts["prefix_cache_hits"] / max(counts["prompt_tokens"], 1)
        return {
            "vllm:num_requests_running": (status["running"], "Sequences in the batch."),
            "vllm:num_requests_waiting": (status["waiting"], "Sequences not in the batch, preempted ones too."),
            **{name: (0, meaning) for name, meaning in ZERO_GAUGES.items()},
            "vllm:kv_cache_usage_perc": (
                kv["held_tokens"] / max(kv["total_tokens"], 1),
                "Share of the cache that is held.",
            ),
            "vllm:cpu_cache_usage_perc": (
                kv["host_tokens"] / max(self._llm.engine_info.host_tokens, 1),
                "Share of the swap space that is filled.",
            ),
            "vllm:gpu_prefix_cache_hit_rate": (hit_rate, "Share of all prompt tokens that were found in the cache."),
            "relight:ready": (status["ready"], "1 while an engine is serving."),
            "relight:replicas_ready": (sum(each["ready"] for each in status["replicas"]), "Replicas that are serving."),
            "relight:standbys_ready": (len(standbys), "Engines that could take over at once."),
            "relight:last_recovery_seconds": (
                (status["last_recovery"] or {}).get("seconds", 0),
                "How long the last recovery took.",
            ),
            "relight:kv_held_tokens": (kv["held_tokens"], "Tokens that requests hold on the device."),
            "relight:kv_host_tokens": (kv["host_tokens"], "Tokens in the host tier."),
        }

    def _counters(self) -> dict[str, tuple[float, str]]:
        status, counts = self._status, self._stats.counts
        return {
            "vllm:prompt_tokens": (counts["prompt_tokens"], "Prompt tokens, cached ones too."),
            "vllm:prompt_tokens_cached": (counts["prefix_cache_hits"], "Prompt tokens found in the cache."),
            "vllm:generation_tokens": (counts["generation_tokens"], "Tokens generated."),
            "vllm:num_preemptions": (status["preemptions"], "Sequences sent back to wait."),
            "vllm:prefix_cache_queries": (counts["prompt_tokens"], "Prompt tokens looked up in the cache."),
            "vllm:prefix_cache_hits": (counts["prefix_cache_hits"], "Prompt tokens found in the cache."),
            "vllm:external_prefix_cache_queries": (counts["tokens_to_pull"], "Tokens asked of a prefill engine."),
            "vllm:external_prefix_cache_hits": (counts["pulled_tokens"], "Tokens that came from a prefill engine."),
            "vllm:mm_cache_queries": (counts["mm_cache_queries"], "Pictures looked up among the preprocessed ones."),
            "vllm:mm_cache_hits": (counts["mm_cache_hits"], "Pictures found among the preprocessed ones."),
            "vllm:spec_decode_num_drafts": (counts["drafts"], "Drafts verified; each is one sequence's in one step."),
            "vllm:spec_decode_num_draft_tokens": (counts["draft_tokens"], "Tokens drafted."),
            "vllm:spec_decode_num_accepted_tokens": (counts["accepted_tokens"], "Drafted tokens that were kept."),
            "relight:restarts": (status["restarts"], "Engines lost."),
            "relight:recomputed_tokens": (status["recomputed_tokens"], "Tokens computed again for running requests."),
            "relight:retried_steps": (status["retried_steps"], "Steps that ran out of memory, and were tried smaller."),
            "relight:quarantined_requests": (status["quarantined"], "Requests that failed for crashing engines."),
            "relight:kv_restored_tokens": (status["restored_tokens"], "Tokens that came back from the host tier."),
            "relight:hand_overs": (counts["pulls"], "Copies of KV from a prefill engine that arrived."),
            "relight:hand_over_tokens": (counts["pulled_tokens"], "Tokens in the copies of KV that arrived."),
            "relight:failed_hand_overs": (counts["failed_pulls"], "Copies of KV that failed, and were recomputed."),
            "relight:dropped_log_lines": (logs.num_dropped_lines(), "Log lines that standard error did not take."),
        }

    def _gauges_by_label(self) -> Iterator[Metric]:
        status, groups = self._status, self._status["kv"]["groups"]
        waiting = {"capacity": status["waiting"] - status["deferred"], "deferred": status["deferred"]}
        gauge = partial(self._by_label, GaugeMetricFamily)
        yield gauge(
            "vllm:num_requests_waiting_by_reason", "Waiting for room, or for something else.", "reason", waiting
        )
        yield gauge("vllm:engine_sleep_state", "There is no sleep mode.", "sleep_state", SLEEP_STATES)
        for kind, meaning in ("held", "that requests hold"), ("idle", "that is cached for later requests"):
            tokens = {group["name"]: group[f"{kind}_tokens"] for group in groups}
            yield gauge(f"relight:kv_group_{kind}_tokens", f"A cache group's memory {meaning}.", "group", tokens)

    def _counters_by_label(self) -> Iterator[Metric]:
        stats, counter = self._stats, partial(self._by_label, CounterMetricFamily)
        total, cached, on_host = (
            stats.counts[key] for key in ("prompt_tokens", "prefix_cache_hits", "host_cache_hits")
        )
        yield counter("vllm:request_success", "Outputs that have ended, by reason.", "finished_reason", stats.finishes)
        sources = {"local_compute": total - cached, "local_cache_hit": cached}
        yield counter("vllm:prompt_tokens_by_source", "Prompt tokens, computed or cached.", "source", sources)
        tiers = {"device": cached - on_host, "host": on_host}
        yield counter("vllm:prompt_tokens_cached_by_source", "Cached prompt tokens, by tier.", "source", tiers)
        if accepted := {str(position): stats.accepted_at[position] for position in range(self._llm.options.max_drafts)}:
            yield counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Drafted tokens kept.", "position", accepted)

    def _by_label(self, kind: Family, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        family = kind(name, meaning, labels=[*self._labels, label])
        for key, value in values.items():
            family.add_metric([*self._labels.values(), key], value)
        return family

    def _labelled(self, histogram: Metric, name: str) -> Metric:
        """Copy a histogram under this name, with the labels that every series has."""
        family = Metric(name, histogram.documentation, histogram.type)
        for sample in histogram.samples:
            if (suffix := sample.name.removeprefix(histogram.name)) != "_created":
                family.add_sample(name + suffix, self._labels | sample.labels, sample.value)
        return family

    def _refusals(self) -> Metric:
        labels = "model_name", "reason"
        family = CounterMetricFamily("vllm:admission_rejections", "Requests that found no room.", labels=labels)
        for reason, count in self._limiter.refusals.items():
            family.add_metric([self._labels["model_name"], reason], count)
        return family

    def _cache_config(self) -> Metric:
        info = self._llm.engine_info
        settings = {
            "engine": 0,
            "block_size": info.block_size,
            "cache_dtype": info.cache_dtype,
            "enable_prefix_caching": self._llm.options.enable_prefix_caching,
            "num_gpu_blocks": info.cache_tokens // info.block_size,
            "num_cpu_blocks": info.host_tokens // info.block_size,
        }
        return _info("vllm:cache_config_info", "The cache's settings.", settings, 1)

    def _adapters_in_use(self) -> Metric:
        """Describe the adapters for a gateway that routes by them. As in vLLM, the value says when that was true."""
        running, waiting = (",".join(sorted(names)) for names in self._llm.adapters_in_use())
        labels = {
            "max_lora": self._llm.options.lora_limits.num_slots,
            "running_lora_adapters": running,
            "waiting_lora_adapters": waiting,
        }
        return _info("vllm:lora_requests_info", "The adapters that requests use.", labels, time.time())


def _info(name: str, meaning: str, labels: Mapping[str, object], value: float) -> Metric:
    """Make a gauge that says what it has to say in its labels."""
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    family.add_metric(list(map(str, labels.values())), value)
    return family


def _spellings(name: str) -> list[str]:
    """Return a metric's name, and its former one if it has one."""
    return [name, METRIC_ALIASES[name]] if name in METRIC_ALIASES else [name]
