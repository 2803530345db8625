"""Counts and times HTTP requests, under the names that vLLM's server has for them."""

from collections.abc import Iterable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric

from relight.front.dispatch.stats import REQUEST_SECONDS
from relight.server.exchange import Exchange

SECONDS = sorted({0.01, 0.1, *REQUEST_SECONDS})


class HttpMetrics:
    def __init__(self, paths: Iterable[str]) -> None:
        """A request that is refused before it is routed counts under its path only if that is one of `paths`."""
        self._paths = frozenset(paths)
        labels = "handler", "method"
        self._requests = Counter("http_requests", "HTTP requests that have ended.", [*labels, "status"], registry=None)
        self._seconds = Histogram(
            "http_request_duration_seconds", "Until the reply's last byte.", labels, registry=None, buckets=SECONDS
        )

    def observe(self, exchange: Exchange) -> None:
        handler = exchange.route or (exchange.path if exchange.path in self._paths else "none")
        method = exchange.scope["method"]  # The HTTP parser knows only a few dozen.
        self._requests.labels(handler, method, f"{exchange.status // 100}xx").inc()
        self._seconds.labels(handler, method).observe(exchange.seconds)

    def collect(self) -> Iterator[Metric]:
        for family in *self._requests.collect(), *self._seconds.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
