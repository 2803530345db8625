"""Real processes and real signals, on the CPU."""

import concurrent.futures
import os
import re
import signal
import time

import psutil
import pytest

from relight import LLM, EngineError, SamplingParams
from tests.support import surface
from tests.support.checkpoints import edited_copy, ids
from tests.support.faults import Hook, hit, pid_of
from tests.support.processes import Server, wait_until
from tests.support.streams import Streams, body
from tests.support.take_over import take_over

SLOWLY = "time.sleep(0.01)"
POISON = 424242  # a seed
BODIES = [body(number) for number in range(4)]


@pytest.fixture(scope="module")
def shared(tiny, hook):
    # One thread each, so that a standby's start cannot slow a step past the timeout.
    with Server(tiny, "--step-timeout=2", "--disable-log-stats", env=hook.env | {"OMP_NUM_THREADS": "1"}) as server:
        server.expected = Streams(server, BODIES).outputs()
        yield server


@pytest.fixture
def server(shared, hook):
    pid_of(shared, "standby")
    shared.before, shared.logged = shared.status(), len(shared.log)
    yield shared
    hook.disarm()
    assert Streams(shared, BODIES).outputs() == shared.expected
    assert shared.idle()


def rise(server, counter):
    return server.status()[counter] - server.before[counter]


def last_crash(server):
    return server.status()["crashes"][-1]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(signal.SIGKILL, "the engine was killed by SIGKILL"), (signal.SIGSTOP, "the engine was frozen")],
    ids=["kill", "freeze"],
)
def test_the_standby_takes_over_and_is_refilled(server, hook, sent, cause):
    hook.arm(SLOWLY)
    standby, streams = pid_of(server, "standby"), Streams(server, BODIES).moving(5)
    lost = hit(server, "engine", sent)
    while not (rise(server, "restarts") and server.status()["ready"]):
        assert server.http.get("/health").status_code == 200
    assert streams.outputs() == server.expected
    assert (pid_of(server, "engine"), psutil.pid_exists(lost), rise(server, "restarts")) == (standby, False, 1)
    assert pid_of(server, "standby") != standby
    assert server.status()["last_recovery"]["seconds"] < 1
    surface.check("Fields of a recovery", server.status()["last_recovery"])
    crash = last_crash(server)
    surface.check("Fields of a crash", crash)
    assert (crash["pid"], crash["num_requests"], len(crash["request_ids"])) == (lost, 4, 4)
    assert ("in serve" in crash["stack"]) == (sent == signal.SIGSTOP)
    lines = server.log[server.logged :].splitlines()
    first, requests, *stack, last = (line for line in lines if " request_id=" not in line)  # without the access log
    assert re.fullmatch(rf"\S+ ERROR lost the engine: {cause}.* \(pid {lost} on \S+\)", first)
    assert requests == f"requests in flight: {', '.join(map(repr, crash['request_ids']))}"
    none = ["no stack: SIGKILL ends a process before it can write one"]
    assert stack == (none if sent == signal.SIGKILL else ["stack:", *crash["stack"].splitlines()])
    assert re.fullmatch(rf"\S+ WARNING recovered in [\d.]+ s after {cause}.*", last)


def test_the_cache_outlives_a_failed_assertion(server, hook, tmp_path):
    outcome = take_over(server, hook, BODIES, "assert", tmp_path / "recomputed", beside=SLOWLY)
    assert (outcome.outputs, outcome.idle_hit, rise(server, "restarts")) == (server.expected, 192, 1)
    assert "as SIGUSR2 asked" in outcome.recovery["cause"]
    assert outcome.most_recomputed <= rise(server, "recomputed_tokens") <= 4 * 16
    assert outcome.recovery["kept_tokens"] >= 192 + 4 * 48
    assert server.status()["batch_invariant"] is False


