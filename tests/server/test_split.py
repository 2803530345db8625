"""A server that is started with DistServe's flags."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import ids
from tests.support.faults import Hook, hit
from tests.support.processes import Server, wait_until
from tests.support.split import IN_DECODE, Counts
from tests.support.streams import Streams, body

FLAGS = "--context-tensor-parallel-size 1 --decoding-max-batch-size 64 --context-sched-policy fcfs --no-standby"
PAUSE = """disarm()
read = runner.shard.kv_transfer._read
def read_late(*arguments):
    del runner.shard.kv_transfer._read
    open({paused!r}, "w").close()
    while os.path.exists({paused!r}):
        time.sleep(0.01)
    return read(*arguments)
runner.shard.kv_transfer._read = read_late"""


@pytest.fixture(scope="module")
def split(tiny, tmp_path_factory):
    hook = Hook(tmp_path_factory.mktemp("hook"))
    with Server(tiny, *FLAGS.split(), "--served-model-name=tiny", "--kv-cache-tokens=512", env=hook.env) as server:
        server.hook = hook
        yield server


def test_events_and_metrics_show_where_the_time_went(split):
    reply = split.post("/generate", prompt="The sky is blue, and " * 4, max_tokens=5, ignore_eos=True)
    events = {event["event_type"]: event["timestamp"] for event in reply["lifetime_events"]}
    assert list(events.values()) == sorted(events.values())
    assert events["context_end"] < events["migration_begin"] < events["migration_end"] < reply["timestamps"][1]

    families = text_string_to_metric_families(split.http.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["relight:hand_overs_total"], values["relight:failed_hand_overs_total"]) == (1, 0)
    assert values["relight:hand_over_tokens_total"] == values["vllm:prompt_tokens_total"]
    for kind in "queries", "hits":
        assert values[f"vllm:external_prefix_cache_{kind}_total"] == values["vllm:prompt_tokens_total"]
    for name, start, end in [("_wait", "context_end", "migration_begin"), ("", "migration_begin", "migration_end")]:
        seconds = values[f"relight:request_hand_over{name}_seconds_sum"]
        assert seconds == pytest.approx(events[end] - events[start], abs=1e-5)


@pytest.mark.parametrize("prefill", ["lives", pytest.param("is killed", marks=pytest.mark.slow)])
def test_a_client_that_leaves_during_a_paused_transfer_leaves_no_block_held(split, server, tmp_path, prefill):
    paused = tmp_path / "paused"
    split.hook.arm(PAUSE.format(paused=str(paused)), when=f"{IN_DECODE} and step.kv.pulls")
    request = {"prompt": ids(400, prefill), "max_tokens": 50, "ignore_eos": True, "stream": True}
    with split.http.stream("POST", "/v1/completions", json=request):
        wait_until(paused.exists)
        wait_until(lambda: [each["kv"]["held_tokens"] for each in split.status()["replicas"]] == [400, 416], 5)
    if prefill == "is killed":
        hit(split, "prefill")
    wait_until(split.idle, 5)

    counts, bodies = Counts(split), [body(number) | {"cache_salt": prefill} for number in range(4)]
    streams = Streams(split, bodies).moving()
    paused.unlink()
    assert streams.outputs() == Streams(server, bodies).outputs()
    assert (split.idle(), counts.since()["failed_pulls"]) == (True, 0)
