"""The real SmolVLM behind `relight serve`, through the official clients, against transformers and its processor."""

import json
import time

import anthropic
import psutil
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor

from relight.front.checkpoint.pictures import find_processor
from tests.support.durable import sdk
from tests.support.pictures import (
    anthropic_image,
    bad_files,
    blank_png,
    data_url,
    encoded,
    image_part,
    raw_png,
    text_part,
)
from tests.support.processes import Server
from tests.support.vision import PROCESSORS

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}  # By default a picture becomes up to 17 tiles, which is slow on a CPU.
MAX_TOKENS, SPARE_BYTES = 12, 128 * 2**20


def circle():
    picture = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(picture).ellipse((110, 60, 290, 240), "red")
    return picture


def sign():
    picture = Image.new("RGB", (641, 157), "yellow")
    ImageDraw.Draw(picture).text((150, 15), "HELLO", "black", ImageFont.load_default(110))
    return picture


@pytest.fixture(
    scope="module",
    params=[pytest.param(ONE_TILE, id="one tile"), pytest.param({}, id="default", marks=pytest.mark.slow)],
)
def settings(request):
    return request.param


@pytest.fixture(scope="module")
def smolvlm(settings):
    flags = "--kv-cache-tokens=4K", "--no-standby", "--device=cpu", "--mm-processor-kwargs", json.dumps(settings)
    with Server(SMOLVLM, *flags) as server:
        yield server


def greedy_reply(pictures, question, settings):
    """Return transformers' prompt tokens and its text."""
    # Some releases' `AutoProcessor` needs torchvision.
    images = find_processor(PROCESSORS["idefics3"]).from_pretrained(SMOLVLM)
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    stored, _ = Idefics3Processor.get_processor_dict(SMOLVLM)
    processor = Idefics3Processor(images, tokenizer, stored["image_seq_len"], stored["chat_template"])
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    messages = [{"role": "user", "content": [*({"type": "image"} for _ in pictures), text_part(question)]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=pictures, return_tensors="pt", **settings)
    [prompt], [whole] = (
        inputs["input_ids"].tolist(),
        model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS),
    )
    return prompt, processor.decode(whole[len(prompt) :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("pictures", "question", "word"),
    [
        pytest.param([circle()], "What colour is the circle?", "red", id="circle"),
        pytest.param([sign()], "What does the sign say?", "hello", id="sign", marks=pytest.mark.slow),
        pytest.param([circle(), sign()], "What word is written?", "hello", id="both", marks=pytest.mark.slow),
    ],
)
def test_both_sdks_get_the_greedy_text_of_transformers(smolvlm, settings, pictures, question, word):
    prompt, expected = greedy_reply(pictures, question, settings)
    assert word in expected.lower()

    def asking(as_part, kind="text"):
        return [{"role": "user", "content": [*map(as_part, pictures), {"type": kind, "text": question}]}]

    client, greedy = sdk(smolvlm.url), {"model": SMOLVLM, "extra_body": {"temperature": 0}}
    chat = client.chat.completions.create(messages=asking(image_part), max_tokens=MAX_TOKENS, **greedy)
    items = asking(lambda picture: {"type": "input_image", "image_url": data_url(picture)}, "input_text")
    response = client.responses.create(input=items, max_output_tokens=MAX_TOKENS, **greedy)
    http = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=smolvlm.url, api_key="none", max_retries=0, http_client=http)
    message = claude.messages.create(messages=asking(anthropic_image), max_tokens=MAX_TOKENS, **greedy)
    texts = chat.choices[0].message.content, response.output_text, message.content[0].text
    print(f"{len(prompt)} prompt tokens; transformers: {expected!r}; chat, Responses and Messages: {texts}")
    assert texts == (expected,) * 3
    assert smolvlm.http.post("/tokenize", json={"messages": asking(image_part)}).json()["tokens"] == prompt


def test_a_bad_file_gets_its_400_under_a_cap_on_memory(smolvlm):
    """The front gets less room than the pixels of any of the large files would take."""
    huge_webp = bytearray(encoded(Image.new("RGB", (8, 8)), "WEBP", lossless=True))
    huge_webp[21:25] = (2**28 - 1).to_bytes(4, "little")  # 16,384 pixels a side
    cases = {kind: ([content], words) for kind, (content, words) in bad_files().items()}
    cases["a huge WebP"] = [bytes(huge_webp)], "image 1"
    cases["the start of a large PNG"] = [raw_png(8000, 8000, 8, 2, [bytes(24000)])[:-30]], "image 1"
    cases["too many large files"] = [blank_png(8000, 8000)] * 17, "pixels in all"
    cases["too many files"] = [blank_png(1, 1)] * 1000, "has 1000 images, and the limit is 999"
    front = psutil.Process(smolvlm.process.pid)

    def refusal(contents):
        messages = [{"role": "user", "content": [image_part(data_url(content)) for content in contents]}]
        response = smolvlm.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
        assert response.status_code == 400, response.text
        return response.json()["message"]

    refusal([b""])  # which starts the threads
    before = front.rlimit(psutil.RLIMIT_DATA)
    front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + SPARE_BYTES, before[1]))
    try:
        for kind, (contents, words) in cases.items():
            began = time.monotonic()
            message = refusal(contents)
            print(f"{kind}: {1000 * (time.monotonic() - began):.0f} ms, {message}")
            assert words in message
    finally:
        front.rlimit(psutil.RLIMIT_DATA, before)
