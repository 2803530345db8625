"""Which checkpoints are served as pooling models, and what is refused before any weight is read."""

import shutil

import pytest

from relight import StartupError
from relight.dropin.options import resolve
from relight.front.checkpoint.pooling import describe_pooling, pooling_notices
from tests.support.pooling import add_modules, pooled_by, save_model

MEAN = pooled_by("mean")
TWO_TOKENS = {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    architectures = "BertModel", "BertForSequenceClassification", "Qwen3ForCausalLM"
    return {each: save_model(tmp_path_factory.mktemp(each), each) for each in architectures}


@pytest.fixture
def describe(saved, tmp_path):
    def describe(architecture, modules=None, **options):
        folder = shutil.copytree(saved[architecture], tmp_path / "model")
        if modules:
            add_modules(folder, *modules)
        return describe_pooling(folder, resolve(str(folder), options).options)

    return describe


@pytest.mark.parametrize(
    ("architecture", "modules", "options", "expected"),
    [
        ("Qwen3ForCausalLM", None, {}, None),
        ("Qwen3ForCausalLM", [MEAN], {"runner": "generate"}, None),
        ("Qwen3ForCausalLM", [MEAN], {"task": "generate"}, None),
        ("Qwen3ForCausalLM", [MEAN], {}, ("embed", "mean", False, 48)),
        ("Qwen3ForCausalLM", None, {"task": "embed"}, ("embed", "lasttoken", True, 48)),
        ("Qwen3ForCausalLM", None, {"hf_overrides": TWO_TOKENS}, ("classify", "lasttoken", True, 1)),
        ("BertModel", None, {}, ("embed", "cls", True, 48)),
        (
            "BertModel",
            [("Pooling", {"pooling_mode_max_tokens": True}), ("Normalize", None)],
            {},
            ("embed", "max", True, 48),
        ),
        (
            "BertModel",
            [MEAN],
            {"override_pooler_config": {"pooling_type": "CLS", "normalize": True}},
            ("embed", "cls", True, 48),
        ),
        ("BertForSequenceClassification", None, {}, ("classify", "cls", True, 2)),
        ("BertForSequenceClassification", None, {"convert": "embed"}, ("embed", "cls", True, 48)),
    ],
)
def test_the_task_follows_from_the_checkpoint_and_the_options(describe, architecture, modules, options, expected):
    spec = describe(architecture, modules, **options)
    assert expected == (spec and (spec.pooler.task, *spec.pooler.modes, spec.pooler.use_activation, spec.pooler.size))


def dense(**config):
    return "Dense", {"in_features": 48, "out_features": 8} | config


@pytest.mark.parametrize(
    ("architecture", "modules", "options", "words"),
    [
        ("BertModel", None, {"runner": "generate"}, "is an encoder"),
        ("BertModel", None, {"convert": "classify"}, "has no classifier"),
        ("BertModel", None, {"speculative_model": "ngram"}, "speculative_model cannot be used with a pooling model"),
        ("BertModel", None, {"prefill_instances": 1}, "prefill_instances cannot be used"),
        ("BertModel", None, {"model_impl": "transformers"}, "only generates"),
        ("BertModel", None, {"pooler_config": {"pooling_type": "ALL"}}, "CLS, MEAN or LAST"),
        ("BertModel", None, {"pooler_config": {"step_tag_id": 1}}, "'step_tag_id', which is not supported"),
        ("BertModel", None, {"pooler_config": {"dimensions": 49}}, "dimensions must be"),
        ("BertModel", None, {"hf_overrides": {"auto_map": {"AutoModel": "own.Model"}}}, "own code"),
        ("BertModel", [MEAN], {"hf_overrides": {"architectures": ["MPNetModel"]}}, "MPNetModel cannot be served"),
        ("BertModel", [MEAN, ("LayerNorm", None)], {}, "Transformer, Pooling, LayerNorm"),
        ("BertModel", [pooled_by("median")], {}, "median"),
        ("BertModel", [MEAN, dense(in_features=47)], {}, "2_Dense takes 47 features"),
        ("BertModel", [MEAN, dense(activation_function="my.Own")], {}, "'my.Own' is not supported"),
        ("Qwen3ForCausalLM", None, {"pooler_config": {"pooling_type": "MEAN"}}, "add --runner pooling"),
        ("Qwen3ForCausalLM", None, {"runner": "pooling", "convert": "none"}, "made to generate"),
        ("Qwen3ForCausalLM", None, {"runner": "generate", "convert": "embed"}, "cannot be used with runner"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(describe, architecture, modules, options, words):
    with pytest.raises(StartupError, match=words):
        describe(architecture, modules, **options)


def test_options_without_a_use_get_a_notice(describe):
    options = resolve("m", {"kv_cache_tokens": 64, "max_logprobs": 3}).options
    assert pooling_notices(describe("BertModel"), options) == [
        "max_logprobs has no effect: a pooling model samples nothing",
        "kv_cache_tokens has no effect: an encoder has no KV cache",
    ]
