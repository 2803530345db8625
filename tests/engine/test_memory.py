import pytest

from relight import StartupError
from relight.core.options import EngineOptions
from relight.engine.start.memory import CUDA_CONTEXT, GPU_SLACK, GiB, MiB, gpu_room, plan_blocks
from tests.support.engines import LocalEngine


def cache_bytes(free=63 * GiB, **settings):
    options = EngineOptions("model", **settings)
    room = gpu_room(options, total=80 * GiB, free=free, held=16 * GiB, weights=16 * GiB, worst_step=2 * GiB)
    return plan_blocks(options, room, 64, 8 * MiB, 8) * 8 * MiB


def test_the_engine_stays_within_its_share_of_the_card():
    used = cache_bytes(gpu_memory_utilization=0.5) + 18 * GiB + CUDA_CONTEXT + GPU_SLACK
    assert 40 * GiB - 16 * MiB <= used <= 40 * GiB


def test_memory_that_another_process_frees_or_takes_during_the_start_gives_a_safe_budget():
    assert cache_bytes(free=64 * GiB) == cache_bytes(free=60 * GiB)
    assert 17 * GiB < cache_bytes(free=20 * GiB) < 18 * GiB
    with pytest.raises(StartupError, match=r"no memory is left for the KV cache: .* other processes hold 62.25 GiB"):
        cache_bytes(free=GiB)


def test_a_size_overrides_the_default_share_but_not_a_given_one():
    assert cache_bytes(kv_cache_memory_bytes=58 * GiB) == 58 * GiB
    with pytest.raises(StartupError, match=r"--gpu-memory-utilization 0\.9 allows 72\.00 GiB; ask for at most"):
        cache_bytes(kv_cache_memory_bytes=58 * GiB, gpu_memory_utilization=0.9)


def test_a_small_cache_lowers_the_default_length_limit_and_says_so(tiny):
    ready = LocalEngine(tiny, kv_cache_tokens=512).ready
    assert ready.max_model_len == 512
    assert ready.notices == ["max_model_len is lowered from 1024 to 512, the KV cache's size"]


def test_a_length_past_the_positions_of_the_model_is_refused(tiny):
    with pytest.raises(StartupError, match="60000 exceeds this model's 1024 positions"):
        LocalEngine(tiny, max_model_len=60000)
