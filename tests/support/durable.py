"""Batches and background responses, as their clients use them, and ways to get at a server's journal."""

import contextlib
import itertools
import json
import shutil

import openai
import pytest
from openai.types import Batch, FileObject

from relight.front.journal.trail import Trail
from tests.support.processes import wait_until

C, H, R = "/v1/completions", "/v1/chat/completions", "/v1/responses"
ENDED = "completed", "failed", "expired", "cancelled"


def line(custom_id, url=C, **body):
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def jsonl(lines):
    return "".join(f"{each}\n" for each in lines).encode()


def unseeded_lines(count, max_tokens=8):
    return [line(n, prompt=f"Story {n}:", max_tokens=max_tokens, ignore_eos=True) for n in range(count)]


def parse(content):
    return [json.loads(each) for each in content.splitlines()]


def texts(results):
    """List each result's custom_id with the texts of its choices."""
    return [(each["custom_id"], [c["text"] for c in each["response"]["body"]["choices"]]) for each in results]


def sdk(url, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http)


def checked(kind, response):
    """Return a reply's JSON, once it has been validated strictly as one of the SDK's types."""
    assert response.status_code == 200, response.text
    kind.model_validate_json(response.text, strict=True)
    return response.json()


def post_file(server, content, **fields):
    return server.http.post("/v1/files", files={"file": ("in.jsonl", content)}, data={"purpose": "batch"} | fields)


def create_batch(server, content, endpoint=C, **fields):
    file = checked(FileObject, post_file(server, content))
    body = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"} | fields
    return checked(Batch, server.http.post("/v1/batches", json=body))


def current(server, batch):
    return checked(Batch, server.http.get(f"/v1/batches/{batch['id']}"))


def ended(server, batch):
    return wait_until(lambda: (now := current(server, batch))["status"] in ENDED and now, 120)


def results(server, batch, file="output_file_id"):
    response = server.http.get(f"/v1/files/{ended(server, batch)[file]}/content")
    assert response.status_code == 200, response.text
    return parse(response.content)


def sql(server, statement, *values):
    return server.state.existing.write(lambda db: db.execute(statement, values).fetchall()).result()


def snapshot(server, folder):
    """Copy the state folder as a SIGKILL would leave it now."""
    server.state.existing.read(lambda _: shutil.copytree(server.state.folder, folder)).result()
    return folder


def fill_the_disk(server, *, full=True):
    """Have SQLite fail each write that needs another page, with the error of a full disk."""
    server.state.existing.read(
        lambda db: db.execute(f"PRAGMA max_page_count = {1 if full else 2**30}").fetchall()
    ).result()


@contextlib.contextmanager
def dying_after(num_reports):
    """Let only the engine's first reports reach the disk, as if the process had been killed after them."""
    note, count = Trail._note, itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trail, "_note", lambda *given: note(*given) if next(count) < num_reports else None)
        yield count
