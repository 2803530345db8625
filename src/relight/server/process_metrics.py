"""The CPU time and the memory of the front, under Prometheus's usual names, and of its children."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
from prometheus_client import GC_COLLECTOR, PLATFORM_COLLECTOR, PROCESS_COLLECTOR
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

PLACE = "role", "replica", "rank"


def of_the_front() -> Iterator[Metric]:
    for collector in PROCESS_COLLECTOR, PLATFORM_COLLECTOR, GC_COLLECTOR:
        with contextlib.suppress(OSError):  # Reading them takes a descriptor.
            yield from collector.collect()


def of_children(processes: list[dict[str, Any]], labels: Mapping[str, str]) -> list[Metric]:
    """Measure the `processes` of `/status`, except those that Ray has started, whose pids may be another machine's."""
    names = [*labels, *PLACE]
    cpu = CounterMetricFamily("relight:process_cpu_seconds", "CPU time of the child in this role.", labels=names)
    memory = GaugeMetricFamily(
        "relight:process_resident_memory_bytes", "Its memory, with what it shares.", labels=names
    )
    for child in processes:
        with contextlib.suppress(psutil.Error, OSError):  # It may have ended just now.
            process = psutil.Process(child["pid"])
            if child["host"] == socket.gethostname() and process.ppid() == os.getpid():
                values = [*labels.values(), *(str(child[name]) for name in PLACE)]
                times = process.cpu_times()
                cpu.add_metric(values, times.user + times.system)
                memory.add_metric(values, process.memory_info().rss)
    return [cpu, memory]
