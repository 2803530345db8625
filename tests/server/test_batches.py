"""The Files and Batch APIs."""

import asyncio
import codecs
import contextlib
import gc
import io
import itertools
import json
import random
import threading
import time
from types import SimpleNamespace

import openai
import pytest
from openai.types import Batch, FileDeleted, FileObject

from relight.core.errors import EngineUnavailableError
from relight.front.journal.journal import Journal
from relight.front.journal.trail import Trails
from relight.server.durable.entries import DEATHS_OF_A_SUSPECT, take_entries
from relight.server.limiter import RequestLimiter
from relight.server.openai.batches import service, table
from relight.server.openai.batches.lines import read_pages
from relight.server.openai.batches.usage import Usage
from relight.server.openai.files import form
from relight.server.openai.files.table import read_content
from relight.server.options import ServerOptions
from relight.server.served import ServedModel
from tests.support.durable import (
    C,
    H,
    R,
    checked,
    create_batch,
    current,
    ended,
    jsonl,
    line,
    parse,
    post_file,
    results,
    sdk,
    snapshot,
    sql,
    texts,
    unseeded_lines,
)
from tests.support.processes import wait_until

ASK = [{"role": "user", "content": "Hello"}]
SLOW = jsonl(unseeded_lines(400, max_tokens=200))  # it never ends within a test


@pytest.fixture(scope="module")
def shared(start):
    with start(api_key=["one", "two"], max_body_bytes=2**16, max_file_bytes=2**22) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


def test_the_sdk_uploads_runs_lists_and_deletes(shared):
    client, content = sdk(shared.url, "one"), jsonl(line(n, prompt="a", seed=n) for n in range(5))
    lifetime = {"anchor": "created_at", "seconds": 7200}
    file = client.files.create(file=('é "q".jsonl', content), purpose="batch", expires_after=lifetime)
    assert (file.bytes, file.expires_at - file.created_at, file.filename) == (len(content), 7200, "é %22q%22.jsonl")
    assert client.files.content(file.id).content == content
    batch = client.batches.create(
        input_file_id=file.id, endpoint=C, completion_window="24h", metadata={"a": "b"}, output_expires_after=lifetime
    )
    assert checked(FileDeleted, shared.http.delete(f"/v1/files/{file.id}"))["deleted"]  # the batch still gets it

    done = Batch(**ended(shared, {"id": batch.id}))
    assert (done.status, done.metadata, done.error_file_id, done.model) == ("completed", {"a": "b"}, None, "tiny")
    assert done.request_counts.model_dump() == {"total": 5, "completed": 5, "failed": 0}
    assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at < done.expires_at
    output = client.files.retrieve(done.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    alone = [shared.http.post(C, json={"prompt": "a", "seed": n}).json()["choices"][0]["text"] for n in range(5)]
    assert texts(results(shared, {"id": batch.id})) == [(str(n), [text]) for n, text in enumerate(alone)]
    assert batch.id in [each.id for each in client.batches.list(limit=1)]
    assert output.id in [each.id for each in client.files.list(purpose="batch_output")]
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)


def test_a_list_goes_on_from_a_file_that_has_been_deleted(shared):
    client = sdk(shared.url, "two")
    names = [client.files.create(file=b"x", purpose="batch").id for _ in range(5)]
    assert [each.id for each in client.files.list(limit=2, order="asc")] == names
    assert [client.files.delete(each.id).id for each in client.files.list(limit=2)] == names[::-1]


