"""A plan as text and as JSON."""

import math
import shlex
import textwrap
from typing import Any

from relight.bench.serve.report import table
from relight.core.shard import Shard
from relight.planner.caveats import caveats, is_extrapolated
from relight.planner.layout import Instance, Layout
from relight.planner.scenario import Scenario
from relight.planner.search.bracket import Bracket
from relight.planner.search.run import Plan
from relight.planner.timing.memory import room, weight_bytes

WIDTH = 120
GiB = 2**30


def describe(plan: Plan, scenario: Scenario, label: str, model: str) -> str:
    """Write the plan as text. `label` names the model in the heading, and `model` in the command."""
    options, workload, [best, *_] = scenario.options, scenario.workload, plan.ranked
    percentile = f"p{100 * options.attainment:g}"
    rows = [["", "layout", "goodput/GPU", "goodput", f"{percentile} TTFT", f"{percentile} TPOT", "simulated"]]
    rows += [[str(place), *_row(each, scenario)] for place, each in enumerate(plan.ranked, 1)]
    notes = [textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in caveats(plan, scenario)]
    servers, chats = best.layout.servers, f", in chats of {workload.turns} turns" if workload.turns > 1 else ""
    where = f" on each of the {servers} nodes, behind a load balancer" if servers > 1 else ""
    return "\n".join(
        [
            f"{label} on {_cluster(scenario)}, {scenario.profile.engine.types}",
            f"Requests of {workload.mean_cached + workload.mean_prompt:,.0f} tokens in and "
            f"{workload.mean_decodes + 1:,.0f} out on average{chats}; {describe_limits(scenario)}",
            f"{plan.num_layouts:,} layouts fit, and {plan.num_simulations} simulations ranked them. "
            "Goodput is in requests a second, and times are in ms.",
            "",
            table(rows, left=2),
            "",
            *notes,
            "",
            f"Run{where}:",
            f"  {command(best.layout, scenario, model)}",
        ]
    )


def describe_limits(scenario: Scenario) -> str:
    options = scenario.options
    return f"{100 * options.attainment:g}% within TTFT {options.ttft_ms:g} ms and TPOT {options.tpot_ms:g} ms"


def name(layout: Layout) -> str:
    """Name a layout, such as "3 prefill (tp 2, step 8192) + 2 decode"."""
    pools = " + ".join(f"{size} {_instance(instance)}" for instance, size in layout.pools)
    return f"{pools} per node" if layout.servers > 1 else pools


def command(layout: Layout, scenario: Scenario, model: str) -> str:
    options: dict[str, Any] = layout.options() | scenario.profile.engine.options
    if scenario.options.nodes > 1 and layout.servers == 1:
        options["distributed_executor_backend"] = "ray"
    if scenario.may_draft:
        options["num_speculative_tokens"] = 0
    if scenario.spec.vision:
        options["language_model_only"] = True
    words = ["relight", "serve", model]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def as_json(plan: Plan, scenario: Scenario, model: str) -> dict[str, Any]:
    def entry(each: Bracket) -> dict[str, Any]:
        trials = [outcome._asdict() for outcome in sorted(each.outcomes + each.further)]
        return {
            "layout": name(each.layout),
            "split": each.layout.is_split,
            "servers": each.layout.servers,
            "gpus": each.layout.gpus,
            "goodput": each.at_most,
            "goodput_per_gpu": each.at_most / scenario.options.gpus,
            "extrapolated": is_extrapolated(each, scenario),
            "command": command(each.layout, scenario, model),
            "simulated_instances": each.first.sizes,
            "simulations": [{key: None if v == math.inf else v for key, v in trial.items()} for trial in trials],
        }

    return {"layouts": list(map(entry, plan.ranked)), "notes": caveats(plan, scenario)}


def why_none(plan: Plan, scenario: Scenario) -> str:
    options, bounds = scenario.options, plan.bounds
    if not bounds:
        return (
            f"no layout fits {_cluster(scenario)}: the weights take "
            f"{weight_bytes(scenario, Shard(scenario.spec)) / GiB:,.1f} GiB, and a GPU has {room(scenario) / GiB:,.1f} "
            f"GiB for them and for a cache that holds the longest request, of {scenario.workload.longest:,} tokens; "
            "add GPUs, or profile a quantized model"
        )
    ttft = 1000 * min(each.ttft for instance, each in bounds.items() if instance.role != "decode")
    tpot = 1000 * min(each.tpot for instance, each in bounds.items() if instance.role != "prefill")
    reasons = []
    if ttft > options.ttft_ms:
        reasons.append(f"waits {ttft:,.1f} ms for its first token, so raise --ttft-ms")
    if tpot > options.tpot_ms:
        reasons.append(f"takes {tpot:,.2f} ms for each token, so raise --tpot-ms")
    if reasons:
        length = scenario.workload.prefix_len + scenario.workload.prompt_at(options.attainment)
        why = f"even alone on the fastest instance, a prompt of {length:,} tokens {'; and it '.join(reasons)}"
    else:
        why = (
            f"the fastest instances take {ttft:,.1f} and {tpot:,.2f} ms for a request that is alone, but no layout "
            "met both at any rate that was simulated, down to 1% of its capacity; raise a limit, or add GPUs"
        )
    return f"no layout on {_cluster(scenario)} has {describe_limits(scenario)}: {why}"


def _row(finalist: Bracket, scenario: Scenario) -> list[str]:
    layout, goodput, outcome = finalist.layout, finalist.at_most, finalist.passed
    assert outcome
    mark, idle = "*" if is_extrapolated(finalist, scenario) else " ", scenario.options.gpus - layout.gpus
    sizes = " + ".join(map(str, finalist.first.sizes))
    label = name(layout)
    if idle:
        label += ", 1 GPU idle" if idle == 1 else f", {idle} GPUs idle"
    return [
        label,
        *(f"{rate:,.{2 if rate >= 1 else 4}f}{mark}" for rate in (goodput / scenario.options.gpus, goodput)),
        f"{1000 * outcome.ttft:,.0f}",
        f"{1000 * outcome.tpot:,.1f}",
        f"{sizes} for {outcome.seconds:,.0f} s",
    ]


def _instance(instance: Instance) -> str:
    sizes = {"tp": instance.tensor_size, "pp": instance.pipeline_size}
    facts = [f"{kind} {size}" for kind, size in sizes.items() if size > 1]
    if instance.role != "decode":
        facts.append(f"step {instance.budget}")
    role = "colocated" if instance.role == "engine" else instance.role
    return f"{role} ({', '.join(facts)})" if facts else role


def _cluster(scenario: Scenario) -> str:
    options = scenario.options
    gpus = f"{options.gpus} x {scenario.profile.engine.device_name}"
    return f"{gpus} in {options.nodes} nodes" if options.nodes > 1 else gpus
