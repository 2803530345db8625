"""`GET /metrics`, under vLLM's present and former names, and Relight's own."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from relight.core import logs
from relight.core.errors import StartupError
from relight.dropin.names import METRIC_ALIASES, ZERO_GAUGES
from relight.front.dispatch.stats import Histogram
from relight.server.served import Served, ServedModel

logger = logging.getLogger(__name__)

router = APIRouter()


@router.get("/metrics")
async def metrics(served: Served) -> Response:
    return Response(generate_latest(Scrape(served)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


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

    def __init__(self, served: ServedModel) -> None:
        self._llm = served.llm
        self._stats, self._status = served.llm.stats()
        self._labels = {"model_name": served.names[0], "engine": "0"}

    def collect(self) -> Iterator[Metric]:
        for kind, values in (GaugeMetricFamily, self._gauges()), (CounterMetricFamily, self._counters()):
            for present, (value, meaning) in values.items():
                for name in _spellings(present):
                    family = kind(name, meaning, labels=list(self._labels))
                    family.add_metric(list(self._labels.values()), value)
                    yield family
        for present, histogram in self._stats.histograms.items():
            yield from (self._histogram(name, histogram) for name in _spellings(f"vllm:{present}"))
        for name, histogram in self._stats.own_histograms.items():
            yield self._histogram(f"relight:{name}", histogram)
        yield self._finishes()
        yield self._cache_config()

    def _gauges(self) -> dict[str, tuple[float, str]]:
        status, kv, counts = self._status, self._status["kv"], self._stats.counts
        standbys = {child["replica"] for child in status["processes"] if child["role"] == "standby" and child["ready"]}
        hit_rate = counts["prefix_cache_hits"] / max(counts["prompt_tokens"], 1)
        return {
            "vllm:num_requests_running": (status["running"], "Sequences in the batch."),
            "vllm:num_requests_waiting": (status["waiting"], "Sequences not in the batch, preempted ones too."),
            **{name: (0, meaning) for name, meaning in ZERO_GAUGES.items()},
            "vllm:kv_cache_usage_perc": (kv["held_tokens"] / kv["total_tokens"], "Share of the cache that is held."),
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
            "vllm:generation_tokens": (counts["generation_tokens"], "Tokens generated."),
            "vllm:num_preemptions": (status["preemptions"], "Sequences sent back to wait."),
            "vllm:prefix_cache_queries": (counts["prompt_tokens"], "Prompt tokens looked up in the cache."),
            "vllm:prefix_cache_hits": (counts["prefix_cache_hits"], "Prompt tokens found in the cache."),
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

    def _histogram(self, name: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, histogram.meaning, labels=list(self._labels))
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        counts = itertools.accumulate(histogram.counts[index] for index in range(len(bounds)))
        family.add_metric(list(self._labels.values()), list(zip(bounds, counts, strict=True)), histogram.total)
        return family

    def _finishes(self) -> Metric:
        labels = [*self._labels, "finished_reason"]
        family = CounterMetricFamily("vllm:request_success", "Outputs that have ended, by reason.", labels=labels)
        for reason, count in self._stats.finishes.items():
            family.add_metric([*self._labels.values(), reason], count)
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
        family = GaugeMetricFamily("vllm:cache_config_info", "The cache's settings.", labels=list(settings))
        family.add_metric(list(map(str, settings.values())), 1)
        return family


def _spellings(name: str) -> list[str]:
    """Return a metric's name, and its former one if it has one."""
    return [name, METRIC_ALIASES[name]] if name in METRIC_ALIASES else [name]
