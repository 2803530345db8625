"""Images on every route, with a tiny Gemma 3, whose placeholder is not the token that its images fill."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import openai.types.responses
import pytest
import torch

from relight import AsyncLLM, SamplingParams
from relight.front.inputs.pictures import loader
from relight.front.journal.trail import Trail
from relight.server import field_rules
from relight.server.openai.batches import runs
from relight.server.options import ServerOptions
from tests.support.durable import create_batch, current, jsonl, line, results, snapshot, sql
from tests.support.in_process import serving_with
from tests.support.metrics import scrape
from tests.support.pictures import Site, anthropic_image, data_url, encoded, files_of_people, image_part, text_part
from tests.support.processes import Server, wait_until
from tests.support.vision import IMAGE, VisionOracle, draw, save_vision_variant

H, R, M = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FIRST, SECOND, IMAGE_TOKENS = draw(70, 41), draw(33, 90, 1), 49
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
FILES = files_of_people()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_variant(tmp_path_factory.mktemp("sighted"), "gemma3")


@pytest.fixture(scope="module")
def oracle(folder):
    return VisionOracle(folder)


@pytest.fixture(scope="module")
def model(folder):
    options = {"max_model_len": 1000, "kv_cache_tokens": 8192, "allowed_media_domains": ["127.0.0.1"]}
    with AsyncLLM(folder, device="cpu", **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(model):
    with serving_with(model) as server:
        yield server


@pytest.fixture
def site():
    with Site() as site:
        site.pages["/a.png"] = encoded(FIRST)
        yield site


@pytest.fixture
def records(model, monkeypatch):
    """The first record of each request that is submitted."""
    submit, seen = model._outputs.submit, []

    def note(requests, *more, **settings):
        seen.extend(request.samples[0].record for request in requests)
        return submit(requests, *more, **settings)

    monkeypatch.setattr(model._outputs, "submit", note)
    return seen


def post(server, route, status=200, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def input_image(url):
    return {"type": "input_image", "image_url": url if isinstance(url, str) else data_url(url)}


def assert_as_in_transformers(server, oracle, messages, pictures):
    reply = post(server, H, messages=messages, logprobs=True, return_token_ids=True, **GREEDY)
    [choice] = reply["choices"]
    expected = oracle.chosen(reply["prompt_token_ids"], choice["token_ids"], pictures)
    found = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_what_the_processor_gives_for_its_upright_rgb_picture(server, oracle, records, kind):
    content, upright = FILES[kind]
    assert_as_in_transformers(server, oracle, asking(image_part(data_url(content)), text_part("What?")), [upright])
    [[span]] = [record.images for record in records]
    [expected] = oracle.processor([upright])["pixel_values"]
    levels = np.frombuffer(span.image.levels, np.float32).reshape(3, 256)
    values = np.take_along_axis(levels, np.frombuffer(span.image.pixels, np.uint8).reshape(3, -1), 1)
    np.testing.assert_allclose(values, expected.reshape(3, -1), atol=1e-6)


def test_the_three_protocols_make_one_record_of_a_history_with_images(server, oracle, records, site):
    url, function = site.url("/a.png"), {"name": "look", "arguments": "{}"}
    chat = [
        *asking(text_part("Compare"), image_part(url), text_part("with the screen.")),
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": [text_part("Here:"), image_part(SECOND)]},
    ]
    items = [
        *asking(text_part("Compare"), input_image(url), text_part("with the screen.")),
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": [text_part("Here:"), input_image(SECOND)]},
    ]
    linked = {"type": "image", "source": {"type": "url", "url": url}}
    messages = [
        *asking(text_part("Compare"), linked, text_part("with the screen.")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        *asking({"type": "tool_result", "tool_use_id": "1", "content": [text_part("Here:"), anthropic_image(SECOND)]}),
    ]
    assert_as_in_transformers(server, oracle, chat, [FIRST, SECOND])
    post(server, R, input=items, **GREEDY)
    post(server, M, messages=messages, **GREEDY)
    assert [(record.prompt, record.images) for record in records] == [(records[0].prompt, records[0].images)] * 3
    assert post(server, "/tokenize", messages=chat)["tokens"] == records[0].prompt
    assert post(server, f"{M}/count_tokens", messages=messages) == {"input_tokens": len(records[0].prompt)}


def test_results_that_are_put_in_their_calls_order_keep_their_own_images(server, oracle):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in "12"]
    messages = [
        {"role": "user", "content": "Look twice."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": [image_part(SECOND)]},
        {"role": "tool", "tool_call_id": "1", "content": [image_part(FIRST)]},
    ]
    assert_as_in_transformers(server, oracle, messages, [FIRST, SECOND])


def test_the_texts_of_a_result_read_the_same_with_an_image_as_without(server, model, records):
    for images in [], [anthropic_image(FIRST)]:
        content = [text_part("Row 1"), text_part("2 cells"), *images]
        result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": content}
        post(server, M, messages=asking(result), **GREEDY)
        assert "Error: Row 1\n2 cells" in model.tokenizer.decode(records[-1].prompt)


def test_a_stored_conversation_keeps_its_image_and_decodes_it_once(server, records, monkeypatch):
    decode, decoded, picture = loader.decode, [], draw(50, 50, 7)
    monkeypatch.setattr(loader, "decode", lambda content: decoded.append(content) or decode(content))
    first = post(server, R, input=asking(input_image(picture), text_part("What is it?")), **GREEDY)
    second = post(server, R, input="And its colour?", previous_response_id=first["id"], **GREEDY)
    assert len(decoded) == 1
    [span] = records[0].images
    assert records[1].images == (span,)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= span.end
    listed = server.http.get(f"{R}/{first['id']}/input_items")
    [item] = openai.types.responses.ResponseItemList.model_validate_json(listed.text, strict=True).data
    assert item.content[0].image_url == data_url(picture)


def test_preprocessed_pictures_are_counted_and_forgotten_with_the_prefixes(server, model):
    def lookups_and_hits():
        before, messages = scrape(server), [{"role": "user", "content": [image_part(data_url(draw(30, 30, 7)))]}]
        assert server.http.post(H, json={"messages": messages, "max_tokens": 1}).is_success
        new = scrape(server) - before
        return new["mm_cache_queries_total"], new["mm_cache_hits_total"]

    assert [lookups_and_hits(), lookups_and_hits()] == [(1, 0), (1, 1)]
    model.forget_prefixes()
    assert lookups_and_hits() == (1, 0)


def test_text_that_spells_image_tokens_is_in_no_span(server, model, records):
    spelled = "<start_of_image><image_soft_token><image_soft_token>"
    post(server, H, messages=asking(text_part(spelled)), **GREEDY)
    post(server, H, messages=asking(text_part(spelled), image_part(FIRST), text_part(spelled)), **GREEDY)
    [span], prompt = records[1].images, records[1].prompt
    assert records[0].images == ()
    assert prompt[span.start : span.end] == [IMAGE] * IMAGE_TOKENS
    assert model.tokenizer.decode(prompt[: span.start]) == f"<s>[user] {spelled}\n\n<start_of_image>"
    assert model.tokenizer.decode(prompt[span.end :]).startswith(f"<end_of_image>\n\n{spelled}")


@pytest.mark.parametrize(
    ("route", "part", "words"),
    [
        (H, {"type": "video_url", "video_url": {"url": "data:,"}}, "type video_url, and video is not supported"),
        (H, {"type": "input_audio", "input_audio": {}}, "type input_audio, and audio is not supported"),
        (H, {"type": "image_embeds", "image_embeds": ""}, "and not as embeddings"),
        (H, {"type": "image_url", "image_url": {}}, "has a part with no image"),
        (H, {"type": "image_url", "image_url": {"url": ["a"]}}, "image 1 is of type list, and must be a URL"),
        (H, image_part("http://localhost/a.png"), "is at localhost, which --allowed-media-domains does not list"),
        (H, image_part("file:///a.png"), "files are read only with --allowed-local-media-path"),
        (R, {"type": "input_audio"}, "neither takes nor returns audio"),
        (R, {"type": "input_video_reference"}, "takes no video"),
        (R, {"type": "input_image", "file_id": "file-1"}, "an image is read only from its image_url"),
        (R, input_image("data:,a"), "input: image 1 is not a JPEG, PNG, WebP or GIF file"),
        (M, {"type": "image", "source": {"type": "file", "file_id": "1"}}, "is given in base64, or by its URL"),
        (M, {"type": "image", "source": {"type": "base64", "data": "A"}}, "is not valid base64"),
    ],
)
def test_a_part_that_cannot_be_used_is_refused_by_name(server, route, part, words):
    body = {"input" if route == R else "messages": asking(part)}
    assert words in post(server, route, 400, **body, **GREEDY)["error"]["message"]


def test_a_screenshot_and_a_generated_image_of_a_history_are_shown(server, records):
    screenshot = {"type": "computer_screenshot", "image_url": data_url(FIRST)}
    items = [
        *asking(input_image(FIRST), input_image(SECOND)),
        {"type": "computer_call", "call_id": "1", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "1", "output": screenshot},
        {"type": "image_generation_call", "id": "2", "result": data_url(SECOND).partition(",")[2]},
    ]
    post(server, R, input=items, **GREEDY)
    first, second, *others = (span.image for span in records[0].images)
    assert others == [first, second]


def test_a_detail_gets_a_notice(server, caplog, monkeypatch):
    monkeypatch.setattr(field_rules.notices, "_logged", set())
    for detail in "auto", "low":
        assert caplog.messages == []
        part = {"type": "image_url", "image_url": {"url": data_url(FIRST), "detail": detail}}
        post(server, "/tokenize", messages=asking(part))
        post(server, R, input=asking(input_image(FIRST) | {"detail": detail}), **GREEDY)
    assert ["detail' has no effect" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("kind", ["image_url", "image_pil"])
def test_an_unknown_field_of_an_image_gets_a_notice(server, caplog, monkeypatch, kind):
    monkeypatch.setattr(field_rules.unknown_fields, "_logged", set())
    post(server, "/tokenize", messages=asking({"type": kind, kind: data_url(FIRST), "max_pixels": 5}))
    assert "'messages.content.max_pixels' is unknown" in caplog.text


def test_no_more_images_are_preprocessed_than_fit_the_context(server, monkeypatch):
    decode, decoded = loader.decode, []
    monkeypatch.setattr(loader, "decode", lambda content: decoded.append(content) or decode(content))
    parts = [image_part(draw(3, 3, seed)) for seed in range(100)]
    assert post(server, H, 400, messages=asking(*parts))["error"]["code"] == "context_length_exceeded"
    assert len(decoded) == 1000 // IMAGE_TOKENS + 1


def test_a_prompt_with_an_image_is_not_truncated(server):
    body = {"messages": asking(image_part(FIRST)), **GREEDY}
    post(server, H, truncate_prompt_tokens=500, **body)
    assert post(server, H, 400, truncate_prompt_tokens=30, **body)["error"]["param"] == "truncate_prompt_tokens"


def test_the_images_of_all_requests_have_a_limit(model):
    size, body = 3 * 56 * 56, {"messages": asking(image_part(FIRST)), **GREEDY}
    with serving_with(model, ServerOptions(max_queued_image_bytes=size)) as server:
        with server.limiter.image_bytes.hold(1):
            assert f"no room for {size} more bytes of images" in post(server, H, 503, **body)["message"]
        post(server, H, **body)
        wait_until(lambda: server.limiter.image_bytes.held == 0)
        both = asking(image_part(FIRST), image_part(SECOND))
        assert "--max-queued-image-bytes raises it" in post(server, H, 400, messages=both)["message"]


def test_a_slow_host_holds_up_no_other_request(server, site):
    """More requests wait for it than the event loop has threads, and one has the turn of all large bodies."""
    released = threading.Event()
    site.pages["/slow"] = lambda handler: released.wait(60) and handler.answer(200, {}, encoded(FIRST))
    slow, large = {"messages": asking(image_part(site.url("/slow"))), **GREEDY}, {"user": "a" * 2**21}
    with ThreadPoolExecutor(loader.DOWNLOADING_PROMPTS_AT_ONCE) as clients:
        extras = [large] + [{}] * (loader.DOWNLOADING_PROMPTS_AT_ONCE - 1)
        waiting = [clients.submit(post, server, H, **slow, **extra) for extra in extras]
        try:
            wait_until(lambda: len(site.requests) == len(waiting))
            post(server, H, messages=asking(text_part("Hello")), **GREEDY, **large)
            post(server, H, messages=asking(image_part(SECOND)), **GREEDY)
            assert not any(each.done() for each in waiting)
        finally:
            released.set()
    assert len({each.result()["usage"]["prompt_tokens"] for each in waiting}) == 1


def test_a_client_that_leaves_frees_its_place_and_its_download_never_starts(server, model, site, monkeypatch):
    released, one_thread = threading.Event(), ThreadPoolExecutor(1)
    monkeypatch.setattr(model.prompt_tokenizer._vision.loader, "_downloading_threads", one_thread)
    site.pages["/slow"] = lambda handler: released.wait(60) and handler.answer(200, {}, encoded(FIRST))

    def sending(path):
        connection = HTTPConnection(server.url.removeprefix("http://"))
        body = json.dumps({"messages": asking(image_part(site.url(path))), **GREEDY})
        connection.request("POST", H, body, {"Content-Type": "application/json"})
        return contextlib.closing(connection)

    try:
        with sending("/slow"):
            wait_until(lambda: site.requests)
            with sending("/a.png"):
                wait_until(lambda: one_thread._work_queue.qsize())
        wait_until(lambda: server.limiter.num_requests == 0, 20)
        server.http.get("/health")  # so that the event loop has taken another turn
    finally:
        released.set()
    one_thread.shutdown()
    assert [path for path, _ in site.requests] == ["/slow"]


def test_async_llm_takes_multi_modal_data(model, oracle):
    async def generate():
        prompt = {"prompt": "See <start_of_image>.", "multi_modal_data": {"image": FIRST}}
        return [output async for output in model.generate(prompt, SamplingParams(**GREEDY))][-1]

    output = asyncio.run(generate())
    [sample] = output.outputs
    assert oracle.logprobs(output.prompt_token_ids, sample.token_ids, [FIRST]).argmax(-1).tolist() == sample.token_ids


def test_a_background_response_has_the_output_of_a_plain_one(server, site):
    body = {"input": asking(input_image(site.url("/a.png")), input_image(SECOND)), **GREEDY}
    queued = post(server, R, background=True, **body)
    done = wait_until(lambda: (now := server.http.get(f"{R}/{queued['id']}").json())["output"] and now)
    assert done["output"][0]["content"] == post(server, R, **body)["output"][0]["content"]


def test_a_line_with_a_slow_host_holds_up_no_other_line(server, site):
    released = threading.Event()
    site.pages["/slow"] = lambda handler: released.wait(60) and handler.answer(200, {}, encoded(FIRST))
    slow = line("slow", H, messages=asking(image_part(site.url("/slow"))), priority=-1, **GREEDY)
    batch = create_batch(server, jsonl([slow, line("quick", H, messages=asking(image_part(FIRST)), **GREEDY)]), H)
    try:
        wait_until(lambda: site.requests and current(server, batch)["request_counts"]["completed"], 25)
    finally:
        released.set()
    first, second = (each["response"]["body"]["choices"] for each in results(server, batch))
    assert first == second


def test_a_resumed_batch_gives_the_same_tokens_or_fails_by_name(model, site, tmp_path):
    settings = {"max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    site.pages |= {f"/{name}": encoded(FIRST) for name in ("same", "changed", "gone")}
    urls = {name: site.url(f"/{name}") for name in ("same", "changed", "gone")} | {"data": data_url(SECOND)}
    content = jsonl(line(name, H, messages=asking(image_part(url)), **settings) for name, url in urls.items())

    def tokens(lines):
        return {each["custom_id"]: each["response"]["body"]["choices"][0]["token_ids"] for each in lines}

    with serving_with(model, ServerOptions(state_dir=str(tmp_path / "first"))) as server:
        with pytest.MonkeyPatch.context() as patch:  # Only first tokens reach the disk, and no line gets its result.
            note, word, copied = Trail._note, runs._make_result, threading.Event()
            patch.setattr(Trail, "_note", lambda trail, *given: trail.has_advanced or note(trail, *given))
            patch.setattr(runs, "_make_result", lambda *given: copied.wait(60) and word(*given))
            batch = create_batch(server, content, H)
            wait_until(lambda: sql(server, "SELECT count(DISTINCT entry) FROM trails") == [(len(urls),)])
            snapshot(server, tmp_path / "killed")
            copied.set()
        expected = tokens(results(server, batch))
    site.pages |= {"/changed": encoded(SECOND), "/gone": None}
    with serving_with(model, ServerOptions(state_dir=str(tmp_path / "killed"))) as server:
        assert tokens(results(server, batch)) == {name: expected[name] for name in ("same", "data")}
        errors = {each["custom_id"]: json.dumps(each) for each in results(server, batch, "error_file_id")}
    assert "one of its images has changed since it began" in errors["changed"]
    assert "image 1 cannot be fetched: 127.0.0.1 answers with status 404" in errors["gone"]


@pytest.mark.slow
def test_a_server_that_takes_images_ends_with_a_clean_log(folder):
    with Server(folder, "--device=cpu", "--no-standby", "--kv-cache-tokens=2K") as server:
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "leaked" not in server.log
