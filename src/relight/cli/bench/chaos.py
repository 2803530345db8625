"""`relight bench chaos`."""

import argparse
import asyncio
import dataclasses
from typing import TYPE_CHECKING

from relight.bench.scenarios import ChaosOptions
from relight.cli.files import save_results
from relight.cli.flags import Commands, server_flags
from relight.cli.subject import add_benchmark, subject, vocab_size
from relight.core.errors import RelightError
from relight.core.flags import add_options, given_options

if TYPE_CHECKING:
    from relight.bench.chaos import ChaosReport


def register(kinds: Commands) -> None:
    parser = add_benchmark(kinds, "chaos", "Start a server, and cause faults in its children under load.")
    add_options(parser, "chaos", ChaosOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.chaos import make_bodies, run_chaos
    from relight.bench.local_server import local_server

    chaos = ChaosOptions(**given_options(arguments, ChaosOptions))

    def publish(report: "ChaosReport") -> None:
        try:
            _show(report, chaos.streams)
        finally:  # also if nobody reads standard output any more
            save_results(arguments.json, dataclasses.asdict(report))

    with subject(arguments) as (model, options):
        bodies = make_bodies(chaos, vocab_size(model, options))
        with local_server(model, server_flags(options)) as server:
            report = asyncio.run(run_chaos(server, bodies, chaos, publish))
    if report.lost:
        raise RelightError(f"{report.lost} requests were lost: {report.errors[0]}")


def _show(report: "ChaosReport", streams: int) -> None:
    for fault in report.faults:
        if fault.first_resumed:
            print(
                f"{fault.signal} to the {fault.name}: the first stream moved after {fault.first_resumed:.2f} s, "
                f"the last after {fault.last_resumed:.2f} s; {fault.recomputed_tokens} tokens were computed again"
            )
    print(f"{report.requests} requests through {len(report.faults)} faults and {report.restarts} restarts")
    print(f"  requests lost     {report.lost}")
    print(f"  outputs changed   {report.changed} (with no fault: {report.changed_undisturbed} of {streams})")
    print(f"  computed again    {report.recomputed_tokens} tokens")
    print(f"  longest pause     {report.longest_pause:.2f} s")
