"""`relight bench soak`."""

import argparse
import asyncio
import dataclasses
from typing import TYPE_CHECKING

from relight.bench.scenarios import SoakOptions
from relight.cli.files import save_results
from relight.cli.flags import Commands, server_flags
from relight.cli.subject import add_benchmark, subject, vocab_size
from relight.core.errors import RelightError
from relight.core.flags import add_options, given_options

if TYPE_CHECKING:
    from relight.bench.soak import SoakReport

CACHE_TOKENS = 4096  # fills in the first rounds; on the CPU a larger cache would look like a leak until it is full


def register(kinds: Commands) -> None:
    parser = add_benchmark(kinds, "soak", "Start a server, and watch its memory through many short requests.")
    add_options(parser, "soak", SoakOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.local_server import local_server
    from relight.bench.soak import run_soak

    soak = SoakOptions(**given_options(arguments, SoakOptions))

    def publish(report: "SoakReport") -> None:
        try:
            _show(report)
        finally:  # also if nobody reads standard output any more
            save_results(arguments.json, dataclasses.asdict(report))

    with subject(arguments) as (model, options):
        if "kv_cache_memory_bytes" not in options:
            options.setdefault("kv_cache_tokens", CACHE_TOKENS)
        vocabulary = vocab_size(model, options)
        with local_server(model, server_flags({"swap_space": 0} | options)) as server:
            report = asyncio.run(run_soak(server, soak, vocabulary, publish))
    if report.lost or report.held_tokens:
        raise RelightError(f"{report.lost} requests were lost, and {report.held_tokens} tokens are still held")


def _show(report: "SoakReport") -> None:
    print(f"{report.requests} requests, {report.disconnected} of them disconnected")
    print(f"  requests lost     {report.lost}")
    print(f"  tokens held       {report.held_tokens}")
    width = max(17, *map(len, report.resident_bytes))
    for name, sizes in report.resident_bytes.items():
        growth = report.growth(name) / 2**20
        print(f"  {name:<{width}} {sizes[-1] / 2**20:,.1f} MiB resident, {growth:+.1f} since the first fifth")
