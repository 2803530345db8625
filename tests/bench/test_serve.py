import asyncio
import json
import signal
import sys
import time

import psutil
import pytest
from aiohttp import web

from relight.bench.client import Reply, connect, stream
from relight.bench.serve.arrivals import arrival_times
from relight.bench.serve.request import next_turn
from relight.bench.serve.run import measure
from relight.bench.workloads import WORKLOADS
from relight.cli import main
from tests.bench.mock_server import DONE, MockServer, delta, event, steady, text, usage
from tests.support import surface
from tests.support.processes import RELIGHT, Program, run, wait_until

SMALL = {"skip_tokenizer_init": True, "random_input_len": 8, "random_output_len": 4}
SMALL_FLAGS = ["--skip-tokenizer-init", "--random-input-len=8", "--random-output-len=4", "--num-prompts=4"]


def test_known_timings_are_measured_and_tokens_come_from_usage(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with MockServer(steady(ttft=0.1, gap=0.2, tokens_per_chunk=2), api_key="secret") as mock:
        result = measure(20, port=mock.port, num_prompts=10, goodput=["tpot:150"], **SMALL)
    assert (result["completed"], result["total_output_tokens"], result["total_chunks"]) == (10, 40, 20)
    assert (result["model_id"], mock.bodies[0]["model"], result["slo_attainment"]) == ("org/mock", "mock", 1)
    for metric, expected in {"ttft": 100, "itl": 200, "tpot": 200 / 3, "e2el": 300}.items():
        assert result[f"median_{metric}_ms"] == pytest.approx(expected, rel=0.3)
    assert result["duration"] == pytest.approx(0.5 + 0.3, abs=0.15)  # with no process's start in it
    offsets = [seen - due for seen, due in zip(mock.arrivals[1:], arrival_times(10, 20, 1, 0), strict=True)]
    assert max(offsets) - min(offsets) < 0.1


def test_the_limit_on_concurrency_holds_across_processes_and_waiting_for_it_is_not_latency():
    with MockServer(steady(ttft=0.15)) as mock:
        result = measure(base_url=mock.url + "/", num_prompts=12, max_concurrency=3, processes=2, **SMALL)
    assert (mock.max_open, result["max_concurrent_requests"], result["processes"]) == (3, 3, 2)
    assert result["median_ttft_ms"] < 290
    assert result["median_send_lag_ms"] < 100


def test_a_chats_next_turn_has_the_earlier_prompt_and_reply_and_comes_after_the_think_time():
    def script(body):
        choice = {"text": "x", "token_ids": [1, 2], "finish_reason": "length"}
        return [0.05, event({"choices": [choice]}), usage(len(body["prompt"]), 2)]

    with MockServer(script) as mock:
        chats = {"random_prefix_len": 5, "random_turns": 3, "think_time": 0.1}
        result = measure(port=mock.port, num_prompts=5, max_concurrency=1, **chats, **SMALL)
    assert (result["completed"], result["total_input_tokens"]) == (5, 13 + 23 + 33 + 13 + 23)
    prompts = [body["prompt"] for body in mock.bodies[1:]]
    assert all(body["return_token_ids"] and body["prompt"][:5] == prompts[0][:5] for body in mock.bodies[1:])
    assert [prompts[2][:15], prompts[4][:25]] == [[*prompts[0], 1, 2], [*prompts[2], 1, 2]]
    assert mock.arrivals[5] - mock.arrivals[3] >= 0.15


def test_chats_warn_of_a_server_that_returns_no_token_ids():
    with MockServer(steady()) as mock:
        result = measure(port=mock.port, num_prompts=2, random_turns=2, **SMALL)
    assert any("ignores return_token_ids" in warning for warning in result["warnings"])


def test_the_next_turn_of_a_text_or_of_messages_has_the_replys_text():
    assert next_turn({"prompt": "a"}, Reply(" b"), {"prompt": " c", "n": 1}) == {"prompt": "a b c", "n": 1}
    turn = next_turn({"messages": ["a"]}, Reply("b"), {"messages": ["c"]})
    assert turn == {"messages": ["a", {"role": "assistant", "content": "b"}, "c"]}


def test_a_frozen_sender_is_reported_and_a_script_needs_no_main_guard(tmp_path):
    with MockServer(steady(gap=0.05)) as mock:
        call = f"measure(20, port={mock.port}, num_prompts=10, **{SMALL})"
        (tmp_path / "script.py").write_text(f"from relight.bench.serve.run import measure\nprint({call}['completed'])")
        with Program([sys.executable, tmp_path / "script.py"]) as program:
            wait_until(lambda: len(mock.bodies) > 1, 20)
            [sender] = psutil.Process(program.process.pid).children()
            sender.suspend()
            time.sleep(0.3)
            sender.resume()
            assert (program.process.wait(20), program.output) == (0, "10\n")
            assert "requests left up to" in program.log
            assert "chunks were read up to" in program.log


def test_a_workload_is_sent_as_the_offline_benchmark_runs_it():
    with MockServer(lambda body: [text("", "length"), usage(len(body["prompt"]), body["max_tokens"])]) as mock:
        result = measure(port=mock.port, workload="batch")
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (142_507, 139_062)
    assert sorted(body["prompt"] for body in mock.bodies[1:]) == sorted(WORKLOADS["batch"].prompts(1, 128256))
    assert {(body["temperature"], body["ignore_eos"]) for body in mock.bodies} == {(0.6, True)}


def test_chat_sends_content_parts_and_its_opening_chunk_is_no_token(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "Hi"}')
    steps = [delta(role="assistant", content=""), 0.1, delta(reasoning="a"), delta("stop", content="b"), usage(3, 2)]
    data = {"dataset_name": "custom", "dataset_path": tmp_path / "data.jsonl", "skip_tokenizer_init": True}
    with MockServer(lambda _: steps) as mock:
        names = {"model": "org/real", "served_model_name": "alias", "cache_salt": False}
        result = measure(port=mock.port, backend="openai-chat", num_prompts=1, save_detailed=True, **data | names)
    assert (result["ttfts"][0] >= 0.1, result["generated_texts"], result["model_id"]) == (True, ["ab"], "org/real")
    assert mock.bodies[-1] == {
        "model": "alias",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "max_completion_tokens": 256,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def reply_to(steps, patience=10):
    async def ask(url):
        async with connect(url, patience) as session:
            return await stream(session, {}, Reply())

    with MockServer(lambda _: steps) as mock:
        return asyncio.run(ask(mock.url))


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        ([text("a"), usage(1, 1), DONE], "the stream ended with no finish reason"),
        ([text("a", "length"), event({"error": {"message": "engine lost"}}), DONE], "engine lost"),
        ([event({"object": "error", "message": "in the old shape"})], "in the old shape"),
        ([text("a", "abort"), DONE], "the stream ended with the finish reason 'abort'"),
        ([text("a"), None, 1], "the connection broke in the middle of the reply"),
        ([b"data: {oops\n\n"], "the reply is not in OpenAI's format"),
        (web.json_response({"error": {"message": "queue is full"}}, status=503), "status 503: queue is full"),
        (web.Response(status=502), "status 502: Bad Gateway"),
    ],
)
def test_a_stream_that_does_not_end_well_is_a_failure(steps, error):
    assert reply_to(steps).error.startswith(error)