def test_what_an_engine_damaged_before_it_died_is_computed_again(server, hook, tmp_path):
    outcome = take_over(server, hook, BODIES, "damage", tmp_path / "recomputed", beside=SLOWLY)
    assert outcome.outputs == server.expected
    assert rise(server, "recomputed_tokens") > 4 * 16


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise RuntimeError('CUDA error: launch failure')", "RuntimeError: CUDA error"), ("time.sleep(99)", "no step")],
    ids=["error", "hang"],
)
def test_an_engine_that_fails_by_itself_is_replaced(server, hook, code, cause):
    hook.arm(f"disarm(); {code}", when="serving and step.chunks[0].end == 60")
    assert Streams(server, BODIES).outputs() == server.expected
    assert (rise(server, "restarts"), server.log[server.logged :].count(cause)) == (1, 2)  # lost, and recovered
    assert "in launch_after_hook" in last_crash(server)["stack"]


def test_an_error_that_quotes_a_prompt_is_recorded_without_it(server, hook):
    hook.arm("disarm(); raise ValueError('no %s or %r here' % (sequence_of(step.chunks[0]).tokens, 'my secret'))")
    server.complete([101, 102, 103, 104, 105, 106], max_tokens=1)
    assert last_crash(server)["cause"] == "the engine hit ValueError: no [...] or '...' here"
    assert not re.search("102, 103|my secret", server.log[server.logged :] + server.http.get("/status").text)


def test_a_pause_of_the_whole_tree_costs_no_restart(server, hook):
    hook.arm(SLOWLY)
    streams = Streams(server, BODIES).moving(5)
    children = [each["pid"] for each in server.status()["processes"]]
    for pid in *children, server.process.pid:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3)
    for pid in server.process.pid, *children:
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.15)  # The front looks at the children before they run again.
    assert streams.outputs() == server.expected
    assert (rise(server, "restarts"), [each["pid"] for each in server.status()["processes"]]) == (0, children)


@pytest.mark.slow
def test_an_engine_that_reports_but_never_advances_is_replaced(server, hook):
    hook.arm("disarm(); engine.advance = lambda: time.sleep(0.01) or []", when="serving and step.chunks[0].end == 60")
    streams = Streams(server, BODIES)
    wait_until(lambda: rise(server, "restarts"), 30)
    assert streams.outputs() == server.expected
    assert "advanced no request" in last_crash(server)["cause"]


@pytest.mark.parametrize(
    "shape", [{"guided_regex": r"([a-z]{2}=[0-9]{2};){9}", "seed": 1}, {"use_beam_search": True, "ignore_eos": True}]
)
def test_a_grammar_and_a_beam_search_go_on_where_they_were(server, hook, shape):
    def texts():
        return [choice["text"] for choice in server.complete(ids(20), n=3, max_tokens=60, **shape)["choices"]]

    expected = texts()
    hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when="serving and step.chunks[0].end == 45")
    assert (texts(), rise(server, "restarts")) == (expected, 1)


def test_a_frozen_standby_is_replaced_and_so_is_one_that_freezes_while_it_loads(server):
    frozen = hit(server, "standby", signal.SIGSTOP)
    [loading] = wait_until(lambda: [p["pid"] for p in server.status()["processes"] if not p["ready"]])
    os.kill(loading, signal.SIGSTOP)
    pid_of(server, "standby")
    assert not psutil.pid_exists(frozen)
    assert not psutil.pid_exists(loading)
    assert rise(server, "restarts") == 0


def test_losing_both_engines_at_once_only_pauses_the_streams(server, hook):
    hook.arm(SLOWLY)
    streams = Streams(server, BODIES).moving(5)
    hit(server, "standby", signal.SIGSTOP)
    hit(server, "engine")
    late = Streams(server, BODIES)  # accepted while no engine runs
    assert streams.outputs() == late.outputs() == server.expected


