"""Speculative decoding at full size on an H100, with random weights."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from relight import LLM
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.faults import Hook
from tests.support.invariance import check_identical, generate, generate_alone, requests
from tests.support.processes import Server
from tests.support.streams import Streams
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]


def save_shape(folder, shape, **config):
    (folder / shape).mkdir()
    (folder / shape / "config.json").write_text(json.dumps(SHAPES[shape] | config))
    return folder / shape


class TestInvariance:
    @pytest.fixture(scope="class")
    def hook(self, tmp_path_factory):
        return Hook(tmp_path_factory.mktemp("hook"))

    @pytest.fixture(scope="class")
    def engines(self, hook, tmp_path_factory):
        target, draft = (save_shape(tmp_path_factory.mktemp("shape"), shape) for shape in ("llama-8b", "llama-1b"))
        common = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 5000}
        common |= {"kv_cache_tokens": 16_000, "max_num_batched_tokens": 2048}
        kinds = {
            "plain": {},
            "model": {"speculative_model": draft, "adaptive_drafting": False, "standby": True},
            "ngram": {"speculative_model": "ngram", "adaptive_drafting": False, "num_speculative_tokens": 15},
        }
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
            hook.install(patch)
            started = list(pool.map(lambda options: LLM(target, **common, **options), kinds.values()))
        yield dict(zip(kinds, started, strict=True))
        for llm in started:
            llm.close()

    @pytest.fixture(scope="class")
    def expected(self, engines):
        return generate(engines["plain"], *requests(), "plain")

    @pytest.mark.parametrize("drafter", ["model", "ngram"])
    def test_drafting_changes_no_token_and_no_logprob(self, engines, expected, drafter):
        llm = engines[drafter]
        check_identical(generate(llm, *requests(), "together"), expected)
        check_identical(generate_alone(llm), expected)
        print(counts := llm.status()["speculation"])
        assert 100 < counts["accepted_tokens"] < counts["draft_tokens"]

    def test_nor_does_a_take_over_in_the_middle_of_a_round(self, engines, expected, hook):
        llm, late = engines["model"], "serving and step.is_round and max(c.sequence_id for c in step.chunks) % 9 == 0"
        hook.arm(f"disarm(); runner._run(step, None, None); os.kill(os.getpid(), {signal.SIGKILL.value})", when=late)
        check_identical(generate(llm, *requests(), "killed"), expected)
        print((status := llm.status())["last_recovery"])
        assert status["restarts"] == 1


def test_qwen2_72b_in_4_bits_drafted_by_7b_in_8_serves_bursts_of_long_prompts(tmp_path):
    """This ran vLLM out of memory, on two cards."""

    def gptq(shape, bits):
        config = {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": False, "sym": True}
        return save_shape(tmp_path, shape, quantization_config=config)

    reported = (
        "--served-model-name qwen --disable-log-requests --kv-cache-dtype auto --gpu-memory-utilization 0.95 "
        f"--enable-prefix-caching --use-v2-block-manager --speculative-model {gptq('qwen2-7b', 8)} "
        "--num-speculative-tokens 5 --max-model-len 20000"
    )
    own = "--load-format=dummy", "--skip-tokenizer-init", "--no-adaptive-drafting"
    rng, shared = random.Random(0), ids(9000, vocab=150_000)
    heavy = {"top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05, "logprobs": 5, "ignore_eos": True, "max_tokens": 48}

    def burst(number):
        prompts = [ids(19_952, number, 150_000), *(shared + ids(length, number) for length in (10_000, 3000, 500))]
        prompts += [shared[:2000] + ids(rng.randint(20, 700), (number, chat)) for chat in range(60)]
        return Streams(server, [heavy | {"prompt": prompt} for prompt in prompts])

    with Server(gptq("qwen2-72b", 4), *reported.split(), *own, device="cuda") as server:
        bursts = []
        for number in range(3):
            bursts.append(burst(number))
            time.sleep(8)
        ends = [(len(tokens), reason) for streams in bursts for _, tokens, reason in streams.outputs()]
        assert server.idle()
        print(status := server.status())
        free, total = torch.cuda.mem_get_info()
    assert ends == [(48, "length")] * 192
    assert (status["restarts"], status["retried_steps"]) == (0, 0)
    assert status["speculation"]["draft_tokens"] > 10_000
    print(f"{1 - free / total:.1%} of the card in use")
    assert status["peak_memory_bytes"] < 0.95 * total