def test_leaving_closes_the_connection_after_the_first_chunk():
    first = event({"choices": [{"text": "ab", "logprobs": {"tokens": ["a", "b"]}, "finish_reason": None}]})

    async def leave(mock):
        async with connect(mock.url, 10) as session:
            reply = await stream(session, {}, Reply(), leave=True)
            await asyncio.to_thread(wait_until, lambda: mock.open == 0, 5)
            return reply

    with MockServer(lambda _: [first, 60]) as mock:
        reply = asyncio.run(leave(mock))
    assert (reply.tokens, reply.error) == (["a", "b"], None)
    assert reply.times == [pytest.approx(time.time(), abs=10)]


def test_a_silent_server_is_a_failure():
    assert reply_to([text("a"), 5], patience=0.1).error == "the server was silent for too long"


def test_events_may_be_split_anywhere_and_have_crlf_comments_and_no_space():
    whole = ': ping\r\n\r\ndata:{"choices": [{"text": "é", "finish_reason": "stop"}]}\r\n\r\n'.encode()
    reply = reply_to([step for byte in whole for step in (bytes([byte]), 0.001)])
    assert (reply.text, reply.finish_reason, reply.error) == ("é", "stop", None)


def test_a_sweep_has_new_prompts_at_each_rate_and_gives_a_table_a_file_and_a_plot(tmp_path, capsys):
    flags = ["--request-rate", "100", "inf", "--goodput", "ttft:5000", f"--result-dir={tmp_path}/new"]
    flags += ["--save-detailed"]
    with MockServer(steady()) as mock:
        assert main(["bench", "serve", f"--port={mock.port}", *SMALL_FLAGS, *flags, f"--plot={tmp_path}/a.svg"]) == 0
    assert len({tuple(body["prompt"][:4]) for body in mock.bodies}) == 1 + 4 + 4
    assert len({body["cache_salt"] for body in mock.bodies}) == 3
    [file] = (tmp_path / "new").glob("openai-sweep-mock-*.jsonl")
    assert [json.loads(line)["request_rate"] for line in file.read_text().splitlines()] == [100, "inf"]
    surface.check("File of bench serve", json.loads(file.read_text().splitlines()[0]))
    header, *rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert ("attainment" in header, [(row[0], row[4]) for row in rows]) == (
        True,
        [("100", "100.0%"), ("inf", "100.0%")],
    )
    assert "SLO attainment" in (tmp_path / "a.svg").read_text()


