"""Choosing the fallback, loading for it, and the features that it has and lacks."""

import collections
import json
import logging
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from relight import LLM, SamplingParams, StartupError
from relight.bench.peer import TransformersPeer
from relight.core.collector import collector_paused
from relight.dropin.options import resolve
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_model
from relight.ops import kernels, reference
from tests.support.architectures import ARCHITECTURES, PlainOracle, save_tiny, worst_error
from tests.support.checkpoints import edited_copy, ids, save_llama
from tests.support.engines import LocalEngine, describe, made_up_ready, record
from tests.support.faults import Hook, hit, pid_of
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.quantized import FORMATS, STAYS_PACKED, quantized_copy

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)
PROMPTS = [{"prompt_token_ids": ids(length)} for length in (70, 9)]
OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, **rest):
        return super().forward(inputs_embeds=self.model.embed_tokens(input_ids).tanh(), **rest)
"""


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("neox"), "gpt_neox", num_hidden_layers=2)


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("olmoe"), "olmoe", num_hidden_layers=1)


def test_model_impl_forces_either_way(tiny, neox):
    def runs_through_transformers(folder, impl):
        return describe(folder, {"model_impl": resolve("m", {"model_impl": impl}).options.model_impl})[1].fallback

    assert not any(runs_through_transformers(tiny, impl) for impl in ("auto", "vllm", "relight"))
    assert runs_through_transformers(tiny, "transformers")
    assert runs_through_transformers(neox, "auto")
    with pytest.raises(StartupError, match=r"'GPTNeoXForCausalLM' .* not supported by Relight's own model code"):
        runs_through_transformers(neox, "vllm")
    with pytest.raises(StartupError, match="model_impl cannot be 'terratorch'"):
        runs_through_transformers(neox, "terratorch")


def test_it_is_chosen_with_a_notice_and_survives_a_kill(neox, tmp_path, monkeypatch, caplog):
    (hook := Hook(tmp_path)).install(monkeypatch)
    with (
        caplog.at_level(logging.WARNING),
        LLM(neox, device="cpu", skip_tokenizer_init=True, kv_cache_tokens=1024, standby=True) as llm,
    ):
        assert "no model code of its own for GPTNeoXForCausalLM, so it runs through transformers" in caplog.text
        hook.arm(
            "disarm(); os.kill(os.getpid(), signal.SIGKILL)",
            when="serving and step.chunks[0].start > 20 and step.num_tokens == 2",
        )
        outputs = llm.generate(PROMPTS, GREEDY, use_tqdm=False)
        assert llm.status()["restarts"] == 1
        assert llm.generate(PROMPTS, GREEDY, use_tqdm=False)[0].num_cached_tokens >= 64
    Oracle(neox).check_outputs(outputs)


@pytest.mark.slow
def test_a_standby_maps_the_keepers_weights(olmoe):
    """On the CPU a keeper holds the weights only in 16 bits. On a GPU it always does."""
    options = {"dtype": "bfloat16", "enable_prefix_caching": False, "kv_cache_tokens": 1024, "standby": True}
    with LLM(olmoe, device="cpu", skip_tokenizer_init=True, **options) as llm:
        [before], standby = llm.generate(PROMPTS[0], GREEDY, use_tqdm=False), pid_of(llm, "standby")
        hit(llm, "engine")
        [after] = llm.generate(PROMPTS[0], GREEDY, use_tqdm=False)
        assert pid_of(llm, "engine") == standby
    assert after.outputs[0].logprobs == before.outputs[0].logprobs
    [alone] = LocalEngine(olmoe, dtype="bfloat16").run([record(PROMPTS[0]["prompt_token_ids"], 4)])
    assert alone.tokens == after.outputs[0].token_ids[:4]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"prefill_instances": 1}, {"data_parallel_size": 2}], ids=["split", "replicas"])
def test_several_engines(neox, layout):
    with LLM(neox, device="cpu", skip_tokenizer_init=True, kv_cache_tokens=1024, **layout) as llm:
        Oracle(neox).check_outputs(llm.generate(PROMPTS, GREEDY, use_tqdm=False))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("neox", {"tensor_parallel_size": 2}, "tensor_parallel_size 2 cannot be used with GPTNeoXForCausalLM"),
        ("neox", {"decode_pipeline_parallel_size": 2}, "decode_pipeline_parallel_size 2 cannot be used"),
        ("olmoe", {"quantization": "fp8"}, "quantization 'fp8' cannot be used with OlmoeForCausalLM.*has experts"),
        ("neox", {"hf_overrides": {"hiden_size": 8}}, "hf_overrides has hiden_size"),
        ("neox", {"hf_overrides": {"rope_theta": 5.0}}, "give all of rope_parameters"),
        ("neox", {"hf_overrides": {"num_hidden_layers": 10**9}}, "num_hidden_layers is 1000000000"),
        (
            "neox",
            {"hf_overrides": {"architectures": ["GPTNeoXForTokenClassification"]}},
            "no such model that generates",
        ),
    ],
)
def test_what_does_not_work_is_refused_by_name(request, model, options, cause):
    with pytest.raises(StartupError, match=cause):
        describe(request.getfixturevalue(model), options)


def test_a_refusal_comes_before_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch_weights", lambda *_: pytest.fail("the weights were fetched"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba", "num_hidden_layers": 1}))
    with pytest.raises(StartupError, match=r"'mamba' .* `convolution` in backbone\.layers\.0\.mixer"):
        LLM(tmp_path, device="cpu")


def test_an_index_with_unknown_tensors_is_refused_before_the_download(olmoe, tmp_path):
    def index(*others):
        shards = dict.fromkeys([*load_file(olmoe / "model.safetensors"), *others], "model-1-of-1.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    shutil.copy(olmoe / "config.json", tmp_path)
    index()
    describe(tmp_path, {})
    index("model.layers.1.eh_proj.weight", EXPERT.replace("layers.0", "layers.1"))
    with pytest.raises(StartupError, match=r"OlmoeForCausalLM lacks: \S+1\.eh_proj\.weight, \S+1\.mlp\.experts\.7"):
        describe(tmp_path, {})
    describe(tmp_path, {"load_format": "dummy"})


@pytest.mark.skipif("exaone" not in ARCHITECTURES, reason="this release of transformers does not run it")
def test_a_makers_class_that_transformers_runs_with_anothers_needs_no_trust(tmp_path):
    saved = save_tiny(tmp_path / "saved", "exaone", num_hidden_layers=1)
    auto_map = {"AutoConfig": "own.ExaoneConfig", "AutoModelForCausalLM": "own.ExaoneForCausalLM"}
    folder = edited_copy(saved, tmp_path / "published", architectures=["ExaoneForCausalLM"], auto_map=auto_map)
    assert worst_error(folder, PlainOracle(saved), model_impl="auto") < NEAR_TIE
    with pytest.raises(StartupError, match="--trust-remote-code"):  # it may be anything that derives from Llama
        describe(folder, {"hf_overrides": {"model_type": "llama"}})


def test_what_early_releases_saved_is_loaded(tmp_path):
    saved = save_tiny(tmp_path / "saved", "opt", num_hidden_layers=1)
    old = {name: torch.ones(1) for name in ("decoder.version", "model.decoder.layers.0.self_attn.masked_bias")}
    folder = edited_copy(saved, tmp_path / "old", tensors=lambda stored: stored.update(old), return_dict=False)
    assert worst_error(folder, PlainOracle(saved)) < NEAR_TIE


def test_a_checkpoints_code_runs_only_when_it_is_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    mark, auto_map = tmp_path / "ran", {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    folder = edited_copy(tiny, tmp_path / "own", architectures=["OwnForCausalLM"], model_type="own", auto_map=auto_map)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        LocalEngine(folder)
    kernel = "someone/attention-kernel"  # transformers would fetch it
    known = edited_copy(
        folder, tmp_path / "known", architectures=["LlamaForCausalLM"], model_type="llama", attn_implementation=kernel
    )
    LocalEngine(known, model_impl="transformers")
    assert not mark.exists()
    assert worst_error(folder, PlainOracle(folder, trust_remote_code=True), trust_remote_code=True) < NEAR_TIE


@pytest.mark.slow
@pytest.mark.parametrize("dummy", [False, True])
def test_the_benchmarks_peer_runs_trusted_code_that_has_no_config_of_its_own(tiny, tmp_path, monkeypatch, dummy):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    folder = edited_copy(tiny, tmp_path / "own", architectures=["OwnForCausalLM"], auto_map=auto_map)
    code = OWN_CODE.format(mark=str(tmp_path / "ran")).replace("config_class = OwnConfig", "")
    (folder / "own.py").write_text(code)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        describe(folder, {})
    _, spec = describe(folder, {"trust_remote_code": True})
    peer = TransformersPeer(spec, made_up_ready(dtype="float32", device="cpu"), dummy=dummy)
    assert spec.architecture == type(peer._model).__name__ == "OwnForCausalLM"


EXPERT = "model.layers.0.mlp.experts.7.up_proj.weight"
DAMAGES = {
    "missing": (lambda stored: stored.pop("model.layers.0.self_attn.k_proj.weight"), "lacks .*k_proj.weight"),
    "unknown": (lambda stored: stored.update({"model.extra": torch.ones(1)}), "unknown tensors: model.extra"),
    "misshapen": (lambda stored: stored.update({"model.norm.weight": torch.ones(1)}), r"has shape \[1\]"),
    "twice": (lambda stored: stored.update({"norm.weight": torch.ones(64)}), "is stored twice"),
    "an expert missing": (lambda stored: stored.pop(EXPERT), "do not make .*gate_up_proj"),
    "an expert in integers": (lambda stored: stored.update({EXPERT: stored[EXPERT].char()}), "stored as torch.int8"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_loading_fails_closed(olmoe, tmp_path, damage):
    edit, cause = DAMAGES[damage]
    with pytest.raises(StartupError, match=cause):
        LocalEngine(edited_copy(olmoe, tmp_path, tensors=edit))


def test_a_head_that_differs_from_its_tied_embedding_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="the config ties them"):
        LocalEngine(edited_copy(tiny, tmp_path, tie_word_embeddings=True), model_impl="transformers")


@pytest.mark.parametrize("name", ["gptq-4-act-order", "fp8-at-load"])
def test_quantized_weights_equal_their_twin(tiny, tmp_path, name):
    packed, twin, options = quantized_copy(tiny, tmp_path, FORMATS[name])
    for platform in None, STAYS_PACKED:
        engine = LocalEngine(packed, model_impl="transformers", platform=platform, **options)
        engine.check_greedy(Oracle(twin), [ids(5), ids(70)], max_tokens=4)
    assert engine.ready.quantization


def test_a_head_under_another_name_stays_dense(neox, tmp_path):
    packed, twin, _ = quantized_copy(neox, tmp_path, FORMATS["fp8-tensor"])
    LocalEngine(packed).check_greedy(Oracle(twin), [ids(5)], max_tokens=4)


@pytest.mark.slow
def test_a_quantized_vision_tower_is_left_out(tmp_path):
    saved = save_tiny(tmp_path / "saved", "got_ocr2", num_hidden_layers=1)
    packed, twin, _ = quantized_copy(saved, tmp_path, FORMATS["fp8-tensor"])
    assert any("vision" in name and "scale" in name for name in load_file(packed / "model.safetensors"))
    assert worst_error(packed, PlainOracle(twin)) < NEAR_TIE


def test_it_takes_drafts_and_makes_them(neox, tmp_path):
    engine = LocalEngine(
        neox, speculative_model=str(shutil.copytree(neox, tmp_path / "draft")), adaptive_drafting=False
    )
    engine.check_greedy(Oracle(neox), [ids(5), ids(40)])
    assert engine.scheduler.speculation.counts.accepted_tokens > 10


def test_an_fp8_cache_gives_what_it_gives_relights_own_model(tiny):
    own, theirs = (
        LocalEngine(tiny, model_impl=impl, kv_cache_dtype="fp8").run([record(ids(20), 4)])[0]
        for impl in ("relight", "transformers")
    )
    assert theirs.logprobs == pytest.approx(own.logprobs, abs=NEAR_TIE)


def test_a_multimodal_config_takes_overrides_for_its_text(tmp_path):
    spec = describe_model(save_tiny(tmp_path, "got_ocr2"), {"num_hidden_layers": 1})
    assert spec.num_layers == 1
    assert any("vision_tower" in path for path in spec.fallback.unused)


def test_a_pass_leaves_no_tensor_to_the_garbage_collector(neox):
    """The collector is paused while graphs are captured, and each would keep its own copy."""
    engine, outputs = LocalEngine(neox), []
    for module in engine.engine.runner.model.modules():
        module.register_forward_hook(
            lambda _, __, out: outputs.append(weakref.ref(out)) if torch.is_tensor(out) else None
        )
    with collector_paused():
        engine.run([record(ids(9), 1)])
        assert len(outputs) > 10
        assert not any(each() is not None for each in outputs)


class Launches(TorchDispatchMode):
    """Stands for `Ops`, and counts its calls and the operations beside them that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts, self._inside = collections.Counter(), False

    def __getattr__(self, name):
        function = getattr(reference, name)

        def counted(*args):
            self.counts[name] += 1
            self._inside = True
            result = function(*args)
            self._inside = False
            return result

        return counted if callable(function) else function

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not self._inside and isinstance(result, torch.Tensor):
            given = {each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)}
            if func._schema.is_mutable or result.untyped_storage().data_ptr() not in given:
                self.counts[func.overloadpacket.__name__] += 1
        return result


def test_a_layer_of_llama_launches_two_additions_more_than_relights_own(tmp_path):
    def count(num_layers):
        folder, ops = save_llama(tmp_path / str(num_layers), num_hidden_layers=num_layers), Launches()
        engine = LocalEngine(folder, model_impl="transformers", dtype="bfloat16", platform={"ops": ops, **STAYS_PACKED})
        ops.counts.clear()
        with ops:
            engine.run([record(ids(3), 1), record(ids(1), 1)])
        return ops.counts

    assert count(2) - count(1) == {"norm": 2, "linear": 4, "rope_and_store": 1, "attention": 1, "add": 2}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests on a GPU run the kernels themselves")
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "qwen3"])
def test_the_kernels_take_what_the_model_gives_them(tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type, num_hidden_layers=2)
    engine = LocalEngine(folder, model_impl="transformers", platform={"ops": kernels, **STAYS_PACKED})
    [outcome] = engine.run([record(prompt := ids(5), 2)])
    assert outcome.logprobs == pytest.approx(PlainOracle(folder).chosen(prompt, outcome.tokens).tolist(), abs=NEAR_TIE)
