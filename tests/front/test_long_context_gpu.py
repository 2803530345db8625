"""Long sequences at full size, with random weights. Among them are two that ended other engines."""

import json
import math

import pytest
import torch

from relight.bench.workloads import SHAPES
from tests.support.checkpoints import byte_level_tokenizer, digits, ids, save_llama
from tests.support.engines import LocalEngine
from tests.support.oracle import Oracle
from tests.support.processes import Server

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < 80e9, reason="needs 80 GB"
    ),
]

GEMMA_3_27B = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,  # every sixth has no window
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


@pytest.fixture
def serve(tmp_path):
    def serve(shape, *flags, standby=False, **config):
        (model := tmp_path / "model").mkdir()
        (model / "config.json").write_text(json.dumps((SHAPES[shape] if shape else {}) | config))
        byte_level_tokenizer().save_pretrained(tmp_path / "tokenizer")
        own = f"--tokenizer={tmp_path / 'tokenizer'}", "--load-format=dummy", *["--no-standby"] * (not standby)
        return Server(f"{model}/", *own, *flags, device="cuda")

    return serve


def check_completion(server, prompt_tokens, max_tokens):
    settings = {"ignore_eos": True, "logprobs": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.complete(digits(prompt_tokens), max_tokens=max_tokens, **settings)
    logprobs = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (prompt_tokens, max_tokens)
    assert len(logprobs) == max_tokens
    assert all(map(math.isfinite, logprobs))
    assert server.status()["restarts"] == 0


def test_llama_2_13b_cut_to_4_layers_writes_21000_tokens_after_6495(serve):
    reported = "--swap-space=64", "--engine-use-ray", "--max-num-batched-tokens=60000"
    scaled = "--max-model-len=60000", '--rope-scaling={"type": "linear", "factor": 16.0}', "--kv-cache-tokens=60000"
    with serve("llama-13b", *reported, *scaled, num_hidden_layers=4) as server:
        body = {"prompt": digits(6495), "max_tokens": 21000, "ignore_eos": True, "logprobs": 0}
        reply = server.http.post("/generate", json=body, timeout=300).raise_for_status().json()
        assert len(reply["logprobs"][0]) == 21000
        assert server.status()["restarts"] == 0


def test_llama_2_13b_reads_27000_tokens(serve):
    with serve("llama-13b", '--rope-scaling={"type": "dynamic", "factor": 8.0}', "--max-model-len=27500") as server:
        check_completion(server, 27000, 500)


def test_falcon_7b_reads_8000_tokens(serve):
    with serve("falcon-7b", "--kv-cache-tokens=16K", rope_scaling={"type": "dynamic", "factor": 4.0}) as server:
        check_completion(server, 4000, 100)
        check_completion(server, 8000, 192)


def test_llama_8b_reads_128000_tokens(serve):
    with serve("llama-8b", "--kv-cache-tokens=131072") as server:
        check_completion(server, 128_000, 100)


def test_gemma_3_27b_fills_131072_positions_with_default_settings(serve):
    with serve(None, standby=True, **GEMMA_3_27B) as server:
        check_completion(server, 131_072 - 100, 100)
        print(server.log, server.status())


@pytest.mark.parametrize("shape", ["gemma4-31b", "gpt-oss-120b"])
def test_a_model_that_fills_most_of_the_card_reads_32000_tokens_with_default_settings(serve, shape):
    with serve(shape, standby=True) as server:
        check_completion(server, 32_000, 100)
        print(server.log, server.status())


def test_qwen3_8_27b_in_fp8_reads_200000_tokens(serve):
    with serve("qwen3.8-27b") as server:
        check_completion(server, 200_000, 100)


def test_qwen2_72b_in_4_bits_fills_20000_positions(serve):
    with serve("qwen2-72b", "--quantization=gptq", "--max-model-len=20000") as server:
        check_completion(server, 19_900, 100)
        print(server.status())


def test_position_128000_equals_transformers(tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 131072}
    folder = save_llama(tmp_path, dtype=torch.float16, rope_parameters=SHAPES["llama-8b"]["rope_parameters"], **sizes)
    engine = LocalEngine(folder, device="cuda", kv_cache_tokens=131072, max_num_seqs=2)
    engine.check_greedy(Oracle(folder, "cuda"), [ids(128_000)], tolerance=0.05)
