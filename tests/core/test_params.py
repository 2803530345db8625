import numpy as np
import pytest

from relight import SamplingParams, StartupError
from relight.core.options import EngineOptions


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0),
        ("n", 16385),
        ("n", True),
        ("n", 2.0),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", np.float32("inf")),
        ("temperature", "1"),
        ("top_p", 1.01),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 2.5),
        ("frequency_penalty", -2.5),
        ("repetition_penalty", 0),
        ("seed", 2**64),
        pytest.param("seed", 10**5000, id="seed-huge"),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("stop", ""),
        ("stop", [1]),
        ("stop", "x" * 1025),
        ("stop_token_ids", 5),
        ("logprobs", -2),
        ("logit_bias", [1]),
        ("logit_bias", {1: float("inf")}),
        ("allowed_token_ids", []),
        ("bad_words", [""]),
        ("thinking_token_budget", -2),
        ("thinking_token_budget", 8.0),
        ("ignore_eos", "no"),
        ("output_kind", "delta"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_value_is_a_value_error_that_names_its_field(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be"):
        SamplingParams(**{field: value})


def test_values_become_plain_python():
    params = SamplingParams(n=np.int64(2), top_p=np.float32(0.5), stop="a", seed=-1, stop_token_ids=np.arange(2))
    assert repr((params.n, params.top_p, params.stop, params.seed, params.stop_token_ids)) == repr(
        (2, 0.5, ["a"], None, [0, 1])
    )


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], logit_bias={1: 1.0})
    clone = params.clone()
    params.stop.append("b")
    params.logit_bias.clear()
    assert (clone.stop, clone.logit_bias) == (["a"], {1: 1.0})


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"block_size": 24},
        {"max_model_len": 0},
        {"max_num_seqs": "8"},
        {"gpu_memory_utilization": 90},
        {"kv_cache_tokens": 64, "kv_cache_memory_bytes": 2**20},
        {"skip_tokenizer_init": True, "tokenizer": "other"},
    ],
    ids=str,
)
def test_a_bad_engine_option_is_refused_by_name(options):
    with pytest.raises(StartupError, match=next(iter(options))):
        EngineOptions("model", **options)


@pytest.mark.parametrize(
    ("idle", "used"),
    [
        ({"model": ".", "revision": "v2"}, {"model": "org/name"}),
        ({"model": ".", "download_dir": "kept"}, {"tokenizer": "org/name"}),
        ({"model": ".", "speculative_model": "ngram", "hf_token": "t"}, {"speculative_model": "org/name"}),
        ({"tokenizer": ".", "tokenizer_revision": "v2"}, {"tokenizer": "org/name"}),
        ({"skip_tokenizer_init": True, "tokenizer_revision": "v2"}, {"skip_tokenizer_init": False}),
        ({"speculative_model": ".", "speculative_model_revision": "v2"}, {"speculative_model": "org/name"}),
        ({"num_speculative_tokens": 0, "speculative_model": "ngram"}, {"num_speculative_tokens": 1}),
        ({"max_log_len": 0}, {"enable_log_requests": True}),
    ],
    ids=str,
)
def test_an_option_that_the_others_leave_idle_gets_a_notice(idle, used):
    [notice] = EngineOptions(**{"model": "org/name"} | idle).without_effect()
    assert notice.startswith(f"{list(idle)[-1]} has no effect: ")
    assert EngineOptions(**{"model": "org/name"} | idle | used).without_effect() == []
