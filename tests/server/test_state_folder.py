"""A server's state folder: when it is made, whose it is, and what happens when its disk or its journal fails."""

import hashlib
import stat

import openai
import psutil
import pytest

from relight import JournalError
from relight.server.durable.state import JOURNAL_NAME, default_folder
from tests.support.durable import (
    C,
    R,
    create_batch,
    current,
    ended,
    fill_the_disk,
    jsonl,
    line,
    post_file,
    results,
    sdk,
    snapshot,
    sql,
    texts,
    unseeded_lines,
)
from tests.support.processes import wait_until

BACKGROUND = {"input": "Hello", "max_output_tokens": 30, "ignore_eos": True, "background": True}


def serves_requests(server):
    stored = server.http.post(R, json={"input": "a" * 300, "max_output_tokens": 2}).json()
    routes = "/health", f"{R}/{stored['id']}"
    return server.http.post(C, json={"prompt": "a"}).is_success and all(server.http.get(r).is_success for r in routes)


def test_nothing_is_written_until_work_is_to_be_kept_and_then_it_is_private(start, tmp_path):
    folder, key = tmp_path / "state", "a-secret-key"
    with start(default_folder=folder, api_key=[key]) as server:
        server.http.headers["x-api-key"] = key
        assert serves_requests(server)
        assert [server.http.get(route).json()["data"] for route in ("/v1/files", "/v1/batches")] == [[], []]
        assert {server.http.get(f"/v1/{kind}/x").status_code for kind in ("files", "batches", "responses")} == {404}
        assert not folder.exists()
        batch = ended(server, create_batch(server, jsonl(unseeded_lines(1))))
        assert serves_requests(server)
        assert sql(server, "SELECT count(*) FROM links") == [(0,)]  # ordinary responses need --state-dir
        assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    digest, stored = hashlib.sha256(key.encode()), (folder / JOURNAL_NAME).read_bytes()
    assert not any(secret in stored for secret in (key.encode(), digest.digest(), digest.hexdigest().encode()))
    with start(default_folder=folder, api_key=["another", key]) as server:
        server.http.headers["x-api-key"] = key
        assert current(server, batch) == batch


