"""Every pair of features gives the plain path's outputs. `COMBINATIONS_SEED` chooses other kinds of each."""

import itertools
import os

import pytest

from relight import InvalidRequestError, SamplingParams
from tests.support.features import AT_THE_START, FEATURES, OF_A_REQUEST, Models, Subject

SEED = os.environ.get("COMBINATIONS_SEED", "0")
# No family has both of the last two.
REFUSED = [("beams", "grammar"), ("beams", "thinking budget"), ("sliding window", "recurrent layers")]
OWN_CODE_ONLY = ["recurrent layers", "tensor parallelism", "pipeline parallelism"]
REFUSED += [(name, "the fallback") for name in OWN_CODE_ONLY]
WITH_OWN_CODE = [name for name in AT_THE_START if name != "the fallback"]
ONE_RANK = [name for name in WITH_OWN_CODE if "parallelism" not in name]
# Between them, these have every pair of the other features, but for the thinking budget's.
REQUESTS = [["n", "grammar", "logprobs", "kill"], ["n", "beams", "logprobs", "kill"]]
EITHER = ["sliding window", "recurrent layers"]


def with_one_of_the_two(features, layers):
    return [name for name in features if name == layers or name not in EITHER]


def at_the_start(features):
    return [name for name in features if name in AT_THE_START]


@pytest.fixture(scope="module")
def check(tiny, tmp_path_factory, hook):
    """It keeps an engine for as long as the next test needs the same."""
    models, subjects = Models(tiny, tmp_path_factory), []

    def check(features):
        if subjects and subjects[0].features != at_the_start(features):
            subjects.pop().llm.close()
        if not subjects:
            subjects.append(Subject(models, hook, at_the_start(features), SEED))
        subjects[0].check([name for name in features if name not in AT_THE_START], SEED)

    yield check
    for subject in subjects:
        subject.llm.close()
    models.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    sorted(set(itertools.combinations(FEATURES, 2)) - set(REFUSED), key=lambda pair: (at_the_start(pair), pair)),
    ids=" + ".join,
)
def test_a_pair_alone(check, pair):
    check(pair)


@pytest.mark.parametrize("requests", REQUESTS, ids=" + ".join)
@pytest.mark.parametrize("layers", EITHER)
def test_all_that_needs_one_rank_at_once(check, layers, requests):
    check(with_one_of_the_two(ONE_RANK, layers) + requests)


@pytest.mark.slow
@pytest.mark.parametrize("requests", REQUESTS, ids=" + ".join)
@pytest.mark.parametrize("layers", EITHER)
def test_all_at_once(check, layers, requests):
    check(with_one_of_the_two(WITH_OWN_CODE, layers) + requests)


@pytest.mark.parametrize(
    ("other", "name"),
    [("grammar", "structured_outputs"), ("thinking budget", "thinking_token_budget"), ("logprobs", "prompt_logprobs")],
)
def test_what_beams_cannot_have_is_refused_by_name_before_anything_runs(other, name):
    with pytest.raises(InvalidRequestError, match=f"{name} cannot be used with use_beam_search"):
        SamplingParams(**OF_A_REQUEST["beams"][0] | OF_A_REQUEST[other][0])