def test_a_file_of_several_pieces_comes_back_whole_and_a_larger_one_is_refused(shared):
    content = random.Random(0).randbytes(2**22 - 6) + b"\r\n--\r\n"
    file = checked(FileObject, post_file(shared, content))
    assert shared.http.get(f"/v1/files/{file['id']}/content").content == content
    for extra in 1, 2**17:
        refusal = post_file(shared, content + bytes(extra))
        assert (refusal.status_code, "--max-file-bytes" in refusal.text) == (413, True)


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"json": {"purpose": "batch"}}, "multipart/form-data"),
        ({"files": {"file": b"x"}}, "purpose"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "purpose"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, "file"),
        (
            {"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "5"}},
            "expires_after.seconds",
        ),
        ({"content": b"--b\r\n\r\ncut", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "not a whole"),
        ({"content": b"", "headers": {"content-type": "multipart/form-data; boundary*"}}, "multipart/form-data"),
        ({"files": [("file", b"x"), ("file", b"y")], "data": {"purpose": "batch"}}, "'file' twice"),
        ({"content": b"", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "not a whole"),
    ],
)
def test_a_bad_upload_is_refused_by_name(shared, request_, named):
    refusal = shared.http.post("/v1/files", **request_)
    assert (refusal.status_code, named in refusal.json()["error"]["message"]) == (400, True), refusal.text


@pytest.mark.parametrize(
    ("parameters", "filename"),
    [
        ("name=file; filename=a.jsonl; filename*=utf-8''a.jsonl", "a.jsonl"),
        (r'filename="a;  name=\"b\""; NAME="file"', 'a;  name="b"'),
        ('name="file"; filename="=?x?q?=ff?="', "=?x?q?=ff?="),
        ('name="file"; filename*', "upload"),
    ],
)
def test_a_form_is_read_as_clients_write_it(shared, parameters, filename):
    fields = ('name="purpose"', "batch"), (f"{parameters}\r\nContent-Type: text/plain; name=other", "x")
    body = "".join(f"--b c\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in fields)
    headers = {"content-type": 'multipart/form-data; charset=utf-8; boundary="b c"'}
    file = checked(FileObject, shared.http.post("/v1/files", content=f"{body}--b c--", headers=headers))
    assert (file["filename"], file["bytes"]) == (filename, 1)


def test_an_upload_in_many_pieces_takes_no_memory_for_each():
    async def pieces():
        for _ in range(2000):
            yield b"x"

    limiter, request = RequestLimiter(ServerOptions()), SimpleNamespace(headers={}, stream=pieces)
    with contextlib.ExitStack() as held:
        gc.collect()
        before = len(gc.get_objects())
        asyncio.run(form.spool(request, io.BytesIO(), limiter, held))
        gc.collect()
        assert len(gc.get_objects()) - before < 2000
        assert limiter.upload_bytes.held == 2000
    assert limiter.upload_bytes.held == 0


@pytest.mark.parametrize(
    "field",
    [{"endpoint": "/v1/moderations"}, {"completion_window": "31d"}, {"metadata": {"a": 1}}, {"input_file_id": "x"}],
)
def test_a_bad_batch_is_refused_by_name(shared, field):
    body = {"input_file_id": post_file(shared, b"x").json()["id"], "endpoint": C, "completion_window": "24h"}
    refusal = shared.http.post("/v1/batches", json=body | field)
    assert refusal.status_code in (400, 404)
    assert refusal.json()["error"]["message"].startswith(*field)


@pytest.mark.parametrize(
    ("route", "body", "read"),
    [
        (C, {"prompt": ["a", "b"], "n": 2, "logprobs": 0, "echo": True}, lambda r: [c["text"] for c in r["choices"]]),
        (H, {"messages": ASK, "max_tokens": 9}, lambda reply: reply["choices"]),
        (R, {"input": "Hello", "max_output_tokens": 9}, lambda reply: reply["output"][0]["content"]),
        ("/v1/messages", {"messages": ASK, "max_tokens": 9}, lambda reply: reply["content"]),
        ("/generate", {"prompt": "a"}, lambda reply: reply["text"]),
    ],
)
def test_a_line_gets_the_reply_of_its_route(shared, route, body, read):
    [result] = results(shared, create_batch(shared, jsonl([line("a", route, seed=3, **body)]), route))
    assert (result["custom_id"], result["error"], result["response"]["status_code"]) == ("a", None, 200)
    assert read(result["response"]["body"]) == read(shared.http.post(route, json=body | {"seed": 3}).json())


def test_a_batchs_usage_is_the_sum_of_its_lines_that_succeed(shared):
    lines = [line(n, prompt=["a" * 100, "b"], n=2, best_of=3, max_tokens=n + 1) for n in range(3)]
    for _ in range(2):  # The second time, the prompts are cached.
        batch = ended(shared, create_batch(shared, jsonl([*lines, line("bad", prompt="a", temperature=-1)])))
        own = [each["response"]["body"]["usage"] for each in results(shared, batch)]
        cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in own)
        assert batch["usage"] == {
            "input_tokens": sum(each["prompt_tokens"] for each in own),
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": sum(each["completion_tokens"] for each in own),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": sum(each["total_tokens"] for each in own),
        }
    assert cached


def test_a_batchs_usage_has_the_reasoning_of_its_responses(agent_server):
    batch = ended(agent_server, create_batch(agent_server, jsonl([line("a", R, input="#weather")]), R))
    [result] = results(agent_server, batch)
    own = result["response"]["body"]["usage"]
    assert own["output_tokens_details"]["reasoning_tokens"]
    assert batch["usage"] == own | {"input_tokens_details": batch["usage"]["input_tokens_details"]}


def test_lines_that_are_alike_and_have_no_seed_get_different_samples(shared):
    content = jsonl(line(n, prompt=["a", "a"], ignore_eos=True) for n in range(3))
    batches = [results(shared, create_batch(shared, content)) for _ in range(2)]
    assert len({text for batch in batches for _, choices in texts(batch) for text in choices}) == 12


BAD_LINES = [
    (b'{"custom_id": "cut", "url": "/v1/comp', "cut", "not valid JSON"),
    (b'{"custom_id": "latin", "body": {"prompt": "\xe9"}}', "latin", "UTF-8"),
    (b"[1, 2]", None, "must be a JSON object"),
    (b'{"url": "/v1/completions", "body": {"prompt": "a"}}', None, "custom_id"),
    (b'{"custom_id": "\\ud800", "url": "/v1/completions", "body": {"prompt": "a"}}', None, "custom_id"),
    (line("get", prompt="a").replace("POST", "GET").encode(), "get", "method"),
    (line("route", H, messages=ASK).encode(), "route", "the batch's endpoint"),
    (line("value", prompt="a", temperature=-1).encode(), "value", "temperature"),
    (line("model", prompt="a", model="other").encode(), "model", "does not exist"),
    (line("stream", prompt="a", stream=True).encode(), "stream", "stream must be false"),
    (line("context", prompt="x" * 9000).encode(), "context", "maximum context length"),
    (line("regex", prompt="a", guided_regex="(").encode(), "regex", "guided_regex"),
    (line("long", prompt="x" * 2**17).encode(), "long", "--max-body-bytes"),
    (b'{"custom_id": "deep", "body": ' + b"[" * 5000 + b"]" * 5000 + b"}", "deep", "nested deeper"),
]


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_run(shared):
    pairs = ([line(n, prompt="a").encode(), b"", bad] for n, (bad, *_) in enumerate(BAD_LINES))
    batch = create_batch(shared, b"\n".join(each for pair in pairs for each in pair))
    assert [each["custom_id"] for each in results(shared, batch)] == list(map(str, range(len(BAD_LINES))))
    errors = results(shared, batch, "error_file_id")
    for index, (result, (_, custom_id, named)) in enumerate(zip(errors, BAD_LINES, strict=True), 1):
        message = result["response"]["body"]["error"]["message"]
        assert (result["custom_id"], result["error"]["line"]) == (custom_id, 3 * index)
        assert message.startswith(f"line {3 * index}: ")
        assert named in message == result["error"]["message"]
        assert 400 <= result["response"]["status_code"] < 500


def test_input_as_people_save_it_gives_the_same_results(shared):
    lines = [line(n, prompt="Zürich\u2028", seed=n).replace("\\u2028", "\u2028") for n in range(4)]
    saved = codecs.BOM_UTF8 + "\r\n\r\n \t\r\n".join(lines).encode()
    assert texts(results(shared, create_batch(shared, saved))) == texts(
        results(shared, create_batch(shared, jsonl(lines)))
    )


ARRAY = [json.loads(each) for each in unseeded_lines(2)]


@pytest.mark.parametrize(
    ("content", "named", "number"),
    [
        (json.dumps(ARRAY).encode(), "is a JSON array", 1),
        (json.dumps(ARRAY * 2000).encode(), "is a JSON array", 1),
        (codecs.BOM_UTF8 + b"\n" + json.dumps(ARRAY, indent=2).encode(), "is a JSON array", 2),
        (json.dumps(ARRAY[0], indent=2).encode(), "spans several lines", 1),
        (jsonl(unseeded_lines(2)).decode().encode("utf-16"), "UTF-16", 1),
        (jsonl(unseeded_lines(600) * 2), "line 601 repeats the custom_id '0' of line 1", 601),
        (b"\n\n", "has no requests", None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_that_is_wrong_as_a_whole_fails_with_the_cause(shared, content, named, number):
    batch = ended(shared, create_batch(shared, content))
    [error] = batch["errors"]["data"]
    assert (batch["status"], batch["output_file_id"], error["line"]) == ("failed", None, number)
    assert named in error["message"]


def test_lines_run_by_priority_and_beside_those_that_start_alike():
    stems = ["s" * 3000 + name * 3000 for name in "abc"] + ["d" * 100]
    lines = [line(n, prompt=f"{stems[n % 4]} {n}", priority=-(n == 22)) for n in range(40)]
    [page] = read_pages([jsonl(lines)], 2**20)
    first, *rest = (int(each.custom_id) for each in sorted(page, key=lambda each: each.rank))
    assert first == 22
    assert sum(a % 4 != b % 4 for a, b in itertools.pairwise(rest)) == 3


@pytest.mark.parametrize("prompt", ["Line {}", "the same for all"])
def test_the_work_of_the_journal_for_a_line_does_not_grow_with_the_batch(tmp_path, prompt):
    def steps_per_line(db, num_lines):
        steps, batch = itertools.count(), table.add_batch(db, "", 0)
        db.set_progress_handler(lambda: next(steps) < 0, 100)
        for page in read_pages([jsonl(line(n, prompt=prompt.format(n)) for n in range(num_lines))], 2**20):
            table.add_lines(db, batch.id, page)
        taken = [take_entries(db, Trails(), batch.id)]
        while taken[-1]:
            taken.append(take_entries(db, Trails(), batch.id, taken[-1][-1].rank))
        for entry in itertools.chain(*taken):
            table.add_result(db, batch.id, entry.id, entry.number, b"{}", Usage())
        assert table.load(db, batch.id).data.output.num_lines == num_lines
        return next(steps) / num_lines

    with Journal(tmp_path / "journal") as journal:
        small, large = (journal.write(steps_per_line, size).result() for size in (300, 3000))
    assert large < 1.05 * small


def test_an_early_end_takes_a_few_statements_for_a_page_of_lines(tmp_path):
    def close(db):
        batch, statements = table.add_batch(db, "", 0), set()
        for page in read_pages([jsonl(unseeded_lines(1000))], 2**20):
            table.add_lines(db, batch.id, page)
        table.begin(db, batch.id)
        db.set_trace_callback(statements.add)  # It repeats a statement for each trigger.
        while table.close_lines(db, batch.id, "cancelled"):
            pass
        assert len(statements) < 30
        return table.load(db, batch.id).data.errors

    with Journal(tmp_path / "journal") as journal:
        errors = journal.write(close).result()
        content = b"".join(read_content(journal, errors.file))
    assert (errors.num_lines, errors.size) == (1000, len(content))
    assert [each["custom_id"] for each in parse(content)] == list(map(str, range(1000)))


def test_a_key_sees_only_its_own(shared):
    batch = ended(shared, create_batch(shared, jsonl(unseeded_lines(1))))
    other, file = {"authorization": "Bearer two"}, f"/v1/files/{batch['output_file_id']}"
    again = {name: batch[name] for name in ("input_file_id", "endpoint", "completion_window")}
    tries = [("GET", file), ("GET", f"{file}/content"), ("DELETE", file), ("GET", f"/v1/batches/{batch['id']}")]
    tries += [("POST", f"/v1/batches/{batch['id']}/cancel"), ("POST", "/v1/batches")]
    assert {shared.http.request(*each, headers=other, json=again).status_code for each in tries} == {404}
    assert [shared.http.get(route, headers=other).json()["data"] for route in ("/v1/files", "/v1/batches")] == [[], []]
    assert shared.http.get(file).status_code == 200


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_ends_early_has_each_line_once_and_requests_pass_it(start, tmp_path, ending):
    with start(tmp_path) as server:
        quick = line("quick", prompt="a", max_tokens=1, priority=-1).encode() + b"\n"
        batch = create_batch(server, quick + SLOW)
        wait_until(
            lambda: current(server, batch)["request_counts"]["completed"] and server.llm.status()["running"] == 8
        )
        preemptions = server.llm.status()["preemptions"]
        wait_until(
            lambda: server.http.post(C, json={"prompt": "a"}) and server.llm.status()["preemptions"] > preemptions
        )
        assert server.llm.status()["waiting"] <= 16  # the rest is on disk
        if ending == "cancelled":
            assert checked(Batch, server.http.post(f"/v1/batches/{batch['id']}/cancel"))["status"] == "cancelling"
    with pytest.MonkeyPatch.context() as patch:
        now = time.time
        patch.setattr(service, "time", SimpleNamespace(time=lambda: now() + 86400 * (ending == "expired")))
        with start(tmp_path) as server:
            assert ended(server, batch)["status"] == ending
            finished, failed = results(server, batch), results(server, batch, "error_file_id")
            assert sorted(each["custom_id"] for each in finished + failed) == sorted(["quick", *map(str, range(400))])
            assert {each["error"]["code"] for each in failed} == {f"batch_{ending}"}
            assert sql(server, "SELECT count(*) FROM trails") == [(0,)]
            wait_until(lambda: not server.llm.status()["running"])


def test_a_batch_goes_on_after_a_kill_and_after_a_clean_end_to_the_undisturbed_texts(start, tmp_path):
    with start(tmp_path / "first") as server:
        batch = create_batch(server, jsonl(unseeded_lines(60, max_tokens=20)))
        acknowledged = snapshot(server, tmp_path / "acknowledged")
        wait_until(lambda: current(server, batch)["request_counts"]["completed"])
        midway = snapshot(server, tmp_path / "midway")
        expected = texts(results(server, batch))
        usage = current(server, batch)["usage"]
    assert [custom_id for custom_id, _ in expected] == list(map(str, range(60)))
    with start(midway) as server:
        assert texts(results(server, batch)) == expected
        assert current(server, batch)["usage"]["total_tokens"] == usage["total_tokens"]
    with start(acknowledged) as server:
        sql(server, "UPDATE entries SET deaths = 0")  # The copy counts as one, and the end of this server must not.
        wait_until(lambda: current(server, batch)["request_counts"]["completed"])
    with start(acknowledged) as server:
        assert sql(server, "SELECT count(*) FROM entries WHERE deaths") == [(0,)]
        assert texts(results(server, batch)) == expected


def test_a_line_that_kills_the_server_each_time_is_found_and_fails_alone(start, tmp_path, monkeypatch):
    """The server dies with the poison in hand: what is on disk then is copied, and the next server starts from that."""
    prepare, folders, met = ServedModel.prepare, [tmp_path / "0"], threading.Semaphore(0)

    def stop_at_the_poison(served, job, resume):
        if job.body.prompt == "poison":
            met.release()
            raise EngineUnavailableError("this server is as good as dead")
        return prepare(served, job, resume)

    monkeypatch.setattr(ServedModel, "prepare", stop_at_the_poison)
    monkeypatch.setattr("relight.server.durable.tasks.FIRST_RETRY", 600)
    monkeypatch.setattr("relight.server.durable.runner.MAX_DEATHS", DEATHS_OF_A_SUSPECT + 2)
    batch, content = None, jsonl([line("poison", prompt="poison", priority=-1), *unseeded_lines(3)])
    for death in range(1, DEATHS_OF_A_SUSPECT + 3):
        with start(folders[-1]) as server:
            batch = batch or create_batch(server, content)
            assert met.acquire(timeout=60)
            folders.append(snapshot(server, tmp_path / str(death)))
    with start(folders[-1]) as server:
        assert [each["custom_id"] for each in results(server, batch)] == ["0", "1", "2"]
        [poison] = results(server, batch, "error_file_id")
        assert f"the server has died {DEATHS_OF_A_SUSPECT + 2} times" in poison["error"]["message"]


def test_what_has_expired_is_not_found_and_leaves_the_disk(start, tmp_path):
    with start(tmp_path) as server:
        batch = ended(server, create_batch(server, jsonl(unseeded_lines(3))))
        server.http.post(R, json={"input": "a", "max_output_tokens": 3})
        sql(server, "UPDATE objects SET expires_at = 1")
        assert server.http.get(f"/v1/files/{batch['output_file_id']}").status_code == 404
        assert server.http.get("/v1/batches").json()["data"] == []
    with start(tmp_path) as server:
        wait_until(lambda: sql(server, "SELECT size FROM usage") == [(0,)])
        assert {sql(server, f"SELECT count(*) FROM {name}")[0] for name in ("objects", "parts", "links")} == {(0,)}
