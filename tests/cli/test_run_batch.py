"""`relight run-batch`. Most tests run the command in this process, around one engine."""

import codecs
import contextlib
import http.server
import itertools
import json
import logging
import re
import signal
import threading

import httpx
import pytest

from relight import AsyncLLM
from relight.cli import main
from relight.cli.batch_progress import BatchProgress
from relight.core.errors import RelightError
from tests.support.durable import H, jsonl, line, parse, texts, unseeded_lines
from tests.support.processes import RELIGHT, Program, run, wait_until

LINES = unseeded_lines(20)


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny, device="cpu", kv_cache_tokens=4096, max_num_seqs=4) as llm:
        yield llm


@pytest.fixture
def run_batch(engine, tmp_path, monkeypatch, capsys, caplog):
    """Give a function that runs the command in the test's folder, and returns its status and all that it has said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("relight.dropin.async_llm.AsyncLLM", lambda *_, **__: contextlib.nullcontext(engine))
    monkeypatch.setattr("gc.freeze", lambda: None)
    caplog.set_level(logging.INFO, "relight")

    def run_batch(content=None, *flags, source="in.jsonl", target="out.jsonl"):
        if content is not None:
            (tmp_path / source).write_bytes(content)
        caplog.clear()
        status = main(["run-batch", "-i", source, "-o", target, "--model", "tiny", *flags])
        return status, capsys.readouterr().err + caplog.text

    return run_batch


def written(tmp_path, name="out.jsonl"):
    return parse((tmp_path / name).read_bytes())


def test_results_have_the_form_and_the_order_of_vllm_with_the_errors_among_them(run_batch, tmp_path):
    chat = line("chat", H, model="tiny", messages=[{"role": "user", "content": "Hello"}], max_completion_tokens=4)
    content = jsonl([chat, "", "{oops", line("embed", "/v1/embeddings", input="a"), *LINES])
    status, said = run_batch(content, "--response-role", "helper", "--enable-prompt-tokens-details")
    chat, broken, embed, *rest = written(tmp_path)
    assert (status, [each["custom_id"] for each in rest]) == (0, list(map(str, range(20))))
    assert (list(chat), list(chat["response"])) == (
        ["id", "custom_id", "response", "error"],
        ["status_code", "request_id", "body"],
    )
    assert (chat["error"], chat["response"]["body"]["choices"][0]["message"]["role"]) == (None, "helper")
    assert broken["error"]["error"]["message"].startswith("line 3: it is not valid JSON")
    assert (embed["response"]["status_code"], embed["error"]["line"], embed["error"]["param"]) == (400, 4, "model")
    assert "23/23 requests done (100%)" in said
    assert "2 of the requests failed" in said


def test_input_as_people_save_it_gives_the_same_unseeded_results_and_fits_the_same_journal(run_batch, tmp_path):
    saved = codecs.BOM_UTF8 + "\r\n\r\n".join(LINES).encode()
    assert run_batch(jsonl(LINES))[0] == run_batch(saved, target="saved.jsonl")[0] == 0
    assert texts(written(tmp_path)) == texts(written(tmp_path, "saved.jsonl"))
    before = (tmp_path / "out.jsonl").read_bytes()
    _, said = run_batch(saved)
    assert "0 of 20 requests are to be run" in said
    assert [each.read_bytes() for each in tmp_path.glob("out*.jsonl")] == [before]


@pytest.mark.parametrize(
    ("content", "flags", "named"),
    [
        (json.dumps(list(map(json.loads, LINES))).encode(), [], "is a JSON array"),
        (jsonl(LINES + LINES[3:]), [], "line 21 repeats the custom_id '3' of line 4"),
        (b"", [], "has no requests"),
        (None, [], "cannot read in.jsonl: No such file"),
        (jsonl(LINES), ["-o", "in.jsonl"], "both name in.jsonl"),
        (jsonl(LINES), ["-o", "missing/out.jsonl"], "a folder that exists"),
        (jsonl(LINES), ["--max-inflight", "0"], "--max-inflight"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_cannot_run_is_refused_before_a_model_is_loaded(run_batch, tmp_path, monkeypatch, content, flags, named):
    monkeypatch.setattr("relight.dropin.async_llm.AsyncLLM", None)
    status, said = run_batch(content, *flags)
    assert (status, named in said) == (1, True), said
    assert {each.name for each in tmp_path.iterdir()} <= {"in.jsonl"}


def test_a_run_that_was_cut_short_goes_on_and_no_other_run_uses_its_journal(run_batch, engine, tmp_path, monkeypatch):
    def interrupt_at_80_percent(progress):
        if next(results) == 16:
            signal.raise_signal(signal.SIGTERM)

    run_batch(jsonl(LINES), target="undisturbed.jsonl")
    (tmp_path / "out.jsonl").write_text("earlier results\n")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):  # noqa: PT012
        results = itertools.count(1)
        patch.setattr(BatchProgress, "advance", interrupt_at_80_percent)
        run_batch(None, "--max-inflight=1")
    journal = (tmp_path / "out.jsonl.journal").read_bytes()

    refusals = {
        "other prompts or other parameters": run_batch(jsonl(LINES).replace(b"8", b"9"), source="other.jsonl"),
        "response_role was": run_batch(None, "--response-role=helper"),
    }
    with monkeypatch.context() as patch:
        patch.setattr(engine, "identity", engine.identity._replace(model={}))
        refusals["another model"] = run_batch()
    for named, (status, said) in refusals.items():
        assert (status, named in said, "out.jsonl.journal" in said) == (1, True, True), said
    assert (tmp_path / "out.jsonl.journal").read_bytes() == journal
    assert (tmp_path / "out.jsonl").read_text() == "earlier results\n"

    assert re.search(r"\b[34] of 20 requests are to be run", run_batch()[1])
    assert texts(written(tmp_path)) == texts(written(tmp_path, "undisturbed.jsonl"))
    assert (tmp_path / "out.1.jsonl").read_text() == "earlier results\n"


def test_once_its_output_is_written_a_journal_gives_way_to_another_run(run_batch, tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise RelightError("the disk is full")

    first, second = jsonl(LINES[:3]), jsonl(LINES[3:5])
    run_batch(first)
    before = (tmp_path / "out.jsonl").read_bytes()
    assert "repeats the custom_id" in run_batch(second * 2)[1]
    assert "0 of 3 requests are to be run" in run_batch(first)[1]

    with monkeypatch.context() as patch:
        patch.setattr("relight.cli.transfers.write_file", fail_to_write)
        assert "2 of 2 requests are to be run" in run_batch(second)[1]
    assert "belongs to another input file" in run_batch(first)[1]
    assert "0 of 2 requests are to be run" in run_batch(second)[1]
    assert [each["custom_id"] for each in written(tmp_path)] == ["3", "4"]
    assert (tmp_path / "out.1.jsonl").read_bytes() == before
    assert "2 of 2 requests are to be run" in run_batch(second, "--response-role=helper")[1]


def test_urls_are_read_and_written_and_their_secrets_are_not_shown(run_batch, tmp_path, monkeypatch):
    uploads, statuses = [], [403, 200]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(jsonl(LINES))

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(statuses.pop(0))
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as storage:
        threading.Thread(target=storage.serve_forever, args=[0.01]).start()
        try:
            places = {name: f"http://127.0.0.1:{storage.server_port}/{name}?secret" for name in ("source", "target")}
            (first, refused), (second, said) = (run_batch(None, "--output-tmp-dir=.", **places) for _ in range(2))
        finally:
            storage.shutdown()
    assert (first, second, "403" in refused, "secret" in refused + said) == (1, 0, True, False)
    assert "0 of 20 requests are to be run" in said
    assert (uploads[0], len(parse(uploads[0])), list(tmp_path.rglob("*"))) == (uploads[1], 20, [tmp_path / "relight"])


def test_metrics_are_served_during_the_run(run_batch, monkeypatch, caplog):
    def scrape(progress):
        port = re.search(r"the metrics are on 127.0.0.1 port (\d+)", caplog.text)[1]
        scraped.append(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)

    scraped = []
    monkeypatch.setattr(BatchProgress, "advance", scrape)
    assert run_batch(jsonl(LINES[:1]), "--enable-metrics", "--port=0")[0] == 0
    assert 'vllm:generation_tokens_total{engine="0",model_name="tiny"}' in scraped[0]


def command(tiny, folder, name):
    return [*RELIGHT, "run-batch", "-i", folder / "in.jsonl", "-o", folder / name, "--model", tiny, "--device=cpu"]


def finish(command):
    """Run to the end, and return the number of tokens that were computed."""
    status, _, log = run(command, 600)
    assert status == 0, log
    return int(re.search(r"computed (\d+) tokens", log)[1])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_run_that_is_killed_at_80_percent(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(unseeded_lines(4000, max_tokens=32)))
    computed = finish(command(tiny, tmp_path, "undisturbed.jsonl"))
    with Program(command(tiny, tmp_path, "out.jsonl")) as program:
        wait_until(lambda: "(80%)" in program.log, 600)
        program.process.kill()
    computed_again = finish(command(tiny, tmp_path, "out.jsonl"))
    print(f"computed {computed_again} of {computed} tokens: {computed_again / computed:.1%}")
    assert texts(written(tmp_path)) == texts(written(tmp_path, "undisturbed.jsonl"))
    assert computed_again < 0.25 * computed


@pytest.mark.slow
def test_a_run_whose_files_cannot_grow_says_so_and_goes_on_later(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(unseeded_lines(100)))
    flags = "--kv-cache-tokens=4096", "--max-inflight=1"  # Each result is then a write of its own, at any speed.
    limited = ["prlimit", f"--fsize={2**20}", *command(tiny, tmp_path, "out.jsonl"), *flags]
    status, _, log = run(limited)
    assert (status, "its disk is full" in log.splitlines()[-1], "Traceback" in log) == (1, True, False), log
    num_done = int(re.findall(r"(\d+)/100 requests done", log)[-1])
    status, _, log = run(command(tiny, tmp_path, "out.jsonl"))
    assert int(re.search(r"(\d+) of 100 requests are to be run", log)[1]) <= 100 - num_done
    assert [each["custom_id"] for each in written(tmp_path)] == list(map(str, range(100)))
