import logging
import re
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from relight.core.messages import Load
from relight.front.dispatch import stats_log
from tests.support.checkpoints import ids
from tests.support.processes import wait_until
from tests.support.streams import Streams

NAMES = """
num_requests_waiting num_requests_running kv_cache_usage_perc cache_config_info prompt_tokens generation_tokens
request_success num_preemptions prefix_cache_queries prefix_cache_hits spec_decode_num_drafts
spec_decode_num_draft_tokens spec_decode_num_accepted_tokens time_to_first_token_seconds inter_token_latency_seconds
request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds
request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds request_prompt_tokens
request_generation_tokens request_max_num_generation_tokens request_params_n request_params_max_tokens
iteration_tokens_total gpu_cache_usage_perc time_per_output_token_seconds gpu_prefix_cache_queries
gpu_prefix_cache_hits gpu_prefix_cache_hit_rate num_requests_swapped cpu_cache_usage_perc
"""


def families(server):
    return {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}


def scrape(server):
    samples = (sample for family in families(server).values() for sample in family.samples)
    extra = "le", "finished_reason"
    return Counter({":".join([s.name[5:], *filter(None, map(s.labels.get, extra))]): s.value for s in samples})


def test_every_name_of_vllms_is_there_with_its_labels(scripted):
    found = {name[5:]: family for name, family in families(scripted).items() if name.startswith("vllm:")}
    assert found.keys() == set(NAMES.split())
    settings = found.pop("cache_config_info").samples[0].labels
    assert (settings["block_size"], "model_name" in settings) == ("16", False)
    labels = {(s.labels["model_name"], s.labels["engine"]) for family in found.values() for s in family.samples}
    assert labels == {('a "name"\\', "0")}
    bounds = [sample.labels.get("le") for sample in found["request_prompt_tokens"].samples]
    assert bounds[:3] + bounds[-4:-2] == ["1.0", "2.0", "5.0", "2000.0", "+Inf"]


def test_the_counts_are_those_of_the_requests(server):
    wait_until(server.idle)
    before = scrape(server)
    server.complete(ids(40, "metrics"), max_tokens=10, ignore_eos=True)
    server.complete(ids(40, "metrics"), max_tokens=5, n=2, ignore_eos=True)
    new = scrape(server) - before
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 39,
        "gpu_prefix_cache_hits_total": 39,
        "request_success_total:length": 3,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 17,
        "time_per_output_token_seconds_count": 17,
        "request_params_n_bucket:1.0": 1,
        "request_params_n_bucket:2.0": 2,
        "request_params_max_tokens_sum": 15,
        "request_generation_tokens_sum": 20,
        "request_max_num_generation_tokens_sum": 15,
        "iteration_tokens_total_sum": 40 + 9 + 2 * 5,
    }
    assert {name: new[name] for name in expected} == expected
    queue, prefill, decode = (new[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert min(queue, prefill, decode) > 0
    assert queue + prefill == pytest.approx(new["time_to_first_token_seconds_sum"])
    assert queue + prefill + decode == pytest.approx(new["e2e_request_latency_seconds_sum"])


def test_the_gauges_follow_the_load(server):
    streams = Streams(server, [{"prompt": ids(9), "max_tokens": 1000, "ignore_eos": True}] * 2).moving()
    busy, load = scrape(server), server.http.get("/load").json()
    streams.join()
    assert (busy["num_requests_running"], load["server_load"]) == (2, 2)
    assert 0 < busy["kv_cache_usage_perc"] == busy["gpu_cache_usage_perc"] < 1
    assert scrape(server)["kv_cache_usage_perc"] == 0


def test_the_log_has_a_line_only_while_there_is_work(monkeypatch, caplog):
    clock = iter([0, 9, 10, 20])
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "relight.stats"):
        patch.setattr(stats_log, "monotonic", lambda: next(clock))
        log, counts = stats_log.StatsLog(), Counter(prompt_tokens=200, generation_tokens=50, prefix_cache_hits=50)
        for unfinished in 3, 3, 0:
            log.note(counts, Load(running=2, held_tokens=10), unfinished, 100)
    assert [re.findall(r"\d+", line) for line in caplog.messages] == [["20", "5", "2", "1", "10", "25"]]


def test_the_log_has_the_acceptance_of_its_own_interval(monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "relight.stats"):
        monkeypatch.setattr(stats_log, "INTERVAL", 0)
        log = stats_log.StatsLog()
        for drafted, accepted in (10, 9), (30, 14), (30, 14):
            log.note(Counter(draft_tokens=drafted, accepted_tokens=accepted), Load(), 1, 100)
    assert [re.findall(r"(\d+)% of drafted", line) for line in caplog.messages] == [["90"], ["25"], []]
