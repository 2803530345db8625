"""Two spellings of one option that disagree are refused: neither wins in silence."""

import logging

import pytest

from relight import StartupError
from relight.cli import build_parser
from relight.cli.subject import subject
from relight.core.options import EngineOptions
from relight.dropin.options import resolve

YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rope_scaling": YARN, "hf_overrides": {"rope_scaling": YARN | {"factor": 2}}}, "they differ"),
        ({"rope_scaling": YARN, "hf_overrides": {"rope_scaling": None}}, "they differ"),
        ({"use_dummy_weights": True, "load_format": "safetensors"}, "another way to say load_format 'dummy'"),
    ],
)
def test_spellings_that_disagree_are_refused(given, message):
    with pytest.raises(StartupError, match=message):
        resolve("m", given)


def test_spellings_that_agree_are_taken():
    overrides = {"rope_scaling": YARN, "rope_theta": 1e6}
    given = {"rope_scaling": YARN, "hf_overrides": overrides, "use_dummy_weights": True, "load_format": "auto"}
    assert resolve("m", given) == (EngineOptions("m", hf_overrides=overrides, load_format="dummy"), [])


def test_a_benchmark_gets_relights_names_so_that_its_own_defaults_give_way(caplog):
    flags = "bench soak m --kv-offloading-size 2 --use-dummy-weights --spec-model ngram --engine-use-ray"
    with subject(build_parser().parse_args(flags.split())) as (_, options):
        assert options == {"swap_space": 2, "load_format": "dummy", "speculative_model": "ngram"}
    assert [message.split()[0] for message in caplog.messages] == ["engine_use_ray"]


def test_a_benchmark_logs_at_the_level_that_is_given(caplog):
    caplog.set_level(logging.INFO, "relight")  # It puts the level back afterwards.
    with subject(build_parser().parse_args(["bench", "soak", "m", "--log-level=error"])):
        assert logging.getLogger("relight").level == logging.ERROR
