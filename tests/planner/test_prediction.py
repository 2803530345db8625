"""The shipped profile against what an H100 did."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.prediction import compare_goodput, step_errors
from relight.bench.profile.file import read_profile
from relight.planner.inputs import find_profile

MEASURED = Path(__file__).parents[2] / "benchmarks/h100"


def test_the_goodput_of_a_workload_that_was_not_fitted_is_predicted_within_a_tenth():
    saved = json.loads((MEASURED / "goodput.json").read_text())
    runs = sorted(saved["runs"], key=lambda run: run["request_rate"])
    passed = [run for run in runs if run["slo_attainment"] >= 0.9]
    measured, predicted = compare_goodput(saved | {"runs": [passed[-1], runs[len(passed)], runs[-1]]}, "h100")
    assert predicted == pytest.approx(measured, rel=0.1)


def test_the_fit_follows_the_profile():
    assert np.percentile(np.abs(step_errors("h100", find_profile("h100"))), 90) < 0.05


@pytest.mark.parametrize("shape", ["llama-1b", "opt-6.7b"])
def test_the_steps_of_other_models_are_extrapolated(shape):
    errors = np.abs(step_errors("h100", read_profile(MEASURED / f"{shape}.json")))
    assert np.median(errors) < 0.07
    assert errors.max() < 0.25
