"""Every pair of features gives the plain path's outputs. `COMBINATIONS_SEED` chooses other kinds of each."""

import itertools
import os

import pytest

from relight import InvalidRequestError, SamplingParams, StartupError
from tests.support.feature_models import Models
from tests.support.features import AT_THE_START, FEATURES, OF_A_REQUEST, Subject

SEED = os.environ.get("COMBINATIONS_SEED", "0")
# No family has both of the first two, and one option chooses between the second two.
EXCLUSIVE = [("sliding window", "recurrent layers"), ("drafting", "a draft head")]
# The fallback refuses each with these words.
OWN_CODE_ONLY = {
    "recurrent layers": "not supported through transformers: it mixes tokens outside the attention interface",
    "images": "this model takes none: it runs through transformers",
    "a draft head": "a head cannot draft for .* which runs through transformers",
    "adapters": "LoRA cannot be used with .* while it runs through transformers",
    "tensor parallelism": "tensor_parallel_size 2 cannot be used with",
    "pipeline parallelism": "pipeline_parallel_size 2 cannot be used with",
}
REFUSED_WITH = {(name, "the fallback"): words for name, words in OWN_CODE_ONLY.items()} | {
    ("a draft head", "pipeline parallelism"): "a head does not work with pipeline_parallel_size 2"
}
REFUSED = [("beams", "grammar"), ("beams", "thinking budget"), *REFUSED_WITH]
# Between them, these have most pairs of the features that run on Relight's own model code.
WINDOWED = ["sliding window", "drafting", "adapters"]
HYBRID = ["recurrent layers", "images", "a draft head", "adapters", "shared prefixes"]
COMMON = ["RoPE scaling", "quantization", "prefix cache", "chunking", "host tier", "tiny cache", "split serving"]
WITH_MORE_PROCESSES = ["tensor parallelism", "pipeline parallelism", "the surviving cache"]
REQUESTS = [["n", "grammar", "logprobs", "kill", "the journal"], ["n", "beams", "logprobs", "kill"]]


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
    sorted(
        set(itertools.combinations(FEATURES, 2)) - {*REFUSED, *EXCLUSIVE}, key=lambda pair: (at_the_start(pair), pair)
    ),
    ids=" + ".join,
)
def test_a_pair_alone(check, pair):
    check(pair)


@pytest.mark.parametrize("requests", REQUESTS, ids=" + ".join)
@pytest.mark.parametrize("own", [WINDOWED, HYBRID], ids=" + ".join)
def test_all_that_needs_one_rank_at_once(check, own, requests):
    check(own + COMMON + requests)


@pytest.mark.slow
@pytest.mark.parametrize("requests", REQUESTS, ids=" + ".join)
@pytest.mark.parametrize("own", [WINDOWED, HYBRID], ids=" + ".join)
def test_all_at_once(check, own, requests):
    more = [name for name in WITH_MORE_PROCESSES if not any((each, name) in REFUSED for each in own)]
    check(own + COMMON + more + requests)


@pytest.mark.parametrize(
    ("other", "name"),
    [("grammar", "structured_outputs"), ("thinking budget", "thinking_token_budget"), ("logprobs", "prompt_logprobs")],
)
def test_what_beams_cannot_have_is_refused_by_name_before_anything_runs(other, name):
    with pytest.raises(InvalidRequestError, match=f"{name} cannot be used with use_beam_search"):
        SamplingParams(**OF_A_REQUEST["beams"][0] | OF_A_REQUEST[other][0])


@pytest.mark.slow
@pytest.mark.parametrize("pair", REFUSED_WITH, ids=" + ".join)
def test_a_pair_that_cannot_work_is_refused_by_name(check, pair):
    with pytest.raises((StartupError, InvalidRequestError), match=REFUSED_WITH[pair]):
        check(pair)
