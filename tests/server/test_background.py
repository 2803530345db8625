"""Background responses, their streams, and stored responses that outlive a restart."""

import dataclasses
import itertools
import json
import re
import shutil
import time

import openai
import pytest
from openai.types.responses import Response

from relight.front.dispatch.dispatcher import Dispatcher
from relight.server.history import without_fields
from relight.server.openai.responses import background, events
from relight.server.options import ServerOptions
from tests.support.durable import R, sdk, snapshot, sql
from tests.support.in_process import serving_with
from tests.support.processes import wait_until
from tests.support.sdk_types import events_of, post, validate

BODY = {"input": "Hello", "max_output_tokens": 40, "ignore_eos": True, "background": True}
ENDLESS = BODY | {"max_output_tokens": 480, "temperature": 1.5}
WEATHER = {"type": "function", "name": "get_weather", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def shared(start):
    with start(api_key=["one", "two"]) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


def retrieve(server, name):
    return validate([Response], server.http.get(f"{R}/{name}").json())


def stream(server, name):
    return events_of(R, server.http.get(f"{R}/{name}", params={"stream": True}).text)


def text_of(reply):
    return reply["output"][0]["content"][0]["text"]


def test_a_response_runs_with_no_reader_and_is_continued_like_any_other(shared):
    body = BODY | {"seed": 1, "top_logprobs": 1}
    queued = post(shared, R, **body)
    assert (queued["status"], queued["background"], queued["output"]) == ("queued", True, [])
    done = wait_until(lambda: (now := retrieve(shared, queued["id"]))["status"] == "incomplete" and now)
    waited_for = post(shared, R, **body | {"background": False})
    assert text_of(done) == text_of(waited_for)
    assert len(done["output"][0]["content"][0]["logprobs"]) == len(waited_for["output"][0]["content"][0]["logprobs"])

    following = {"input": "More", "seed": 2, "max_output_tokens": 5}
    replies = [post(shared, R, previous_response_id=each["id"], **following) for each in (done, waited_for)]
    assert text_of(replies[0]) == text_of(replies[1])
    post(shared, R, input=[{"type": "item_reference", "id": done["output"][0]["id"]}], max_output_tokens=1)
    assert shared.http.get(f"{R}/{done['id']}/input_items").json()["data"][0]["content"][0]["text"] == "Hello"
    for method, route in ("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", ""):
        assert (
            shared.http.request(
                method, f"{R}/{done['id']}{route}", headers={"x-api-key": "two", "authorization": ""}
            ).status_code
            == 404
        )
    assert shared.http.delete(f"{R}/{done['id']}").json()["deleted"]
    assert shared.http.get(f"{R}/{done['id']}").status_code == 404


def test_the_engine_knows_a_response_by_its_request_id_and_never_by_its_secret_one(shared, monkeypatch):
    """That name is the one in crash records and traces."""
    names, submit = [], Dispatcher.submit
    monkeypatch.setattr(Dispatcher, "submit", lambda self, new: names.append(new[0].id) or submit(self, new))
    queued = shared.http.post(R, json=BODY, headers={"x-request-id": "job-7"}).json()
    assert stream(shared, queued["id"])[-1]["response"]["status"] == "incomplete"
    shared.http.post(R, json=BODY | {"background": False}, headers={"x-request-id": "job-8"})
    assert names == ["resp_job-7", "resp_job-8"]


def test_a_client_that_lost_its_connection_gets_the_rest_of_the_same_stream(shared):
    client = sdk(shared.url, "one")
    with client.responses.create(input="Hi", background=True, stream=True, max_output_tokens=60) as first:
        seen = list(itertools.islice(first, 4))
    name = seen[0].response.id
    seen += client.responses.retrieve(name, stream=True, starting_after=3)
    whole = stream(shared, name)
    assert [event.to_dict() for event in seen] == whole
    assert [event["type"].removeprefix("response.") for event in whole[:3]] == ["created", "queued", "in_progress"]
    assert whole[-1]["response"] == retrieve(shared, name)
    for after in range(len(whole) + 1):
        rest = shared.http.get(f"{R}/{name}", params={"stream": True, "starting_after": after}).text
        assert rest.count("event: ") == len(whole[after + 1 :])
    with client.responses.stream(response_id=name, starting_after=5) as helper:
        assert helper.get_final_response().output_text == text_of(whole[-1]["response"])


def test_a_cancelled_response_stops_and_its_stream_says_so(start, monkeypatch):
    frames = background._frames  # It never gets its last events, however fast the engine is.
    monkeypatch.setattr(background, "_frames", lambda w, output: frames(w, dataclasses.replace(output, finished=False)))
    monkeypatch.setattr(background, "WRITE_INTERVAL", 600)
    with start() as server:
        client = sdk(server.url)
        with client.responses.create(input="Hi", background=True, stream=True, extra_body=ENDLESS) as reading:
            name = next(each for each in reading if each.type == "response.in_progress").response.id
            assert retrieve(server, name)["status"] == "in_progress"
            early = server.http.post(R, json={"input": "a", "previous_response_id": name})
            assert (early.status_code, "is in_progress" in early.text) == (400, True)
            assert client.responses.cancel(name).status == "cancelled"
            last = list(reading)[-1]
        assert (last.type, last.response.status) == ("response.incomplete", "cancelled")
        assert client.responses.cancel(name).status == stream(server, name)[-1]["response"]["status"] == "cancelled"
        wait_until(lambda: not server.llm.status()["running"])
        assert sql(server, "SELECT count(*) FROM entries") == [(0,)]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"store": False}, "store is false"),
        ({"temperature": -1}, "temperature"),
        ({"guided_regex": "(", "ignore_eos": False}, "guided_regex"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_nothing_is_written(start, tmp_path, fields, named):
    with start(default_folder=tmp_path / "state") as server:
        refusal = server.http.post(R, json=BODY | fields)
    assert (refusal.status_code, named in refusal.text, list(tmp_path.iterdir())) == (400, True, [])


def test_an_ordinary_response_cannot_be_cancelled_or_streamed_again(shared):
    name = post(shared, R, input="a", max_output_tokens=1)["id"]
    assert "background" in shared.http.post(f"{R}/{name}/cancel").json()["message"]
    assert "background" in shared.http.get(f"{R}/{name}?stream=true").json()["message"]


def test_a_response_that_fails_says_why_in_its_object_and_in_its_stream(shared, monkeypatch):
    monkeypatch.setattr(background, "_frames", lambda *_: 1 / 0)
    name = post(shared, R, **BODY)["id"]
    with pytest.raises(openai.APIError, match="internal error"):
        list(sdk(shared.url, "one").responses.retrieve(name, stream=True))
    assert [event["type"] for event in stream(shared, name)[-2:]] == ["response.failed", "error"]
    assert (retrieve(shared, name)["status"], retrieve(shared, name)["error"]["code"]) == ("failed", "server_error")


def killed_after_each_write(serve, tmp_path, monkeypatch, body):
    """Run a response, and yield its events with those that a server gives which was killed after each of its writes.

    The tokens are slowed down, so that there are several writes. The outcome must not depend on how many.
    """
    folders, apply, append = [], Dispatcher.apply, events.append

    def copy_then_append(db, *given):  # Within the transaction, the files are as the write before has left them.
        folders.append(shutil.copytree(tmp_path / "first", tmp_path / str(len(folders))))
        append(db, *given)

    def apply_slowly(dispatcher, reports, index):
        for report in reports:
            apply(dispatcher, [report], index)
            time.sleep(0.03 * bool(report.progress))

    with monkeypatch.context() as patch, serve(tmp_path / "first") as server:
        patch.setattr(background, "WRITE_INTERVAL", 0)
        patch.setattr(events, "append", copy_then_append)
        patch.setattr(Dispatcher, "apply", apply_slowly)
        expected = post(server, R, **body | {"stream": True})
    for folder in folders:
        with serve(folder) as server:
            yield expected, stream(server, expected[0]["response"]["id"])


def outline(events):
    """All of a stream but how its text is cut into deltas, and the counts and digits that depend on the cache."""
    text = "".join(event.get("delta", "") for event in events)
    others = [without_fields(event, "sequence_number") for event in events if "delta" not in event]
    return text, re.sub(r'"(logprob|cache\w+)": [-\d.e]+', "", json.dumps(others))


def test_after_a_kill_at_any_write_the_stream_goes_on_with_the_same_text_and_logprobs(start, tmp_path, monkeypatch):
    body = BODY | {"max_output_tokens": 8, "top_logprobs": 2}
    for expected, resumed in killed_after_each_write(start, tmp_path, monkeypatch, body):
        assert outline(resumed) == outline(expected)


def test_after_a_kill_at_any_write_reasoning_and_calls_keep_their_ids(agent_server, tmp_path, monkeypatch):
    def serve(folder):
        return serving_with(agent_server.llm, ServerOptions(state_dir=str(folder)))

    body = {"input": "#weather", "tools": [WEATHER], "background": True, "temperature": 0}
    for expected, resumed in killed_after_each_write(serve, tmp_path, monkeypatch, body):
        assert [item["type"] for item in expected[-1]["response"]["output"]] == [
            "reasoning",
            "message",
            "function_call",
        ]
        assert outline(resumed) == outline(expected)


def test_with_a_state_dir_ordinary_responses_outlive_a_restart_and_share_their_history(start, tmp_path):
    turn = {"max_output_tokens": 4, "seed": 1}
    with start(tmp_path / "state") as server:
        first = post(server, R, input="Hello " * 30, **turn)
        second = post(server, R, input="More", previous_response_id=first["id"], stream=True, **turn)[-1]["response"]
        killed = snapshot(server, tmp_path / "killed")
        assert sql(server, "SELECT count(*) FROM links") == [(5,)]  # two inputs, two outputs, and the settings
        expected = post(server, R, input="Again", previous_response_id=second["id"], **turn)
    with start(killed) as server:
        assert retrieve(server, second["id"]) == second
        assert server.http.delete(f"{R}/{first['id']}").status_code == 200
        assert text_of(post(server, R, input="Again", previous_response_id=second["id"], **turn)) == text_of(expected)
    with start(killed) as server:
        assert server.http.get(f"{R}/{first['id']}").status_code == 404
