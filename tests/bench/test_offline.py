import json
import math

import msgspec
import pytest

from relight import LLM
from relight.bench.limit import KNOWN, Ceilings, limit_seconds
from relight.bench.offline import measure
from relight.bench.workloads import SHAPES, WORKLOADS, Workload
from relight.core.shard import Shard
from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from relight.front.checkpoint.config import describe_model
from relight.models import weights
from relight.ops import reference
from tests.support import surface
from tests.support.engines import LocalEngine, describe, made_up_ready
from tests.support.families import WINDOW, save_variant
from tests.support.processes import RELIGHT, run


def test_the_batch_workload_has_its_published_size():
    prompts, outputs = zip(*WORKLOADS["batch"].lengths(), strict=True)
    assert (len(prompts), sum(prompts), sum(outputs)) == (256, 142_507, 139_062)


def test_each_run_has_new_prompts_of_the_same_lengths():
    first, second = (WORKLOADS["cpu-batch"].prompts(number, 32000) for number in (0, 1))
    assert list(map(len, first)) == list(map(len, second))
    assert not {tuple(prompt[:16]) for prompt in first} & {tuple(prompt[:16]) for prompt in second}


def test_the_agents_share_a_prefix_that_is_new_in_each_run():
    first, second = (WORKLOADS["agents"].prompts(number, 32000) for number in (0, 1))
    assert {len(prompt) for prompt in first} == {16384 + 256}
    assert len({tuple(prompt[:16384]) for prompt in first + second}) == 2
    assert len({tuple(prompt[16384:]) for prompt in first}) == 64


def test_every_sample_of_a_prompt_is_generated_and_counted(tiny, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "samples", Workload(2, 20, 5, temperature=0.6, samples=3))
    asked, generate = [], LLM.generate
    monkeypatch.setattr(LLM, "generate", lambda *args, **named: asked.append(args[2]) or generate(*args, **named))
    [result] = measure(str(tiny), "tiny", ["samples"], 1, "transformers", False, {"device": "cpu"})
    assert [(params.n, params.max_tokens) for params in asked[-1]] == [(3, 5), (3, 5)]
    assert (result.prompt_tokens, result.output_tokens) == (40, 30)
    assert result.figure == pytest.approx(30 / result.seconds[0])


