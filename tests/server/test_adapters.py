"""Adapters by their names on every route, loaded at the start and at run time, and through kills."""

import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from relight import AsyncLLM
from relight.core.options import DEFAULT_MAX_LORAS
from relight.front.checkpoint import hub
from relight.front.dispatch.dispatcher import Dispatcher
from relight.server.options import ServerOptions
from tests.support.adapters import PeftOracle, edited_adapter, save_adapter
from tests.support.checkpoints import SMOL, byte_level_tokenizer, ids
from tests.support.durable import C, H, R, create_batch, current, jsonl, line, results, sdk, snapshot, texts
from tests.support.families import save_variant
from tests.support.faults import hit
from tests.support.in_process import serving_with
from tests.support.metrics import families
from tests.support.oracle import NEAR_TIE
from tests.support.processes import Server, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ASK = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True}
BODIES = {
    C: {"prompt": "Hello", "max_tokens": 12},
    H: {"messages": ASK, "max_tokens": 12},
    R: {"input": ASK, "max_output_tokens": 12},
    "/v1/messages": {"messages": ASK, "max_tokens": 12},
    "/generate": {"prompt": "Hello", "max_tokens": 12},
}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny, root / str(seed), seed, strength=1) for seed in range(2)]


@pytest.fixture(scope="module")
def start(tiny, folders):
    """Give a function that starts a server whose engine knows only the adapter of its options, as a new one does."""
    with AsyncLLM(tiny, device="cpu", kv_cache_tokens=8192, max_num_seqs=8, lora_modules=[f"sql={folders[0]}"]) as llm:

        def start(state_dir=None, allowed=True):
            llm.adapters.named = llm.adapters.named_at_start
            options = ServerOptions(state_dir=state_dir and str(state_dir), allow_runtime_lora_updating=allowed)
            return serving_with(llm, options)

        yield start


def load(server, name, folder, **fields):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(folder)} | fields)


def names(server):
    return [each.id for each in sdk(server.url).models.list()]


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@contextlib.contextmanager
def checked_stream(server, name, base, folder, max_tokens=4):
    """Run the block after a stream's first token, and then compare the whole stream with PEFT."""
    prompt, extra = ids(20), {"ignore_eos": True, "return_tokens_as_token_ids": True}
    settings = {"temperature": 0, "logprobs": 0, "max_tokens": max_tokens, "extra_body": extra}
    with sdk(server.url).completions.create(model=name, prompt=prompt, stream=True, **settings) as stream:
        chunks = [next(stream)]
        yield
        chunks += stream
    found = [chunk.choices[0].logprobs for chunk in chunks]
    tokens = [int(token.removeprefix("token_id:")) for each in found for token in each.tokens]
    assert (len(tokens), {chunk.model for chunk in chunks}) == (max_tokens, {name})
    PeftOracle(base, folder).check_greedy(prompt, tokens, [x for each in found for x in each.token_logprobs], NEAR_TIE)


def check(*arguments):
    with checked_stream(*arguments):
        pass


def test_an_adapter_is_a_model_on_every_route(start, tiny, folders):
    def text(route, name):
        reply = server.http.post(route, json=BODIES[route] | GREEDY | {"model": name}).json()
        assert reply.get("model", name) == name
        part = reply["output"][0]["content"] if route == R else reply.get("choices") or reply.get("content")
        return json.dumps(part or reply["text"])

    with start() as server:
        cards = [(each.id, each.root, each.parent) for each in sdk(server.url).models.list()]
        assert cards == [("tiny", str(tiny), None), ("sql", str(folders[0]), "tiny")]
        assert sdk(server.url).models.retrieve("sql").parent == "tiny"
        check(server, "sql", tiny, folders[0])
        check(server, "tiny", tiny, None)
        for route in BODIES:
            assert text(route, "sql") == text(route, "sql") != text(route, "tiny")
        unknown = server.http.post(C, json=BODIES[C] | {"model": "other"})
        assert refusal(unknown) == (404, "model 'other' does not exist; this server has ['tiny', 'sql']")


def test_the_metrics_name_the_adapters_that_run_and_those_that_wait(start, folders, monkeypatch):
    def in_use():
        [sample] = families(server)["vllm:lora_requests_info"].samples
        assert (sample.labels["max_lora"], sample.value) == (str(DEFAULT_MAX_LORAS), pytest.approx(time.time(), abs=60))
        return sample.labels["running_lora_adapters"], sample.labels["waiting_lora_adapters"]

    def hold_after_first_token(self, reports, index=0):
        """Keep the front from hearing of anything after the running request's first token, until the end."""
        held.extend(reports)
        while held and (is_released.is_set() or not self.adapters_in_use()[0]):
            apply(self, [held.pop(0)], index)

    apply, held, is_released = Dispatcher.apply, [], threading.Event()
    with start() as server, ThreadPoolExecutor() as pool:
        load(server, 'a "b"', folders[1]).raise_for_status()
        assert in_use() == ("", "")
        monkeypatch.setattr(Dispatcher, "apply", hold_after_first_token)
        try:
            for name, expected in ("sql", ("sql", "")), ('a "b"', ("sql", 'a "b"')):
                pool.submit(server.http.post, C, json=BODIES[C] | GREEDY | {"model": name, "max_tokens": 400})
                wait_until(lambda expected=expected: in_use() == expected)
        finally:
            is_released.set()
        wait_until(lambda: in_use() == ("", "") and not held)


