"""Every option of current vLLM is honoured, noticed or refused by name. `vllm.toml` lists them."""

import json
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from relight import EngineArgs, StartupError
from relight.core.options import EngineOptions
from relight.dropin.options import resolve
from relight.dropin.table import SPECULATIVE_CONFIG
from relight.server.options import ServerOptions
from tests.dropin.commands import checked, parser

VLLM = tomllib.loads((Path(__file__).parent / "vllm.toml").read_text())
FLAGS = {name: option for name, option in VLLM["options"].items() if option.get("only") != "keyword"}
KEYWORDS = {name: option for name, option in VLLM["options"].items() if option.get("only") != "flag"}
SAMPLES = {"int": 32, "float": 0.5, "str": "other", "list": ["3"], "json": {"other": 3}}
# Where a sample of the type would be a mistake in vLLM too.
VALUES = {
    "compilation_config": {"cudagraph_mode": "NONE"},
    "disable_access_log_for_endpoints": "/load",
    "logging_config": {"log_level": "debug"},
    "optimization_level": "0",
    "reasoning_config": {"reasoning_parser": "qwen3"},
    "reasoning_parser": "qwen3",
    "speculative_config": {"method": "ngram"},
    "structured_outputs_config": {"reasoning_parser": "qwen3"},
    "tool_call_parser": "hermes",
}
COMPANIONS = {"spec_tokens": {"spec_method": "ngram"}, "ssl_keyfile": {"ssl_certfile": "a.pem"}}
# These ask for what Relight does with no option.
ALWAYS_SO = {
    ("chat_template_content_format", "string"),
    ("distributed_executor_backend", "mp"),
    ("enable_prefix_caching", True),
    ("enable_request_id_headers", True),
    ("enable_server_load_tracking", True),
    ("load_format", "hf"),
    ("mamba_ssm_cache_dtype", "float32"),
    ("model_impl", "vllm"),
    ("tokenizer_mode", "hf"),
    ("tool_strict_level", "auto"),
}
DEFAULT = EngineOptions("m"), ServerOptions()


def words(name, value):
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"]


def all_words(given):
    return [word for name, value in given.items() for word in words(name, value)]


def other_values(name, option):
    """Values that vLLM takes, other than its default."""
    if option["type"] == "bool":
        return [not option.get("default")]
    if "choices" in option:
        return [choice for choice in option["choices"].split() if choice != option.get("default")]
    sample = VALUES.get(name, SAMPLES[option["type"]])
    return [sample + 1 if sample == option.get("default") else sample]


def outcome(name, value, check):
    try:
        *options, notices = check()
    except StartupError as error:
        return "refused" if name in str(error) or repr(value) in str(error) else f"refused with no name: {error}"
    if notices:
        [notice] = notices
        return "noticed" if notice.startswith(name) and " safe to drop: " in notice else f"a poor notice: {notice}"
    changed = any(found != default for found, default in zip(options, DEFAULT, strict=False))
    return "honoured" if changed or (name, value) in ALWAYS_SO else "passed over in silence"


def check_all_answered(outcomes):
    answered = "honoured", "noticed", "refused"
    assert {case: found for case, found in outcomes.items() if found not in answered} == {}
    by_name = {}
    for (name, _), found in outcomes.items():
        by_name[name] = min(by_name.get(name, found), found)
    print(Counter(by_name.values()), "each by its best value")


def test_every_flag_is_answered():
    outcomes = {}
    for name, option in FLAGS.items():
        for value in other_values(name, option):
            flags = all_words({name: value} | COMPANIONS.get(name, {}))
            outcomes[name, str(value)] = outcome(name, value, lambda flags=flags: checked(flags))
    check_all_answered(outcomes)


def test_every_keyword_is_answered():
    outcomes = {}
    for name, option in KEYWORDS.items():
        for value in other_values(name, option):
            given = {name: value} | COMPANIONS.get(name, {})
            assert getattr(EngineArgs("m", **given), name) == value
            outcomes[name, str(value)] = outcome(name, value, lambda given=given: resolve("m", given))
    check_all_answered(outcomes)


def test_all_of_vllms_defaults_together_are_taken():
    defaults = {name: option["default"] for name, option in FLAGS.items() if "default" in option}
    found = checked(all_words(defaults))
    given = {"hf_overrides": {}, "override_generation_config": {}, "disable_log_stats": False}
    assert found.engine == EngineOptions("m", **given, mm_processor_cache_gb=4, max_loras=1, max_lora_rank=16)
    assert found.server == ServerOptions(allowed_origins=[], shutdown_timeout=0)
    keywords = {name: option.get("default") for name, option in KEYWORDS.items()}
    assert resolve("m", keywords).options == found.engine


def test_the_word_none_is_a_default_of_none():
    optional = [name for name, option in FLAGS.items() if "default" not in option]
    given = {name for name in optional if FLAGS[name]["type"] not in ("bool", "list")}
    given -= {"hf_token", "served_model_name"}  # They do not take exactly one value.
    assert checked(all_words(dict.fromkeys(given, "None"))) == (*DEFAULT, [])


def test_every_short_flag_is_its_long_one():
    for name, option in FLAGS.items():
        if "also" in option:
            [long] = words(name, other_values(name, option)[0])
            short = [option["also"], *long.split("=", 1)[1:]]
            assert parser().parse_args(["serve", *short]) == parser().parse_args(["serve", long])


@pytest.mark.parametrize("config", ["structured_outputs_config", "reasoning_config", "logging_config"])
def test_every_key_of_a_config_is_answered(config):
    outcomes = {}
    for key in VLLM["keys"][config].split():
        flags = [f"--{config}.{key}=other"]
        outcomes[key, ""] = outcome(f"{config}.{key}", None, lambda flags=flags: checked(flags))
    check_all_answered(outcomes)


def test_every_key_of_the_speculative_config_has_a_rule():
    assert set(VLLM["keys"]["speculative_config"].split()) <= set(SPECULATIVE_CONFIG.keys)


@pytest.mark.parametrize("kind", ["tool_call_parser", "reasoning_parser"])
def test_a_parser_that_relight_lacks_is_refused_with_the_way_out(kind):
    taken, refusals = [], []
    for name in VLLM[f"{kind}s"].split():
        try:
            taken.append((name, getattr(checked(words(kind, name)).server, kind)))
        except StartupError as error:
            refusals.append((name, str(error)))
    assert len(taken) > 5
    assert all(name == found for name, found in taken)
    assert len(refusals) > 5
    for name, message in refusals:
        assert message.startswith(f"{kind} cannot be {name!r}: Relight has ")
        assert message.endswith("leave the flag out, and the format is picked from the chat template")


def test_every_variable_is_answered(monkeypatch):
    outcomes = {}
    for name in VLLM["variables"].split():
        with monkeypatch.context() as changed:
            changed.setenv(name, "debug" if name == "VLLM_LOGGING_LEVEL" else "2")
            outcomes[name, ""] = outcome(name, None, checked)
    unread = {case for case, found in outcomes.items() if found == f"a poor notice: Relight does not read {case[0]}"}
    print(len(unread), "are only named")
    check_all_answered({case: found for case, found in outcomes.items() if case not in unread})
