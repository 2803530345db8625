"""A cache of 512 tokens, with a host tier behind it."""

import asyncio

import psutil
import pytest

from relight.bench.client import Reply, connect, fetch_status, stream
from tests.support.checkpoints import ids
from tests.support.faults import pid_of
from tests.support.metrics import scrape
from tests.support.processes import Server, wait_until
from tests.support.streams import Streams

pytestmark = pytest.mark.usefixtures("bystander")

LONG = {"max_tokens": 400, "ignore_eos": True, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--kv-cache-tokens=512", "--swap-space=0.001", "--no-standby") as small:
        assert "max_model_len is lowered from 1024 to 512" in small.log
        yield small


def test_a_prompt_that_can_never_fit_is_refused_and_any_other_runs_to_the_limit(server):
    for length in 512, 600:
        response = server.http.post("/v1/completions", json={"prompt": ids(length)})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    for total in range(511, 515):
        reply = server.complete(ids(500), max_tokens=total - 500, ignore_eos=True)
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (min(total, 512), "length")


def test_many_samples_of_one_request_all_finish(server):
    reply = server.complete(ids(200), n=24, best_of=24, top_k=-1, max_tokens=100, temperature=0.8, ignore_eos=True)
    assert (len(reply["choices"]), reply["usage"]["completion_tokens"]) == (24, 2400)


def test_long_requests_that_fill_the_cache_all_finish_by_preemption(server):
    bodies, before = [LONG | {"prompt": ids(9, seed)} for seed in range(4)], server.status()
    counted = scrape(server)
    together = Streams(server, bodies).outputs()
    wait_until(server.idle)
    new = scrape(server) - counted
    assert 0 < new["request_num_preemptions_sum"] == pytest.approx(new["num_preemptions_total"], abs=2)  # the bystander
    assert all(server.status()[counter] > before[counter] for counter in ("preemptions", "restored_tokens"))
    assert together == [Streams(server, [body]).outputs()[0] for body in bodies]


def test_leaving_after_a_preemption_leaks_nothing(server):
    async def come_and_go(rounds):
        async with connect(server.url, 60) as session:
            for number in rounds:
                before = (await fetch_status(session))["preemptions"]
                bodies = [LONG | {"prompt": ids(60, (number, seed))} for seed in range(8)]
                streams = [asyncio.ensure_future(stream(session, body, Reply())) for body in bodies]
                while (await fetch_status(session))["preemptions"] == before:
                    await asyncio.sleep(0.005)
                for each in streams:
                    each.cancel()

    def resident():
        wait_until(server.idle)
        return sum(psutil.Process(pid).memory_info().rss for pid in (server.process.pid, pid_of(server, "engine")))

    asyncio.run(come_and_go(range(10)))
    baseline = resident()
    asyncio.run(come_and_go(range(10, 60)))
    assert resident() - baseline < 8 * 2**20