def test_prompt_logprobs_go_on_where_they_stopped(server, hook):
    request = {"prompt": ids(900), "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "temperature": 0}
    expected = server.complete(**request)["choices"]
    hook.arm("disarm(); time.sleep(0.1); os._exit(3)", when="400 < step.chunks[-1].start < 899")
    for choice, wanted in zip(server.complete(**request)["choices"], expected, strict=True):
        assert choice["logprobs"]["tokens"] == wanted["logprobs"]["tokens"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted["logprobs"]["token_logprobs"], abs=1e-3)
    assert server.status()["last_recovery"]["cause"] == "the engine exited with status 3"


@pytest.mark.parametrize(
    ("position", "code", "cause"),
    [(1, "os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"), (40, "raise IndexError('bad')", "IndexError: bad")],
    ids=["in its prompt", "in its output"],
)
def test_a_request_that_crashes_engines_fails_alone_within_4_restarts(server, hook, position, code, cause):
    others = [body(number, 40) for number in range(50)]
    expected = Streams(server, others).outputs()
    hook.arm(
        code, when=f"serving and any(sequence_of(c).seed == {POISON} and c.end >= {position} for c in step.chunks)"
    )
    replies = Streams(server, [*others[:25], body(POISON), *others[25:]]).join()
    assert re.match(
        f"this request keeps crashing the engine, even when it runs alone: .*{cause}", replies.pop(25).error
    )
    assert [(reply.text, reply.tokens, reply.finish_reason) for reply in replies] == expected
    assert (rise(server, "restarts"), rise(server, "quarantined")) == (4, 1)
    assert (last_crash(server)["num_requests"], "in launch_after_hook" in last_crash(server)["stack"]) == (1, True)


def test_a_step_that_runs_out_of_memory_is_counted_and_costs_no_restart(server, hook):
    hook.arm("torch.empty(2**50)", when="step.num_tokens > 10")
    assert Streams(server, [each | {"cache_salt": "new"} for each in BODIES]).outputs() == server.expected
    assert (rise(server, "retried_steps") > 0, rise(server, "restarts")) == (True, 0)
    assert "ran out of memory" in server.log[server.logged :]


def test_llm_recovers_too_and_an_engine_that_cannot_start_fails_requests_with_the_cause(tiny, tmp_path):
    weights, params = (
        edited_copy(tiny, tmp_path) / "model.safetensors",
        SamplingParams(seed=1, max_tokens=900, min_tokens=900),
    )
    with LLM(tmp_path, device="cpu") as llm, concurrent.futures.ThreadPoolExecutor() as pool:

        def generate_through_a_kill():
            result = pool.submit(llm.generate, "a", params, use_tqdm=False)
            wait_until(lambda: llm.status()["kv"]["held_tokens"] > 64)
            hit(llm, "engine")
            return result.result()[0].outputs[0].token_ids

        assert [process["role"] for process in llm.status()["processes"]] == ["engine"]
        assert generate_through_a_kill() == llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids

        content = weights.read_bytes()
        weights.write_bytes(content[:-1])
        with pytest.raises(EngineError, match=r"no engine can start: .*model\.safetensors differs"):
            generate_through_a_kill()
        began = time.monotonic()
        with pytest.raises(EngineError, match="no engine can start"):
            llm.generate("a")
        assert time.monotonic() - began < 1

        weights.write_bytes(content)
        wait_until(lambda: llm.status()["ready"])
        assert llm.generate("a", use_tqdm=False)[0].finished


def test_health_is_503_while_no_engine_can_run_a_step(tiny, tmp_path):
    hook = Hook(tmp_path)
    with Server(tiny, "--no-standby", "--api-key=made-up", env=hook.env) as server:
        server.http.headers["x-api-key"] = "made-up"
        hook.arm("raise RuntimeError('the device is gone')", when="True")
        response = server.http.post("/v1/completions", json={"prompt": "a"})
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        for failed in response, server.http.get("/health"):
            assert "the device is gone" in failed.json()["error"]["message"]
        assert (server.status()["ready"], server.status()["quarantined"]) == (False, 0)
        keyless = server.http.get("/health", headers={"x-api-key": ""})
        assert (keyless.status_code, "device" in keyless.text) == (503, False)
