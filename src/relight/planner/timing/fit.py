"""Fits the step-time model to a profile.

A step takes a fixed time for each layer; a time for each parameter, which is a rising curve over the rows that it
multiplies; and attention's time, which is linear in the keys that decodes read and in the pairs that prompts make.
A prefix that decodes share is read once, and each further decode pays a price of its own for those keys.
A recurrent state takes as long to read as so many bytes of keys and values, and what it takes beyond that is part of
the time for each sequence. In a model with experts, the curve also holds how many of them a step touches.
A step without a CUDA graph also ends no sooner than the host has launched it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relight.bench.profile.file import Model, Profile, Window
from relight.core.errors import RelightError
from relight.planner.timing.shape import outside_layers
from relight.planner.timing.work import Work, decode_work, probe_work

Floats = NDArray[np.float64]

KNOT_RATIO = 1.04  # the least between two knots of the curve
OUTLIER = 0.02  # a window that lies further from the fit counts for less
ROUNDS = 5
HOST_BOUND = 1.15  # times a launch; two steps that took less say nothing of the device


class Attention(NamedTuple):
    """The seconds that attention takes in one layer, for each unit of a step's `Work`."""

    sequence: float  # for one column of the KV heads
    key: float  # for one column of the KV heads
    pair: float  # for one column of the query heads
    earlier: float  # for one column of the query heads
    prompts: float  # of a step that has any
    shared: float  # for one column of the query heads
    sharing: float  # of a step whose decodes share a prefix


class Fit(NamedTuple):
    layer: float
    launch: float  # the host's time for a layer, in a step without a graph
    shared_launch: float  # the same behind a shared prefix, where the host has more to look up and to plan
    rows: Floats
    per_parameter: Floats  # at each of those
    attention: Attention
    round_trip: float  # what a request takes besides its steps
    measured: Work  # the most of each

    def gemm(self, rows: ArrayLike) -> Floats:
        """Seconds for each parameter. Beyond the last measurement, they grow with the rows."""
        beyond = np.maximum(np.asarray(rows) / self.rows[-1], 1)
        seconds: Floats = np.interp(np.asarray(rows, float), self.rows, self.per_parameter) * beyond
        return seconds


class Sample(NamedTuple):
    window: Window
    plain: Work  # of each step but the last
    last: Work


def fit_profile(profile: Profile) -> Fit:
    model, engine = profile.model, profile.engine
    samples = [
        Sample(window, decode_work(probe.decodes, window.context, probe.shared_len), probe_work(probe, window.context))
        for probe in profile.probes
        for window in probe.windows
    ]
    if not (any(each.last.pairs for each in samples) and len({each.plain.tokens for each in samples}) > 2):
        raise RelightError(
            "the profile has too few measurements: it needs prompts, and decodes at three batch sizes; "
            "make it with a larger cache and step budget"
        )
    knots, solution = _fit_device(profile, samples)

    def plain_seconds(sample: Sample) -> float:
        return float(_terms(profile, knots, sample.plain) @ solution)

    def last_two(sample: Sample) -> float:
        return sample.window.seconds - (sample.window.steps - 2) * plain_seconds(sample)

    # A launch shows where the step before it is short. In a window that did not record it, it took at most two steps.
    eager = [each for each in samples if engine.device == "cuda" and not each.last.has_graph(engine)]
    launched = [each for each in eager if each.window.steps > 1]
    shortest = min(((each.plain.tokens, each.last.tokens) for each in launched), default=None)
    telling = [each for each in launched if (each.plain.tokens, each.last.tokens) == shortest]
    launch = float(np.median([each.window.before_last or last_two(each) for each in telling] or [0]))
    shown = [
        each for each in launched if each.last.shared and each.window.before_last > HOST_BOUND * plain_seconds(each)
    ]
    shared_launch = float(np.median([each.window.before_last for each in shown] or [launch]))
    host_bound = {
        each for each in launched if last_two(each) < HOST_BOUND * (shared_launch if each.last.shared else launch)
    }
    knots, solution = _fit_device(profile, [each for each in samples if each not in host_bound])
    curve, attention = np.cumsum(solution[: len(knots)]), Attention(*solution[len(knots) :].tolist())
    # Decodes read their keys at the memory's rate. What a lone token takes beyond its weights at that rate is fixed.
    reading = engine.weight_bytes / model.num_parameters * attention.key / (2 * engine.cache_itemsize)
    fixed, lone = max(float(curve[0]) - reading, 0), float(_terms(profile, knots, decode_work(1, 1)) @ solution)
    return Fit(
        layer=fixed * sum(_parameters(model)) / model.num_layers,
        launch=launch / model.num_layers,
        shared_launch=shared_launch / model.num_layers,
        rows=knots,
        per_parameter=curve - fixed,
        attention=attention,
        round_trip=max(float(np.median(profile.round_trips)) - lone, 0),
        measured=Work(*map(max, zip(*(each.last for each in samples), strict=True))),
    )


def _fit_device(profile: Profile, samples: list[Sample]) -> tuple[Floats, Floats]:
    """The curve's knots, and a factor for each term."""
    knots = _knots([each.last.tokens for each in samples])
    rows = [
        (_terms(profile, knots, last) + (window.steps - 1) * _terms(profile, knots, plain)) / window.seconds
        for window, plain, last in samples
    ]
    return knots, _solve(np.array(rows))


def _terms(profile: Profile, knots: Floats, work: Work) -> Floats:
    """Return what each factor is multiplied by. The head does not follow a curve that rises with the experts used."""
    model = profile.model
    layers, head = _parameters(model)
    kv_width, width = (model.num_paged_layers * model.head_dim * n for n in (model.num_kv_heads, model.num_heads))
    gemms = layers * _ramps(work.tokens, knots) + head * _ramps(1 if model.has_experts else work.sequences, knots)
    read = kv_width * work.keys + model.state_bytes / (2 * profile.engine.cache_itemsize) * work.sequences
    attention = [kv_width * work.sequences, read, width * work.pairs, width * work.earlier]
    prompts, sharing = (model.num_paged_layers * (count > 0) for count in (work.pairs, work.shared))
    return np.array([*gemms, *attention, prompts, width * work.shared, sharing])


def _parameters(model: Model) -> tuple[int, int]:
    """That a token is multiplied by: in the layers, and in the head."""
    return max(model.num_active_parameters - outside_layers(model), 1), model.vocab_size * model.hidden_size


def _knots(tokens: list[int]) -> Floats:
    knots = [max(tokens)]
    for count in sorted({1, *tokens}, reverse=True):
        if count * KNOT_RATIO <= knots[-1]:
            knots.append(count)
    return np.array(knots[::-1], float)


def _ramps(rows: int, knots: Floats) -> Floats:
    """How much of the curve's first value, and of each rise after it, so many rows pay."""
    return np.array([1, *np.clip((rows - knots[:-1]) / np.diff(knots), 0, 1)])


def _solve(terms: Floats) -> Floats:
    """The factors, none negative, that bring each row's sum closest to 1."""
    scales = np.maximum(terms.max(0), 1e-300)
    terms, weights = terms / scales, np.ones(len(terms))
    for _ in range(ROUNDS):
        free, factors = list(range(len(scales))), np.zeros(len(scales))
        while (found := np.linalg.lstsq(terms[:, free] * weights[:, None], weights)[0]).min() < 0:
            del free[found.argmin()]
        factors[free] = found
        weights = np.maximum(np.abs(terms @ factors - 1), OUTLIER) ** -0.5
    solution: Floats = factors / scales
    return solution
