"""`relight bench offline`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from relight.bench.acceptance import describe_acceptance
from relight.bench.workloads import WORKLOADS
from relight.cli.files import save_results
from relight.cli.flags import Commands
from relight.cli.subject import add_benchmark, subject
from relight.core import checks

if TYPE_CHECKING:
    from relight.bench.offline import Measurement


def register(kinds: Commands) -> None:
    parser = add_benchmark(kinds, "offline", "Time workloads through LLM.generate.")
    parser.add_argument(
        "--workload", choices=WORKLOADS, nargs="+", default=["single"], help="The workloads to run. Default: single."
    )
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="Report the median of N runs. Default: 3.")
    parser.add_argument("--vs", choices=["transformers"], help="Also run this peer, on the same device and type.")
    parser.add_argument("--full-cache", action="store_true", help="First fill the KV cache, as on a long-lived server.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.offline import measure

    runs, results = checks.integer("--runs", arguments.runs, 1, 1000), []
    with subject(arguments) as (model, options):
        label = arguments.shape or model
        for result in measure(model, label, arguments.workload, runs, arguments.vs, arguments.full_cache, options):
            fields = dataclasses.asdict(result)
            del fields["acceptance"]
            results.append(fields | result.acceptance)
            try:
                print(_report(result), flush=True)
            finally:  # after each, lest a peer that fails or a closed pipe lose them
                save_results(arguments.json, {"results": results})


def _report(result: "Measurement") -> str:
    def shown(figure: float) -> str:
        return f"{figure:,.{3 if result.unit == 'seconds' else 1}f} {result.unit}"

    plain = " without drafts" if result.acceptance else ""
    limit = "not known for several ranks or replicas"
    if result.limit:
        limit = f"{shown(result.limit)}{plain}, of which this is {result.share_of_limit:.0%}"
    lines = [
        f"{result.model}, {result.workload}: {result.dtype} on {result.device}, median of {len(result.seconds)}",
        f"  relight       {shown(result.figure)}",
        f"  limit         {limit}",
        f"  peak memory   {result.peak_memory_bytes / 2**30:.2f} GiB",
        f"  start         {result.start_seconds:.1f} s to a first token",
    ]
    if accepted := describe_acceptance(result.acceptance):
        lines.append(f"  acceptance    {accepted}")
    if result.peer_figure:
        lines.append(f"  {result.peer:<13} {shown(result.peer_figure)}; relight is {result.speedup:.2f}x as fast")
    return "\n".join(lines)
