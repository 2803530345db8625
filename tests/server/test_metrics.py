import logging
import re
from collections import Counter

import psutil
import pytest

from relight.core.messages import Load
from relight.front.dispatch import stats_log
from tests.support.checkpoints import ids
from tests.support.metrics import families, scrape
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
gpu_prefix_cache_hits gpu_prefix_cache_hit_rate num_requests_swapped cpu_cache_usage_perc num_requests_waiting_by_reason
engine_sleep_state external_prefix_cache_queries external_prefix_cache_hits mm_cache_queries mm_cache_hits
prompt_tokens_by_source prompt_tokens_cached prompt_tokens_cached_by_source request_num_preemptions
request_prefill_kv_computed_tokens admission_rejections
"""


def test_every_name_of_vllms_is_there_with_its_labels(scripted):
    found = {name[5:]: family for name, family in families(scripted).items() if name.startswith("vllm:")}
    assert found.keys() == set(NAMES.split())
    settings = found.pop("cache_config_info").samples[0].labels
    assert (settings["block_size"], "model_name" in settings) == ("16", False)
    assert found.pop("admission_rejections").samples[0].labels.keys() == {"model_name", "reason"}
    labels = {(s.labels["model_name"], s.labels["engine"]) for family in found.values() for s in family.samples}
    assert labels == {('a "name"\\', "0")}
    bounds = [sample.labels.get("le") for sample in found["request_prompt_tokens"].samples]
    assert bounds[:3] + bounds[-4:-2] == ["1.0", "2.0", "5.0", "2000.0", "+Inf"]


def test_the_counts_are_those_of_the_requests(server):
    wait_until(server.idle)
    before = scrape(server)
    server.complete(ids(40, "metrics"), max_tokens=10, ignore_eos=True)
    server.complete(ids(40, "metrics"), max_tokens=5, n=2, ignore_eos=True)
    # An exchange is counted after its reply's last byte, so a scrape can come first.
    wait_until(lambda: (scrape(server) - before)["http_requests_total:/v1/completions:POST:2xx"] >= 2)
    new = scrape(server) - before
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 39,
        "gpu_prefix_cache_hits_total": 39,
        "prompt_tokens_cached_total": 39,
        "prompt_tokens_by_source_total:local_compute": 41,
        "prompt_tokens_by_source_total:local_cache_hit": 39,
        "prompt_tokens_cached_by_source_total:device": 39,
        "prompt_tokens_cached_by_source_total:host": 0,
        "request_prefill_kv_computed_tokens_sum": 41,
        "request_num_preemptions_bucket:0.0": 2,
        "http_requests_total:/v1/completions:POST:2xx": 2,
        "http_request_duration_seconds_count:/v1/completions:POST": 2,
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
    assert busy["kv_group_held_tokens:full_attention"] == busy["kv_held_tokens"]
    idle = scrape(server)
    assert idle["kv_cache_usage_perc"] == idle["kv_group_held_tokens:full_attention"] == 0
    assert 2000 < idle["kv_group_idle_tokens:full_attention"] <= 4096


def test_each_process_has_its_memory_and_its_time(server):
    found, pids = scrape(server), {each["role"]: each["pid"] for each in server.status()["processes"]}
    assert pids.keys() == {"engine", "standby", "keeper"}
    for role, pid in (pids | {"front": server.process.pid}).items():
        process, place = psutil.Process(pid), "" if role == "front" else f":0:0:{role}"
        assert found[f"process_resident_memory_bytes{place}"] == pytest.approx(process.memory_info().rss, rel=0.1)
        assert 0 < found[f"process_cpu_seconds_total{place}"] <= sum(process.cpu_times()[:2]) + 0.01


def test_a_full_queue_is_counted_and_strangers_paths_make_no_series(start):
    with start(max_num_queued_reqs=1) as server, server.limiter.request():
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        assert [server.http.get(f"/nowhere/{n}").status_code for n in range(3)] == [404] * 3
        found = scrape(server)
    assert found["admission_rejections_total:max_num_queued_reqs"] == 1
    counted = {name.removeprefix("http_requests_total:"): n for name, n in found.items() if "requests_total" in name}
    assert {name: n for name, n in counted.items() if n} == {"/v1/completions:POST:5xx": 1, "none:GET:4xx": 3}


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