def test_the_routes_that_load_are_off_unless_asked_for(start, folders):
    with start(allowed=False) as server:
        for response in load(server, "new", folders[1]), server.http.post(UNLOAD, json={"lora_name": "sql"}):
            assert refusal(response) == (404, "this route needs --allow-runtime-lora-updating")
        assert names(server) == ["tiny", "sql"]


def test_a_running_request_keeps_its_adapter_when_the_name_is_replaced_and_unloaded(start, tiny, folders):
    with start() as server:
        assert load(server, "new", folders[1]).status_code == 200
        with checked_stream(server, "new", tiny, folders[1], 300):
            assert load(server, "new", folders[0], load_inplace=True).status_code == 200
            check(server, "new", tiny, folders[0])
            assert server.http.post(UNLOAD, json={"lora_name": "new"}).status_code == 200
        assert names(server) == ["tiny", "sql"]
        assert server.http.post(C, json=BODIES[C] | {"model": "new"}).status_code == 404


def test_a_load_that_fails_names_the_cause_and_changes_nothing(start, tiny, folders, tmp_path):
    dora = edited_adapter(folders[1], tmp_path / "dora", use_dora=True)
    with start() as server:
        for response, status, message in [
            (load(server, "sql", folders[1]), 400, "loaded already; set load_inplace"),
            (load(server, "sql", dora, load_inplace=True), 400, "it has DoRA"),
            (load(server, "tiny", folders[1]), 400, "is the name of the model"),
            (load(server, "a\nb", folders[1]), 400, "lora_name must be a string of 1 to 1024 printable"),
            (load(server, "new", ""), 400, "lora_path must be"),
            (server.http.post(UNLOAD, json={"lora_name": "new"}), 404, "the adapter 'new' is not loaded"),
        ]:
            assert (response.status_code, message in refusal(response)[1]) == (status, True), response.text
        assert names(server) == ["tiny", "sql"]
        check(server, "sql", tiny, folders[0])


def test_loads_that_wait_for_a_slow_one_hold_up_no_request(start, folders, monkeypatch):
    began, may_end, count = threading.Event(), threading.Event(), 40  # more than asyncio has threads

    def slow_folder(name, _):
        began.set()
        may_end.wait(30)
        return Path(name)

    monkeypatch.setattr(hub, "adapter_folder", slow_folder)
    with start() as server, ThreadPoolExecutor(count) as pool:
        loads = [pool.submit(load, server, str(number), folders[1]) for number in range(count)]
        try:
            assert began.wait(30)
            time.sleep(0.5)  # for the others to arrive
            assert server.http.post(C, json=BODIES[C] | {"model": "sql"}, timeout=10).status_code == 200
        finally:
            may_end.set()
        assert [each.result().status_code for each in loads] == [200] * count
        assert len(names(server)) == 2 + count


def test_unfinished_work_brings_its_adapter_back_after_the_death_of_the_server(start, folders, tmp_path):
    models = ["new", "sql", "tiny"]
    lines = [line(n, model=models[n % 3], prompt=f"Story {n}:", max_tokens=20, ignore_eos=True) for n in range(45)]
    with start(tmp_path / "first") as server:
        load(server, "new", folders[1])
        batch = create_batch(server, jsonl(lines))
        wait_until(lambda: current(server, batch)["request_counts"]["completed"])
        midway = snapshot(server, tmp_path / "midway")
        expected = texts(results(server, batch))
    assert len(expected) == len(lines)
    with start(midway) as server:
        assert texts(results(server, batch)) == expected
        assert load(server, "new", folders[1]).status_code == 200  # as the script that starts a server would
    with start(midway) as server:
        assert names(server) == ["tiny", "sql"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["SmolLM2", "hybrid"])
def test_a_replacement_engine_gets_an_adapter_whose_folder_is_gone(tmp_path, model):
    base = SMOL if model == "SmolLM2" else save_variant(tmp_path / "base", "qwen3.5")
    if model == "hybrid":
        byte_level_tokenizer().save_pretrained(base)
    kept = save_adapter(base, tmp_path / "kept", strength=0.05 if model == "SmolLM2" else 0.3)
    allowed = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(base, "--enable-lora", "--kv-cache-tokens=4K", env=allowed) as server:
        assert load(server, "new", edited_adapter(kept, tmp_path / "gone")).status_code == 200
        shutil.rmtree(tmp_path / "gone")
        for num_kills in 1, 2:
            with checked_stream(server, "new", base, kept, 100):
                hit(server, "engine")
                assert not server.idle()
            assert server.status()["restarts"] == num_kills