def test_the_default_folder_follows_xdg_and_differs_by_model_and_port(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    folders = {default_folder(*each) for each in [("a/m", 1), ("b/m", 1), ("a/m", 2), ("../é\n", 1)]}
    assert (len(folders), {str(each.parent) for each in folders}) == (4, {"/state/relight"})
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert default_folder(str(tmp_path), 1) == default_folder(f"{tmp_path}/", 1)
    assert default_folder("m", 1).parent == tmp_path / ".local/state/relight"


def test_with_a_seed_unseeded_work_is_the_same_on_every_server_whatever_else_it_serves(start):
    def run(seed, num_requests):
        with start(seed=seed) as server:
            for _ in range(num_requests):
                assert serves_requests(server)
            return texts(results(server, create_batch(server, jsonl(unseeded_lines(2)))))

    assert run(7, 0) == run(7, 1) != run(8, 0)


def test_a_second_server_on_a_named_folder_does_not_start(start, tmp_path):
    with start(tmp_path), pytest.raises(JournalError, match="is in use by another run"), start(tmp_path):
        pass


def test_unfinished_work_is_never_continued_with_other_settings_or_another_model(start, tmp_path, monkeypatch):
    with start(tmp_path) as server:
        batch = create_batch(server, jsonl(unseeded_lines(400, max_tokens=200)))
    before = (tmp_path / JOURNAL_NAME).read_bytes()
    with (
        pytest.raises(JournalError, match='response_role was "assistant" and is "x"'),
        start(tmp_path, response_role="x"),
    ):
        pass
    with start(default_folder=tmp_path, response_role="x") as server:
        assert "response_role" in server.http.get("/v1/batches").json()["message"]
        assert serves_requests(server)
    assert (tmp_path / JOURNAL_NAME).read_bytes() == before

    with start(tmp_path) as server:
        server.http.post(f"/v1/batches/{batch['id']}/cancel")
        ended(server, batch)
    with start(tmp_path, response_role="x") as server:  # Nothing is unfinished now.
        assert current(server, batch)["status"] == "cancelled"
    own = start.llm.identity
    monkeypatch.setattr(start.llm, "identity", own._replace(model=own.model | {"weights": "other"}))
    with pytest.raises(JournalError, match="another model"), start(tmp_path):
        pass


def test_a_full_disk_refuses_new_work_and_holds_up_the_old_until_there_is_room(start, tmp_path, monkeypatch):
    monkeypatch.setattr("relight.server.durable.tasks.FIRST_RETRY", 0.1)
    monkeypatch.setattr("relight.server.durable.tasks.LAST_RETRY", 0.1)
    content = jsonl(line(n, prompt="a", max_tokens=30, ignore_eos=True, logprobs=20) for n in range(20))
    with start(tmp_path / "state") as server:
        engine = psutil.Process(server.llm.status()["processes"][0]["pid"])
        engine.suspend()  # so that the work is unfinished when the disk fills
        try:
            batch, name = (
                create_batch(server, content),
                server.http.post(R, json=BACKGROUND | {"top_logprobs": 20}).json()["id"],
            )
            wait_until(lambda: current(server, batch)["status"] == "in_progress")
            undisturbed = snapshot(server, tmp_path / "undisturbed")
            fill_the_disk(server)
        finally:
            engine.resume()
        refusal = post_file(server, bytes(2**20))
        assert (refusal.status_code, "its disk is full" in refusal.text) == (507, True)
        errors = wait_until(lambda: current(server, batch)["errors"])
        assert "its disk is full" in errors["data"][0]["message"]
        with pytest.raises(openai.APIError, match=r"its disk is full.*starting_after="):
            list(sdk(server.url).responses.retrieve(name, stream=True))
        assert serves_requests(server)

        fill_the_disk(server, full=False)
        finished = texts(results(server, batch))
        reply = wait_until(lambda: server.http.get(f"{R}/{name}").json()["output"])
    with start(undisturbed) as server:
        assert texts(results(server, batch)) == finished
        [message] = wait_until(lambda: server.http.get(f"{R}/{name}").json()["output"])
        assert message["content"][0]["text"] == reply[0]["content"][0]["text"]


def test_a_key_cannot_store_more_than_its_share_and_its_oldest_responses_make_room(start, tmp_path):
    with start(tmp_path, api_key=["one", "two"], max_state_bytes=2**17) as server:
        server.http.headers["x-api-key"] = "one"
        assert serves_requests(server)
        assert post_file(server, bytes(2**16)).status_code == 507
        assert sql(server, "SELECT count(*) FROM objects") == [(1,)]
        file = post_file(server, bytes(2**16 - 1000)).json()
        assert sql(server, "SELECT name FROM objects") == [(file["id"],)]
        refusal = server.http.post(R, json=BACKGROUND)
        assert (refusal.status_code, "--max-state-bytes" in refusal.text) == (507, True)
        assert serves_requests(server)
        server.http.headers["x-api-key"] = "two"
        assert post_file(server, bytes(2**15)).is_success


def test_a_server_that_keeps_nothing_says_so(start):
    with start(max_state_bytes=0) as server:
        for refusal in post_file(server, b"x"), server.http.post(R, json=BACKGROUND):
            assert (refusal.status_code, "--max-state-bytes is 0" in refusal.text) == (400, True)


def test_a_damaged_journal_is_named_and_left_alone_and_requests_go_on(start, tmp_path, caplog):
    with start(tmp_path) as server:
        batch = ended(server, create_batch(server, jsonl(unseeded_lines(3))))
    path = tmp_path / JOURNAL_NAME
    sound = path.read_bytes()
    path.write_bytes(damaged := sound[:8192] + bytes(16384) + sound[24576:])
    with start(tmp_path) as server:
        refusals = post_file(server, b"x"), server.http.get("/v1/batches"), server.http.post(R, json=BACKGROUND)
        assert {(each.status_code, f"{path} is damaged" in each.text) for each in refusals} == {(503, True)}
        assert serves_requests(server)
    assert f"{path} is damaged" in caplog.text
    assert path.read_bytes() == damaged

    path.write_bytes(sound.replace(b"Story 1", b"Story 9"))  # SQLite sees nothing wrong with this.
    with start(tmp_path) as server:
        assert "checksum" in server.http.get(f"/v1/files/{batch['input_file_id']}/content").json()["message"]
        assert post_file(server, b"x").status_code == 503
        assert len(results(server, batch)) == 3


def test_what_was_acknowledged_does_not_depend_on_the_log(start, tmp_path):
    with start(tmp_path / "state") as server:
        batch = create_batch(server, jsonl(unseeded_lines(3)))
        expected = texts(results(server, batch))
        name = server.http.post(R, json=BACKGROUND).json()["id"]
        killed = snapshot(server, tmp_path / "killed")
    (killed / f"{JOURNAL_NAME}-wal").write_bytes(b"noise" * 1000)
    with start(killed) as server:
        assert texts(results(server, batch)) == expected
        assert wait_until(lambda: server.http.get(f"{R}/{name}").json()["output"])