def test_a_run_in_which_all_fail_is_saved_and_is_an_error(tmp_path, capsys):
    with MockServer(lambda body: steady()(body) if body["max_tokens"] == 2 else web.Response(status=503)) as mock:
        assert main(["bench", "serve", f"--port={mock.port}", *SMALL_FLAGS, f"--result-dir={tmp_path}"]) == 1
    assert "every request failed at rate inf: status 503" in capsys.readouterr().err
    [file] = tmp_path.glob("openai-infqps-mock-*.json")
    assert json.loads(file.read_text())["failed"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate 5 0", "request_rate must be a number above 0"),
        ("--burstiness nan", "burstiness must be a number above 0"),
        ("--goodput itl:5", "goodput takes ttft:MS"),
        ("--goodput ttft:fast", "got 'ttft:fast'"),
        ("--percentile-metrics ttft,speed", "percentile_metrics must be among"),
        ("--metric-percentiles 50,101", "metric_percentiles must be numbers from 0 to 100"),
        ("--random-range-ratio 1", "random_range_ratio must be below 1"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-path a.json", "--dataset-path has no effect with --dataset-name random"),
        ("--dataset a.json --random-input-len 5", "--random-input-len has no effect with --dataset-name sharegpt"),
        ("--dataset-name custom --dataset-path a --skip-chat-template --skip-tokenizer-init", "cannot read a: No such"),
        ("--workload batch --num-prompts 5", "--num-prompts has no effect with --workload"),
        ("--workload batch --backend openai-chat", "token ids cannot be sent as a chat"),
        ("--workload batch --dataset-name custom", "give --workload or --dataset-name custom, not both"),
        ("--workload huge", "workload must be one of single, batch"),
        ("--port 1", "--port has no effect with --base-url"),
        ("--tokenizer ./none", "cannot find the tokenizer './none'"),
        ("--workload single --endpoint /v2/x", "/v2/x failed: status 404"),
        ("--plot a.txt", "--plot must name a file that ends in"),
        ("--result-filename .", "cannot write"),
    ],
)
def test_a_mistake_is_one_line_before_any_load(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with MockServer(steady()) as mock:
        assert main(["bench", "serve", f"--base-url={mock.url}", *flags.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert (message in line, mock.bodies) == (True, []), line


def test_a_plot_without_matplotlib_is_refused_before_any_load(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "relight.bench.serve.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with MockServer(steady()) as mock:
        assert main(["bench", "serve", f"--port={mock.port}", *SMALL_FLAGS, "--plot=a.png"]) == 1
    assert ("relight[plot]" in capsys.readouterr().err, mock.bodies) == (True, [])


@pytest.mark.parametrize(
    ("victim", "sent", "status"),
    [("parent", signal.SIGINT, 130), ("parent", signal.SIGKILL, -9), ("sender", signal.SIGKILL, 1)],
)
def test_no_process_outlives_the_others(victim, sent, status):
    with (
        MockServer(lambda body: steady(ttft=0 if body["max_tokens"] == 2 else 60)(body)) as mock,
        Program([*RELIGHT, "bench", "serve", f"--port={mock.port}", *SMALL_FLAGS, "--processes=2"]) as program,
    ):
        wait_until(lambda: mock.open == 4, 20)
        parent = psutil.Process(program.process.pid)
        (parent if victim == "parent" else parent.children()[0]).send_signal(sent)
        assert program.process.wait(10) == status
        wait_until(lambda: not program.survivors() and mock.open == 0, 10)
        assert "Traceback" not in program.log
        assert ("ended early" in program.log) == (victim == "sender")


def test_help_imports_nothing_heavy():
    status, output, imports = run([sys.executable, "-X", "importtime", "-m", "relight", "bench", "serve", "--help"])
    assert (status, "--request-rate" in output) == (0, True)
    assert not {line.split("|")[-1].strip() for line in imports.splitlines()} & {"aiohttp", "numpy", "matplotlib"}


@pytest.mark.parametrize("keywords", [{}, {"skip_tokenizer_init": True, "vocab_size": 300}], ids=["text", "ids"])
def test_relights_server_counts_the_tokens_asked_for_and_a_repeated_run_finds_none_cached(server, keywords):
    for _ in range(2):
        result = measure(base_url=server.url, num_prompts=4, random_input_len=40, random_output_len=6, **keywords)
        totals = [result[f"total_{kind}_tokens"] for kind in ("input", "output", "cached")]
        assert (result["failures"], totals) == ({}, [160, 24, 0])
