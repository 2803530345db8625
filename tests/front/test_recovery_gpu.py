"""Recovery on a GPU, with models of published shapes. The times are those promised for an H100."""

import itertools
import json
import os
import signal
import time

import psutil
import pytest
import torch

from relight import LLM, SamplingParams
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.faults import Hook, hit, pid_of
from tests.support.processes import Server, wait_until
from tests.support.streams import Streams, check_nothing_lost, start_streams
from tests.support.take_over import take_over

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and "H100" not in torch.cuda.get_device_name(), reason="needs an H100"
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("llama-8b")).joinpath("config.json").write_text(json.dumps(SHAPES["llama-8b"]))
    return folder


class TestTakeOver:
    """The cases share a server, whose cache and host tier fill up as they go."""

    @pytest.fixture(scope="class", params=["llama-8b", "qwen3.8-27b"])
    @classmethod
    def shape(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, shape, tmp_path_factory):
        (folder := tmp_path_factory.mktemp("model")).joinpath("config.json").write_text(json.dumps(SHAPES[shape]))
        hook, flags = Hook(folder), ["--load-format=dummy", "--skip-tokenizer-init", "--max-model-len=32768"]
        with Server(folder, *flags, device="cuda", env=hook.env) as server:
            server.hook, server.expected = hook, {}
            for_states = 0 if shape == "llama-8b" else 7500  # in tokens that would take as much memory
            server.num_long_streams = server.status()["kv"]["total_tokens"] // (30_500 + for_states)
            yield server

    def bodies(self, server, load):
        """Return the requests, and their outputs with no fault."""
        count, length = (64, 1000) if load == "short" else (server.num_long_streams, 30_000)
        settings = {"max_tokens": 300, "ignore_eos": True, "logprobs": 0, "temperature": 1}
        bodies = [{"prompt": ids(length, (load, n), 10000), "seed": n} | settings for n in range(count)]
        if load not in server.expected:
            server.expected[load] = Streams(server, bodies).outputs()
        return bodies, server.expected[load]

    @pytest.mark.parametrize(("load", "fault"), list(itertools.product(["short", "long"], ["assert", "kill"])))
    def test_streams_move_again_quickly(self, server, load, fault, tmp_path):
        bodies, expected = self.bodies(server, load)
        outcome = take_over(server, server.hook, bodies, fault, tmp_path / "recomputed")
        print(f"MEASURED {len(bodies)} {load} streams, {fault}:", *outcome[1:], server.status()["kv"])
        assert ("device-side assert" if fault == "assert" else "SIGKILL") in outcome.recovery["cause"]
        assert outcome.outputs == expected
        assert (outcome.most_recomputed <= 64, outcome.idle_hit >= 128) == (True, True)
        assert outcome.longest_pause <= 0.35

    def test_nothing_damaged_is_trusted(self, server, tmp_path):
        (bodies, expected), before = self.bodies(server, "short"), server.status()["recomputed_tokens"]
        assert take_over(server, server.hook, bodies, "damage", tmp_path / "recomputed").outputs == expected
        assert server.status()["recomputed_tokens"] - before > 3 * 800


class TestServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, tmp_path_factory):
        hook, shared_before = Hook(tmp_path_factory.mktemp("hook")), set(os.listdir("/dev/shm"))
        with Server(folder, "--load-format=dummy", "--skip-tokenizer-init", device="cuda", env=hook.env) as server:
            server.hook, server.shared_before = hook, shared_before
            yield server

    def test_a_lowered_memory_cap_is_met_with_smaller_steps(self, server):
        before, running = server.status(), start_streams(server, 16).moving()
        # Less than a step of the server's 2,048 tokens takes.
        cap = "(torch.cuda.memory_reserved() + 96 * 2**20) / torch.cuda.mem_get_info()[1]"
        server.hook.arm(f"disarm(); torch.cuda.empty_cache(); torch.cuda.set_per_process_memory_fraction({cap})")
        arriving = start_streams(server)
        running.join()
        check_nothing_lost(server, arriving)
        check_nothing_lost(server, running)
        print(f"MEASURED retried steps: {server.status()['retried_steps']}")
        assert server.status()["retried_steps"] > before["retried_steps"]
        assert server.status()["restarts"] == before["restarts"]
        capped = hit(server, "engine")  # lest the next test have steps this small
        wait_until(lambda: pid_of(server, "engine") != capped)

    @pytest.mark.parametrize("fault", ["killed keeper", "damaged weights"])
    def test_the_whole_group_starts_cold_and_loses_nothing(self, server, fault):
        probe = {"prompt": ids(50), "temperature": 0, "logprobs": 1, "cache_salt": fault}
        expected, keeper = server.complete(**probe)["choices"], pid_of(server, "keeper")
        pid_of(server, "standby")
        streams = start_streams(server).moving()
        if fault == "killed keeper":
            hit(server, "keeper")
        else:
            server.hook.arm("disarm(); runner.model.lm_head.weight[7].fill_(1); torch.cuda.synchronize(); os._exit(1)")
        check_nothing_lost(server, streams)
        print(f"MEASURED {fault}:", server.status()["last_recovery"])
        assert pid_of(server, "keeper") != keeper
        assert server.complete(**probe)["choices"] == expected

    def test_a_killed_front_leaves_no_child_and_no_shared_memory(self, server):
        hit(server, "keeper", signal.SIGSTOP)
        lost = hit(server, "standby")
        wait_until(lambda: pid_of(server, "standby") != lost)  # a frozen keeper goes on keeping
        start_streams(server, 4, 5000).moving()
        psutil.Process(server.process.pid).kill()
        wait_until(lambda: not server.survivors(), 10)
        assert (server.sockets_left(), set(os.listdir("/dev/shm")) - server.shared_before) == ([], set())


def test_the_host_tier_outlives_its_engine_and_a_frozen_keeper_stalls_no_stream(folder):
    def complete(seed):
        reply = server.complete(ids(8000, seed, 10000), max_tokens=1, temperature=0, logprobs=0)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = "--load-format=dummy", "--skip-tokenizer-init", "--kv-cache-tokens=16384", "--swap-space=8"
    with Server(folder, *flags, device="cuda") as server:
        pid_of(server, "standby")
        keeper = hit(server, "keeper", signal.SIGSTOP)
        for seed in range(10, 13):  # These want the first slabs.
            complete(seed)
        os.kill(keeper, signal.SIGCONT)
        streams = start_streams(server, 1, 500).moving()
        for seed in range(13, 16):
            complete(seed)
        [reply] = streams.join()
        print(f"MEASURED longest gap while the tier grows: {max(b - a for a, b in itertools.pairwise(reply.times))} s")
        (expected, _), *_ = [complete(seed) for seed in range(4)]
        assert server.status()["restarts"] == 0
        lost = hit(server, "engine")
        wait_until(lambda: pid_of(server, "engine") != lost)
        time.sleep(2)
        print("MEASURED with a full host tier:", server.status()["last_recovery"])
        assert complete(0) == (expected, 8000 - 64)  # The key that finds all but a prompt's last token is not sealed.
        assert server.status()["restored_tokens"] >= 8000 - 64


def test_restoring_8000_tokens_is_4_times_as_fast_as_computing_them(folder):
    def timed(seed):
        prompt, began = ids(8000, seed, 10000), time.perf_counter()
        [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=0), use_tqdm=False)
        return time.perf_counter() - began, output

    with LLM(folder, load_format="dummy", skip_tokenizer_init=True, kv_cache_tokens=16384) as llm:
        for seed in range(10, 18):  # until the tier has all of its memory
            timed(seed)
        (computing, first), *_ = [timed(seed) for seed in range(3)]
        timed(3)
        restored_before, (restoring, second) = llm.status()["restored_tokens"], timed(0)
        assert (llm.status()["restored_tokens"] - restored_before, second.num_cached_tokens) == (8000, 7999)
    print(f"MEASURED 8000 tokens: computed in {computing:.4f} s, restored in {restoring:.4f} s")
    assert second.outputs[0].cumulative_logprob == first.outputs[0].cumulative_logprob
    assert computing > 4 * restoring
