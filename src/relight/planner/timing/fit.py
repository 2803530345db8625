"""Fits the step-time model to a profile.

A step takes a fixed time for each layer; a time for each parameter, which is a rising curve over the rows that it
multiplies; and attention's time, which is linear in the keys that decodes read and in the pairs that prompts make.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relight.bench.profile.file import Profile
from relight.core.errors import RelightError
from relight.planner.timing.shape import outside_layers
from relight.planner.timing.work import Work, decode_work, probe_work

Floats = NDArray[np.float64]

KNOT_RATIO = 1.04  # the least between two knots of the curve
OUTLIER = 0.02  # a window that lies further from the fit counts for less
ROUNDS = 5


class Attention(NamedTuple):
    """Seconds in one layer: for one column of the KV heads in the first two, and of the heads in the next two."""

    sequence: float
    key: float
    pair: float
    earlier: float
    prompts: float  # of a step that has any


class Fit(NamedTuple):
    layer: float
    rows: Floats
    per_parameter: Floats  # at each of those
    attention: Attention
    round_trip: float  # what a request takes besides its steps
    measured: Work  # the most of each

    def product(self, rows: ArrayLike) -> Floats:
        """Seconds for each parameter. Beyond the last measurement, they grow with the rows."""
        beyond = np.maximum(np.asarray(rows) / self.rows[-1], 1)
        seconds: Floats = np.interp(np.asarray(rows, float), self.rows, self.per_parameter) * beyond
        return seconds


def fit_profile(profile: Profile) -> Fit:
    model, engine = profile.model, profile.engine
    windows = [(probe, window) for probe in profile.probes for window in probe.windows]
    if not (any(probe.prompts for probe, _ in windows) and len({probe.decodes for probe, _ in windows}) > 2):
        raise RelightError(
            "the profile has too few measurements: it needs prompts, and decodes at three batch sizes; "
            "make it with a larger cache and step budget"
        )
    works = [probe_work(probe, window.context) for probe, window in windows]
    knots = _knots([work.tokens for work in works])
    head = model.vocab_size * model.hidden_size
    layers = max(model.num_active_parameters - outside_layers(model), 1)
    kv_width, width = (model.num_layers * model.head_dim * n for n in (model.num_kv_heads, model.num_heads))

    def terms(work: Work) -> Floats:
        products = layers * _ramps(work.tokens, knots) + head * _ramps(work.sequences, knots)
        attention = [kv_width * work.sequences, kv_width * work.keys, width * work.pairs, width * work.earlier]
        return np.array([*products, *attention, model.num_layers * (work.pairs > 0)])

    rows = [
        (terms(work) + (window.steps - 1) * terms(decode_work(probe.decodes, window.context))) / window.seconds
        for work, (probe, window) in zip(works, windows, strict=True)
    ]
    solution = _solve(np.array(rows))
    curve, attention = np.cumsum(solution[: len(knots)]), Attention(*solution[len(knots) :].tolist())
    # Decodes read their keys at the memory's rate. What a lone token takes beyond its weights at that rate is fixed.
    reading = engine.weight_bytes / model.num_parameters * attention.key / (2 * engine.cache_itemsize)
    fixed = max(curve[0] - reading, 0)
    round_trip = max(float(np.median(profile.round_trips) - terms(decode_work(1, 1)) @ solution), 0)
    measured = Work(*map(max, zip(*works, strict=True)))
    return Fit(fixed * (layers + head) / model.num_layers, knots, curve - fixed, attention, round_trip, measured)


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