@pytest.mark.parametrize(
    ("shape", "name", "limit"),
    [
        ("llama-8b", "single", 213),
        ("llama-8b", "batch", 10_855),
        ("llama-8b", "prefill", 46_200),
        ("llama-8b", "long", 1.03),
        ("llama-8b", "agents", 6_330),
        ("llama-8b", "samples", 36_500),
        ("llama-1b", "single", 1_290),
        ("llama-1b", "batch", 56_150),
        ("gemma4-31b", "single", 51.85),
    ],
)
def test_the_limits_of_an_h100(shape, name, limit, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    spec = describe_model(tmp_path)
    count = sum(parameter.numel() for parameter in weights.build(spec, reference).parameters())
    sizes = {"num_active_parameters": count, "active_bytes": 2 * count}
    engine = made_up_ready(**sizes, dtype="bfloat16", cache_dtype="bfloat16")
    seconds = limit_seconds(spec, engine, WORKLOADS[name], KNOWN["NVIDIA H100 80GB HBM3", "bfloat16"])
    assert WORKLOADS[name].score(seconds) == pytest.approx(limit, rel=0.005)


@pytest.mark.parametrize(
    ("shape", "name", "limit"),
    [
        ("qwen3.8-27b", "single", 118),
        ("qwen3.8-27b", "prefill", 27_600),
        ("qwen3.6-35b-a3b", "single", 905),
        ("gpt-oss-20b", "single", 861),
        ("qwen3-30b-a3b", "single", 946),
        ("qwen3-30b-a3b", "batch", 10_100),
        ("gpt-oss-20b", "batch", 22_000),
    ],
)
def test_the_limits_of_quantized_models_on_an_h100(shape, name, limit, tmp_path):
    """`limit` leaves out the scales, which add a 32nd to a weight's bytes, and the delta rule's operations."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    options, spec = describe(tmp_path, {"load_format": "dummy", "dtype": "bfloat16"})
    blank = BlankModel(options, spec, choose_platform(options, spec, []))
    sizes = {name: getattr(blank, name) for name in ("num_active_parameters", "active_bytes", "expert_bytes")}
    engine = made_up_ready(**sizes, dtype="bfloat16", cache_dtype="bfloat16", fp8_activations="qwen" in shape)
    seconds = limit_seconds(spec, engine, WORKLOADS[name], KNOWN["NVIDIA H100 80GB HBM3", "bfloat16"])
    assert 0.97 * limit < WORKLOADS[name].score(seconds) < limit


def test_the_limit_counts_a_state_for_each_decode_and_attention_in_paged_layers_alone(tmp_path):
    spec = describe_model(save_variant(tmp_path, "qwen3.5"))
    outside = 2 * spec.vocab_size * spec.hidden_size
    sizes = {"num_active_parameters": outside, "active_bytes": 2 * outside}
    engine = made_up_ready(**sizes, dtype="bfloat16", cache_dtype="bfloat16")  # as if the layers had no weights
    entries, history = 3 * 4 * 16 * 16, 3 * 3 * (2 + 2 + 4) * 16  # in three layers

    operations = limit_seconds(spec, engine, Workload(1, 100, 1), Ceilings(math.inf, 1))
    assert operations == 100 * 6 * entries + 100**2 * 2 * 4 * 32
    read = limit_seconds(spec, engine, Workload(5, 100, 2), Ceilings(1, math.inf))
    assert read == outside + 5 * (4 * entries + 2 * history + 101 * 2 * 2 * 32 * 2)


def test_the_limit_counts_no_key_outside_a_window(tmp_path):
    spec = describe_model(save_variant(tmp_path, "mistral"))  # two layers with four heads of 64, and one KV head
    outside = 2 * spec.vocab_size * spec.hidden_size
    sizes = {"num_active_parameters": outside, "active_bytes": 2 * outside}
    engine = made_up_ready(**sizes, dtype="bfloat16", cache_dtype="bfloat16")

    pairs = sum(min(position + 0.5, WINDOW) for position in range(100))
    assert limit_seconds(spec, engine, Workload(1, 100, 1), Ceilings(math.inf, 1)) == 2 * 4 * 4 * 64 * pairs
    read = limit_seconds(spec, engine, Workload(5, 100, 2, shared_len=90), Ceilings(1, math.inf))
    assert read == outside + (5 * 11 + WINDOW - 11) * 2 * 2 * 64 * 2


def test_the_limit_counts_the_true_bytes_of_quantized_weights_and_cache_and_the_fp8_rate(tiny):
    spec, ceilings = describe_model(tiny), Ceilings(1e9, 1e12)
    dense, narrow = (
        msgspec.structs.replace(LocalEngine(tiny, dtype="bfloat16", **options).ready, device="cuda")
        for options in ({}, {"quantization": "fp8", "kv_cache_dtype": "fp8", "platform": {"fp8_gemms": True}})
    )
    entries, lines = 2 * 96 * (160 + 96 + 3 * 160), 2 * (160 + 96 + 2 * 160 + 96)
    assert narrow.num_parameters == dense.num_parameters
    assert dense.weight_bytes - narrow.weight_bytes == entries - 4 * lines

    def saved(lengths):
        workload = Workload(1, *lengths)
        return limit_seconds(spec, dense, workload, ceilings) - limit_seconds(spec, narrow, workload, ceilings)

    assert saved((100, 1)) == pytest.approx(100 * entries / ceilings.flops, rel=0.01)
    read = entries - 4 * lines + 101 * Shard(spec).kv_bytes_per_token(1)
    assert saved((100, 2)) - saved((100, 1)) == pytest.approx(read / ceilings.bytes_per_second)


def test_a_run_beside_transformers_is_printed_and_saved(tiny, tmp_path):
    flags = ["--workload=cpu-batch", "--runs=1", "--vs=transformers", "--device=cpu", "--json", tmp_path / "out.json"]
    status, output, _ = run([*RELIGHT, "bench", "offline", tiny, *flags])
    assert status == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    surface.check("File of bench offline", surface.keys(saved))
    [result] = saved["results"]
    assert result["figure"] == pytest.approx(result["output_tokens"] / result["seconds"][0])
    assert result["speedup"] == pytest.approx(result["figure"] / result["peer_figure"])
    assert result["share_of_limit"] == pytest.approx(result["figure"] / result["limit"])
    assert result["peak_memory_bytes"] > 0
    assert f"{result['figure']:,.1f} output tokens/s" in output
