"""The options of speculative decoding, in all of their spellings."""

import json
import shlex
from pathlib import Path

import pytest

from relight import EngineArgs, StartupError
from relight.cli import build_parser
from relight.cli.serve import with_config
from relight.core.options import EngineOptions
from relight.dropin.flags import given_engine_options
from relight.dropin.options import resolve

LOOKUP = EngineOptions("m", speculative_model="ngram", num_speculative_tokens=5)


def from_keywords(**given):
    options, notices = resolve("m", given)
    return options, notices + options.without_effect()


def from_flags(flags):
    return from_keywords(**given_engine_options(with_config(build_parser().parse_args(["serve", *shlex.split(flags)]))))


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-model [ngram] --num-speculative-tokens 5",
        "--spec-model ngram --spec-tokens 5",
        "--spec-method ngram --spec-tokens 5",
        """--speculative_config '{"method": "ngram", "num_speculative_tokens": 5, "model": null}'""",
        """-sc '{"model": "[ngram]", "method": "ngram"}' --speculative-model ngram --spec-tokens 5""",
    ],
)
def test_every_generation_of_flags_means_the_same(flags):
    assert from_flags(flags) == (LOOKUP, [])


@pytest.mark.parametrize(
    "content",
    [
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 5",
        """speculative_config: '{"model": "ngram", "num_speculative_tokens": 5}'""",
        "speculative-model: [ngram]\nspec-tokens: 5",
    ],
)
def test_so_does_a_config_file(content, tmp_path):
    (tmp_path / "config.yaml").write_text(content)
    assert from_flags(f"--config {tmp_path}/config.yaml") == (LOOKUP, [])


@pytest.mark.parametrize(
    ("config", "drafter", "count"),
    [
        ({"method": "mtp"}, "mtp", 3),
        ({"method": "mtp", "model": "m", "num_speculative_tokens": 1}, "mtp", 1),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, "mtp", 2),
        ({"method": "qwen3_5_mtp"}, "mtp", 3),
        ({"method": "mtp", "model": "m-assistant"}, "m-assistant", 4),
        ({"method": "gemma4_mtp", "model": "m-assistant"}, "m-assistant", 4),
        ({"method": "dflash", "model": "m-DFlash2", "num_speculative_tokens": 7}, "m-DFlash2", 7),
    ],
)
def test_the_methods_of_heads(config, drafter, count):
    options, notices = from_keywords(speculative_config=config)
    assert (options.speculative_model, options.max_drafts, notices) == (drafter, count, [])


def test_each_key_of_the_config_reaches_its_option():
    config = {"model": Path("small"), "method": "draft_model", "quantization": "fp8", "revision": "v2"}
    config |= {"max_model_len": 99, "disable_by_batch_size": 8, "adaptive": False}
    given = vars(EngineArgs("m", speculative_config=config, revision="v1", tokenizer="words"))
    options, notices = from_keywords(**{name: value for name, value in given.items() if name != "model"})
    assert (options.speculative_max_model_len, options.speculative_disable_by_batch_size, notices) == (99, 8, [])
    draft = options.for_draft()
    assert (draft.model, draft.revision, draft.quantization, draft.tokenizer) == ("small", "v2", "fp8", None)
    assert (options.adaptive_drafting, options.revision, options.quantization) == (False, "v1", None)
    text = json.dumps({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 7})
    assert from_keywords(speculative_config=text)[0].ngram_lengths == range(3, 8)
    assert (EngineArgs("m").speculative_config, EngineArgs("m").adaptive_drafting) == (None, True)


def test_what_has_no_effect_gets_a_notice():
    assert from_keywords(num_speculative_tokens=0)[1] == []
    options, notices = from_keywords(spec_model="small", spec_tokens=0)
    assert (options.max_drafts, options.for_draft()) == (0, None)
    assert notices == ["speculative_model has no effect: num_speculative_tokens is 0"]
    _, notices = from_flags(
        """-sc '{"model": "small", "disable_logprobs": true}' --spec-decoding-acceptance-method rejection_sampler"""
        " -spec-draft-tp 2"
    )
    named = {notice.split(" has no effect")[0] for notice in notices}
    assert named == {
        "spec_decoding_acceptance_method",
        "speculative_config.disable_logprobs",
        "speculative_draft_tensor_parallel_size",
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            """-sc '{"method": "eagle3", "model": "x", "parallel_drafting": true}'""",
            "cannot be 'eagle3': .* not supported",
        ),
        ("--spec-method deepseek_mtp", "spec_method cannot be 'deepseek_mtp': .* not supported"),
        ("--spec-method dflash", "'dflash' needs a model"),
        ("--spec-method mtp --spec-model ngram", "'mtp' needs a model"),
        ("--spec-method mtp --speculative-model-quantization fp8", "quantization needs a draft model"),
        ("""-sc '{"method": ["ngram"]}'""", "is not supported"),
        ("""-sc '{"model": "x", "num_tokens": 3}'""", "has 'num_tokens', which nothing would use"),
        ("""-sc '{"model": "x", "num_speculative_tokens": "3"}'""", "num_speculative_tokens must be an integer"),
        ("""-sc '{"model": "x\\n"}'""", "speculative_model must be a hub id"),
        ("""-sc '{"model": "x"}' --spec-model y""", "speculative_config.model is 'x', but spec_model is 'y'"),
        ("--spec-model x --spec-tokens 2 --num-speculative-tokens 3", "is 3, but spec_tokens is 2"),
        ("--spec-method ngram --spec-model x", "uses no model, but 'x' is given"),
        ("--spec-method draft_model", "needs a model"),
        ("--spec-method draft_model --spec-model [ngram]", "needs a model"),
        ("--spec-tokens 0 --speculative-max-model-len 9", "speculative_max_model_len would have no effect"),
        ("--spec-tokens 0 --no-adaptive-drafting", "adaptive_drafting would have no effect"),
        ("--spec-model x --ngram-prompt-lookup-min 2", "lookup_min needs speculative_model 'ngram'"),
        ("--spec-model ngram --speculative-model-quantization fp8", "quantization needs a draft model"),
        ("--speculative-model-revision v2", "revision needs a draft model"),
        ("--spec-model ngram --ngram-prompt-lookup-min 4 --ngram-prompt-lookup-max 3", "min 4 is above .*max 3"),
        ("--spec-model ngram --ngram-prompt-lookup-min 1m", "lookup_min must be at most 64"),
        ("--spec-model ngram --spec-tokens 16", "must be at most 15, got 16"),
    ],
)
def test_a_mistake_is_refused_by_name(flags, words):
    with pytest.raises(StartupError, match=words):
        from_flags(flags)


@pytest.mark.parametrize("config", ["{", 5, [("model", "x")]])
def test_a_config_must_be_a_mapping_or_its_text(config):
    with pytest.raises(StartupError, match=r"speculative_config .* JSON"):
        from_keywords(speculative_config=config)
