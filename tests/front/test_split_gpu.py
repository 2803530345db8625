"""Split serving on GPUs. The times are those promised for an H100 that both stages share."""

import json
import statistics
import time

import pytest
import torch

from relight.bench.chaos import resumptions
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.engines import MODES
from tests.support.faults import DEVICE_ASSERT, hit, pid_of
from tests.support.parallel import check_equals_one_process, generate
from tests.support.processes import Server, wait_until
from tests.support.split import IN_DECODE, Counts, check_handed_over, split_llm
from tests.support.streams import check_nothing_lost, start_streams

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]
on_an_h100 = pytest.mark.skipif(
    torch.cuda.is_available() and "H100" not in torch.cuda.get_device_name(), reason="needs an H100"
)

SMALL = MODES["gpu"] | {"kv_cache_tokens": 2048}


def serve(shape, folder, *flags, **settings):
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    flags = "--load-format=dummy", "--skip-tokenizer-init", "--prefill-instances=1", "--decode-instances=1", *flags
    return Server(folder, *flags, device="cuda", **settings)


@pytest.mark.parametrize(
    "layout",
    [{"prefill_instances": 1}, {"prefill_tensor_parallel_size": 2, "decode_pipeline_parallel_size": 2}],
    ids=["equal", "unequal"],
)
def test_small_models_give_the_outputs_of_one_engine(tiny, hook, layout, capfd):
    with split_llm(tiny, hook, **SMALL, **layout) as llm:
        check_handed_over(llm, tiny, **SMALL)
        if "prefill_instances" in layout:  # the decode engine has its memory mapped
            hit(llm, "prefill")
            check_equals_one_process(generate(llm), tiny, **SMALL)
            wait_until(lambda: llm.status()["replicas"][0]["last_recovery"], 120)
            check_handed_over(llm, tiny, **SMALL)
            assert llm.status()["restarts"] == 1
    assert "by TCP" not in capfd.readouterr().err


@on_an_h100
def test_opt_survives_a_device_side_assert_in_the_decode_engine(tmp_path, hook):
    with serve("opt-6.7b", tmp_path, env=hook.env) as server:
        counts, standby = Counts(server), pid_of(server, "standby", replica=1)
        running, arriving = start_streams(server, 16).moving(30), start_streams(server, 16)
        wait_until(lambda: sum(bool(reply.times) for reply in arriving.replies) >= 7)
        began = time.time()
        hook.arm(f"disarm(); {DEVICE_ASSERT}", when=IN_DECODE)
        arriving.join()
        for streams in running, arriving:
            check_nothing_lost(server, streams)
        status = server.status()
        recovery = status["last_recovery"]
        delays = resumptions([reply.times for reply in running.replies], began, recovery["ended"])
        print(f"MEASURED streams moved after {min(delays):.3f} to {max(delays):.3f} s", recovery, counts.since())
        print("MEASURED", [each["kv"] for each in status["replicas"]])
        assert "device-side assert" in recovery["cause"]
        assert (status["restarts"], pid_of(server, "decode", replica=1)) == (1, standby)

        hit(server, "prefill")
        wait_until(lambda: server.status()["replicas"][0]["last_recovery"])
        counts = Counts(server)
        check_nothing_lost(server, start_streams(server, 8, 20), 20)
        assert counts.since() == {"prefill": 8000, "decode": 152, "pulls": 8, "pulled_tokens": 8000, "failed_pulls": 0}
        assert "by TCP" not in server.log


@on_an_h100
def test_2048_tokens_are_handed_over_in_10_ms(tmp_path):
    def seconds():
        lines = (line.split() for line in server.http.get("/metrics").text.splitlines())
        sums = {line[0].split("{")[0]: line[-1] for line in lines}
        return [float(sums[f"relight:request_hand_over_{name}_sum"]) for name in ("wait_seconds", "seconds")]

    def timed(seed):
        """From the first token to the pull, and from that to the arrival."""
        before = seconds()
        server.complete(ids(2048, seed, 10000), max_tokens=2, ignore_eos=True)
        return [1000 * (after - earlier) for after, earlier in zip(seconds(), before, strict=True)]

    def report(name, times):
        waits, pulls = zip(*times, strict=True)
        wholes = list(map(sum, times))
        print(f"MEASURED {name}, ms: waited {statistics.median(waits):.2f}, pulled {statistics.median(pulls):.2f};")
        print(f"MEASURED   both {statistics.median(wholes):.2f}, of", " ".join(f"{each:.1f}" for each in wholes))
        return statistics.median(wholes)

    with serve("llama-8b", tmp_path, "--no-standby") as server:
        report("the first", [timed("first")])
        idle = report("idle", [timed(seed) for seed in range(20)])
        streams = start_streams(server, 32, 1000).moving(30)
        report("beside 32 streams", [timed(seed) for seed in range(20, 40)])
        assert not any(reply.finish_reason for reply in streams.replies)
        check_nothing_lost(server, streams, 1000)
        assert server.status()["hand_over"] == {"pulls": 73, "pulled_tokens": 41 * 2048 + 32000, "failed_pulls": 0}
    assert idle <= 10
