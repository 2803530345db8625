"""The shipped profile against what an H100 did."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.goodput import next_rate
from benchmarks.prediction import compare_goodput, step_errors
from relight.bench.profile.file import read_profile
from relight.planner.inputs import find_profiles

MEASURED = Path(__file__).parents[2] / "benchmarks/h100"


def test_the_goodput_of_a_workload_that_was_not_fitted_is_predicted_within_a_tenth():
    saved = json.loads((MEASURED / "goodput.json").read_text())
    runs = sorted(saved["runs"], key=lambda run: run["request_rate"])
    passed = [run for run in runs if run["slo_attainment"] >= 0.9]
    measured, predicted = compare_goodput(saved | {"runs": [passed[-1], runs[len(passed)], runs[-1]]}, "h100")
    assert predicted == pytest.approx(measured, rel=0.1)


def test_the_goodput_of_chats_behind_a_shared_prefix_is_predicted_within_a_tenth():
    measured, predicted = compare_goodput(json.loads((MEASURED / "chats.json").read_text()), "h100")
    assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("profile", find_profiles("h100"), ids=lambda profile: profile.model.name)
def test_the_fit_follows_the_profile(profile):
    errors = np.abs(step_errors("h100", profile))
    assert np.median(errors) < 0.02
    assert np.percentile(errors, 90) < (0.1 if profile.model.has_experts else 0.05)  # that one was made with --quick


@pytest.mark.parametrize("shape", ["llama-1b", "opt-6.7b"])
def test_the_steps_of_other_models_are_extrapolated(shape):
    errors = np.abs(step_errors("h100", read_profile(MEASURED / f"{shape}.json")))
    assert np.median(errors) < 0.07
    assert errors.max() < 0.25


@pytest.mark.parametrize("first", [12, 27, 33, 60])
def test_the_measurement_brackets_a_goodput_in_few_runs(first):
    rate, runs = first, []
    while rate:
        latencies = {"slo_ms": {"ttft": 1000, "tpot": 30}, "p90_ttft_ms": 100, "p90_tpot_ms": 30 * (rate / 30) ** 1.5}
        runs.append({"request_rate": rate, "slo_attainment": float(rate <= 30), **latencies})
        rate = next_rate(runs, 1.12)
    assert len(runs) <= 5
    assert {run["slo_attainment"] for run in runs if 30 / 1.12 <= run["request_rate"] <= 30 * 1.12} == {0, 1}
