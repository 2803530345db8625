"""Scripts written for vLLM, old and current, with only the package's name changed."""

import argparse
import asyncio
import json
import logging

import pytest
from relight.engine.arg_utils import AsyncEngineArgs
from relight.sampling_params import RequestOutputKind
from relight.utils import random_uuid

from relight import LLM, AsyncLLMEngine, EngineArgs, InvalidRequestError, SamplingParams, StartupError
from relight.core.options import EngineOptions
from relight.dropin.options import resolve
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.generation import read_generation_config
from tests.support.checkpoints import EOS, edited_copy, ids

GREEDY = SamplingParams(temperature=0, max_tokens=8)


def test_an_old_generate_wrapper(tiny, llm, caplog):
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = "--device cpu --engine-use-ray --tensor-parallel-size=1 --enable-log-requests --max-log-len 6"
    args = AsyncEngineArgs.from_cli_args(parser.parse_args([f"--model={tiny}/", *flags.split()]))
    args.max_model_len = 64

    async def texts():
        await engine.check_health()
        return [output.outputs[0].text async for output in engine.generate("a\n\x1b[2J, b", GREEDY, random_uuid())]

    async def aborted_before_it_starts():
        first = asyncio.create_task(anext(outputs := engine.generate("b", GREEDY, "early")))
        await asyncio.sleep(0)
        await engine.abort("early")
        return [output.outputs[0].finish_reason for output in [await first] + [each async for each in outputs]]

    with caplog.at_level(logging.INFO), AsyncLLMEngine.from_engine_args(args) as engine:
        assert asyncio.run(texts())[-1] == llm.generate("a\n\x1b[2J, b", GREEDY, use_tqdm=False)[0].outputs[0].text
        assert asyncio.run(aborted_before_it_starts()) == ["abort"]
        assert engine.model_config.max_model_len == 64
    assert any(message.startswith("engine_use_ray has no effect and is safe to drop: ") for message in caplog.messages)
    [logged, _] = [message for message in caplog.messages if message.startswith("request")]
    assert r": 'a\n\x1b[2J' with SamplingParams(" in logged


def test_the_loop_of_add_request_and_step(llm):
    engine, texts = llm.llm_engine, {"0": "", "1": ""}
    for name in "012":
        engine.add_request(name, ids(5, name), SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA))
    with pytest.raises(InvalidRequestError, match="in use"):
        engine.add_request("0", "a", GREEDY)
    engine.abort_request(["2", "unknown"])
    assert engine.get_num_unfinished_requests() == 2
    while engine.has_unfinished_requests():
        for output in engine.step():
            texts[output.request_id] += output.outputs[0].text
    assert engine.step() == []
    whole = llm.generate(None, SamplingParams(temperature=0), [ids(5, name) for name in texts], False)
    assert list(texts.values()) == [output.outputs[0].text for output in whole]


def test_resetting_the_prefix_cache(llm):
    def cached():
        return llm.generate(ids(50, 3), GREEDY, use_tqdm=False)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached(), cached()] == [0, 49, True, 0, 49]


@pytest.mark.parametrize(("keep", "kept"), [(5, 5), (-1, 1023)])
@pytest.mark.parametrize("repeats", [1000, 100_000])
def test_a_truncated_prompt_keeps_its_end(llm, keep, kept, repeats):
    prompt = "The sky " * repeats + "is blue"
    [output] = llm.generate(prompt, SamplingParams(max_tokens=1, truncate_prompt_tokens=keep), use_tqdm=False)
    assert output.prompt_token_ids == [llm.tokenizer.hf.bos_token_id, *llm.tokenizer.encode(prompt[-9000:])[1 - kept :]]


def test_what_lm_eval_passes_is_taken_and_what_is_not_built_is_refused_by_name(tiny, llm):
    passed = {"enable_lora": False, "max_lora_rank": 16, "tokenizer_mode": "auto", "tensor_parallel_size": 1}
    options, notices = resolve("m", passed)
    assert (options, notices) == (EngineOptions("m", max_lora_rank=16), [])
    assert options.without_effect() == ["max_lora_rank has no effect: enable_lora is not set"]
    synonyms = {"use_dummy_weights": True, "kv_offloading_size": 2}
    assert resolve("m", synonyms) == (EngineOptions("m", load_format="dummy", swap_space=2), [])
    for name, value in ("quantization", "bitsandbytes"), ("kv_cache_dtype", "fp8_e5m2"):
        with pytest.raises(StartupError, match=f"{name} .*{value}"):
            LLM(tiny, **{name: value})
    with pytest.raises(InvalidRequestError, match="lora_request"):
        llm.generate("a", lora_request=object())
    with pytest.raises(TypeError, match="no option 'colour'"):
        EngineArgs(tiny, colour=1)


def test_overrides_replace_the_configs_values(tiny, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 512
    copy = edited_copy(tiny, tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    spec = describe_model(copy, overrides={"max_position_embeddings": 2048, "rope_scaling": scaling})
    assert (spec.max_positions, spec.rope.factor, spec.rope.native, spec.rope.rope_theta) == (2048, 2, 512, 77)
    assert describe_model(copy, overrides={"rope_theta": 5.0}).rope.rope_theta == 5
    with pytest.raises(StartupError, match="hf_overrides has max_positions"):
        describe_model(copy, overrides={"max_positions": 1})


def test_where_the_sampling_defaults_come_from(tiny, tmp_path):
    copy = edited_copy(tiny, tmp_path)
    (copy / "generation_config.json").write_text(json.dumps({"top_k": 3, "eos_token_id": [EOS, 9]}), "utf-8-sig")
    spec = describe_model(copy)
    assert read_generation_config(spec, "auto", {"top_p": 0.5}).sampling == {"top_p": 0.5, "top_k": 3}
    neutral = read_generation_config(spec, "vllm")
    assert (neutral.sampling, neutral.eos_ids) == ({}, {EOS, 9})
    assert read_generation_config(describe_model(tiny), str(copy)).sampling == {"top_k": 3}
    for source, overrides in ("auto", {"top_p": 2}), ("auto", {"topp": 1}), (str(tmp_path / "none"), None):
        with pytest.raises(StartupError, match=r"override_generation_config|none/generation_config"):
            read_generation_config(spec, source, overrides)
    with pytest.raises(StartupError, match="cannot use override_generation_config: max_new_tokens must be"):
        read_generation_config(spec, "auto", {"max_new_tokens": -1})
