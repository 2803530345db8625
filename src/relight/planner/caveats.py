"""What a plan's figures rest on besides the profile's measurements.

A figure is extrapolated if an instance has several GPUs, if KV is handed over, if the model is not the profile's, or if
more than 5% of the time goes to steps larger than any in the profile.
"""

from relight.planner.scenario import Scenario
from relight.planner.search.bracket import Bracket
from relight.planner.search.run import Plan
from relight.planner.timing.shape import is_profiled

NOTABLE = 0.05  # of the engines' time
TIE = 0.97  # of the best goodput
FRONT_TOKENS = 35_000  # the most output tokens a second that one server has been measured to stream


def is_extrapolated(finalist: Bracket, scenario: Scenario) -> bool:
    return bool(_extrapolations(finalist, scenario))


def caveats(plan: Plan, scenario: Scenario) -> list[str]:
    profile, best = scenario.profile, plan.ranked[0]
    notes = [
        f"All figures are simulated, from steps of {profile.model.name} on one device, measured on {profile.date}."
    ]
    rows: dict[str, list[str]] = {}
    for place, finalist in enumerate(plan.ranked, 1):
        for reason in _extrapolations(finalist, scenario):
            rows.setdefault(reason, []).append(str(place))
    for reason, places in rows.items():
        notes.append(f"* Extrapolated in {_rows(places)}: {reason}.")
    if ties := [str(place) for place, each in enumerate(plan.ranked, 1) if each.at_most > TIE * best.at_most][1:]:
        notes.append(f"Row 1 leads {_rows(ties)} by less than {1 - TIE:.0%}, which another --seed may undo.")
    if any(_is_part(each) for each in plan.ranked):
        notes.append(
            "Where fewer instances were simulated than a layout has, they got their share of the rate. More even out "
            "their load better, and --whole simulates all."
        )
    for split, kind in (False, "colocated"), (True, "split"):
        if not any(each.layout.is_split == split for each in plan.ranked):
            fit = any((instance.role != "engine") == split for instance in plan.bounds)
            notes.append(f"No {kind} layout {'meets the limits' if fit else 'is possible here'}.")
    if scenario.may_draft:
        notes.append(
            "Drafts are not simulated, so the command turns the model's MTP head off. Without "
            "--num-speculative-tokens 0 it drafts, which can lower TPOT, and leaves room for fewer tokens in the cache."
        )
    if scenario.spec.vision:
        notes.append(
            "Images are not simulated, so the command leaves the model's tower out. Without --language-model-only it "
            "takes images, and has room for fewer tokens in the cache."
        )
    if (tokens := best.at_most / best.layout.servers * (scenario.workload.mean_decodes + 1)) > FRONT_TOKENS:
        notes.append(
            f"The front is not simulated. Row 1 streams {tokens:,.0f} tokens a second through one, and the most that "
            f"has been measured is {FRONT_TOKENS:,}; you may have to divide the instances among several servers."
        )
    return notes


def _rows(places: list[str]) -> str:
    return f"rows {', '.join(places)}" if len(places) > 1 else f"row {places[0]}"


def _is_part(finalist: Bracket) -> bool:
    return finalist.first.sizes != tuple(pool.size for pool in finalist.layout.pools)


def _extrapolations(finalist: Bracket, scenario: Scenario) -> list[str]:
    options, model, most = scenario.options, scenario.profile.model, scenario.fit.measured
    instances = [pool.instance for pool in finalist.layout.pools]
    unmeasured = "from link speeds, and never measured between GPUs"
    outgrows_window = any(0 < cache.window < scenario.workload.longest for _, cache in scenario.spec.paged_layers)
    reasons = {
        f"step times and memory, scaled from {model.name} to this model's sizes": not is_profiled(scenario.spec, model),
        "attention, which is charged as if there were no sliding window": outgrows_window,
        "the shared prefix, which each decode is charged for since the profile has no steps behind one": (
            scenario.workload.prefix_len > 0 and not most.shared
        ),
        "recurrent layers, which are charged for their GEMMs and for reading their states alone": (
            scenario.spec.is_recurrent and not model.num_recurrent_layers
        ),
        f"each rank's share of a step; and all-reduces at {options.gpu_bandwidth:g} GB/s, {unmeasured}": any(
            each.tensor_size > 1 for each in instances
        ),
        f"each stage's share of a step; and the transfers between stages, {unmeasured}": any(
            each.pipeline_size > 1 for each in instances
        ),
        f"the hand-over of KV, {unmeasured}": finalist.layout.is_split,
        f"steps beyond the profile's, which have contexts of up to {most.longest:,} tokens, and {most.keys:,.0f} "
        "in all": bool(finalist.passed and finalist.passed.unmeasured > NOTABLE),
    }
    return [reason for reason, applies in reasons.items() if applies]
