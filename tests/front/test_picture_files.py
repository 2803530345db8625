"""Reading, limiting, decoding and caching pictures, with a stand-in for the checkpoint's processor."""

import base64
import contextlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import quote, quote_from_bytes

import numpy as np
import PIL.Image
import pytest

from relight import InvalidRequestError, StartupError
from relight.core.images import Image, Picture
from relight.core.options import EngineOptions
from relight.front.inputs.pictures import loader as loading
from relight.front.inputs.pictures.cache import BYTES_PER_ENTRY
from tests.support.pictures import bad_files, data_url, encoded, files_of_people
from tests.support.vision import draw

FILES, BAD_FILES, PICTURE = files_of_people(), bad_files(), draw(20, 10)


def process(picture):
    assert picture.mode == "RGB"
    image = Image(hash=b"", rows=picture.height, columns=picture.width, pixels=picture.tobytes(), levels=b"")
    return Picture((image,), [])


def loader(**options):
    made = loading.PictureLoader(EngineOptions("m", **options))
    return lambda *sources, salt=b"": list(made.load("messages", sources, process, salt))


@pytest.fixture
def decoded(monkeypatch):
    """All that has been decoded."""
    decode, contents = loading.decode, []
    monkeypatch.setattr(loading, "decode", lambda content: contents.append(content) or decode(content))
    return contents


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_its_upright_rgb_picture_in_any_form(kind):
    content, upright = FILES[kind]
    assert loader()(data_url(content), content, PIL.Image.open(io.BytesIO(content))) == [process(upright)] * 3


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_with_its_number_and_the_cause(kind):
    content, words = BAD_FILES[kind]
    with pytest.raises(InvalidRequestError, match=f"^messages: image 2 .*{words}"):
        loader()(PICTURE, data_url(content))


def test_the_forms_of_a_data_url_and_an_array_are_read_alike():
    content = encoded(picture := draw(200, 150)) + b"\xff\xfe"
    forms = [
        data_url(content, "image/jpeg"),
        data_url(content, "").rstrip("="),
        "DATA:image/png;charset=utf-8;BASE64," + base64.encodebytes(content).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(content).decode(),
        "data:image/png;base64," + quote(base64.b64encode(content)),
        "data:image/png," + quote_from_bytes(content),
        np.asarray(picture),
    ]
    assert loader()(*forms) == [process(picture)] * len(forms)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("data:video/mp4;base64,AAAA", "is video, which is not supported"),
        ("data:image/png;base64,A", "has a data URL that is not valid base64"),
        ("data:image/png;base64,\ud800", "has a data URL that is not valid base64"),
        ("photo.png", "has a URL that begins with none of data:, http:, https: and file:"),
        ("file:///photo.png", "is a file, and files are read only with --allowed-local-media-path"),
        (5, "is of type int, and must be a URL"),
        (np.zeros((3, 8, 8), np.float32), "is of type ndarray, and must be"),
        (PIL.Image.new("RGB", (0, 5)), "has 0 x 5 pixels"),
    ],
)
def test_a_source_that_is_no_picture_is_refused(source, words):
    with pytest.raises(InvalidRequestError, match=f"^messages: image 1 {words}"):
        loader()(source)


def test_every_limit_is_checked_before_any_picture_is_decoded(decoded):
    small, large = data_url(PICTURE), data_url(draw(20, 11))
    with pytest.raises(InvalidRequestError, match="has 3 images, and the limit is 2; --limit-mm-per-prompt raises it"):
        loader(limit_mm_per_prompt={"image": 2})(small, small, small)
    with pytest.raises(InvalidRequestError, match="image 2 has 20 x 11 pixels, and the limit is 200 in all"):
        loader(max_image_pixels=200)(small, large)
    with pytest.raises(InvalidRequestError, match="image 17 brings the prompt's images over the limit of 3200 pixels"):
        loader(max_image_pixels=200)(*[small] * 17)
    assert decoded == []
    assert len(loader(max_image_pixels=200, limit_mm_per_prompt={"image": 16})(*[small] * 16)) == 16


def test_a_limit_on_pixels_that_could_not_be_reached_is_refused():
    with pytest.raises(StartupError, match="max_image_pixels is 200000000, and Pillow opens no image of over 1789"):
        loader(max_image_pixels=200_000_000)


def test_only_a_few_prompts_gather_pictures_at_a_time():
    made = loading.PictureLoader(EngineOptions("m"))
    *begun, last = (made.load("messages", [PICTURE] * 2, process, b"") for _ in range(loading.PROMPTS_AT_ONCE + 1))
    for prompt in begun:
        next(prompt)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, last)
        has_waited = not wait([waiting], 0.2).done
        begun[0].close()
        assert has_waited
        assert len(waiting.result()) == 2


def test_closing_frees_the_cache():
    made = loading.PictureLoader(EngineOptions("m"))
    list(made.load("messages", [PICTURE], process, b""))
    assert made._cache.num_bytes
    made.close()
    assert not made._cache.num_bytes


def test_the_cache_keeps_the_most_recent_pictures_of_each_salt(decoded):
    a, b, c = (encoded(draw(20, 10, seed)) for seed in range(3))
    load = loader(mm_processor_cache_gb=2.5 * (BYTES_PER_ENTRY + 600) / 2**30)
    load(a, b, a, c, a, b)
    assert decoded == [a, b, c, b]
    load(b, salt=b"another key")
    loader(mm_processor_cache_gb=0)(c, c)
    assert decoded[4:] == [b, c, c]


def test_an_object_that_has_changed_is_not_found_in_the_cache():
    load, picture = loader(), PICTURE.copy()
    [first], [again] = load(picture), load(picture)
    picture.putpixel((0, 0), (1, 2, 3))
    assert again is first
    assert load(picture) == [process(picture)] != [first]


def test_prompts_may_share_an_object_whose_file_has_not_been_read():
    load, picture, both_read = loader(), draw(300, 300), threading.Barrier(2)

    class File(io.BytesIO):
        is_open = False

        def read(self, size):
            if self.is_open:
                with contextlib.suppress(threading.BrokenBarrierError):
                    both_read.wait(0.2)  # If two threads can read at once, they now take turns.
            return super().read(size)

    shared = PIL.Image.open(file := File(encoded(picture)))
    file.is_open = True
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(load, [shared] * 2)) == [[process(picture)]] * 2


def test_files_are_read_only_within_the_allowed_folder(tmp_path):
    for name in "allowed", "allowed-not":
        (tmp_path / name).mkdir()
        PICTURE.save(tmp_path / name / "a b.png")
    folder, outside = tmp_path / "allowed", tmp_path / "allowed-not"
    (tmp_path / "link").symlink_to(folder)
    (folder / "in.png").symlink_to("a b.png")
    (folder / "out.png").symlink_to(outside / "a b.png")
    (folder / "out").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    with (folder / "large.png").open("wb") as file:
        file.truncate(2**30)
    load = loader(allowed_local_media_path=tmp_path / "link")

    def refusal(path):
        with pytest.raises(InvalidRequestError) as refused:
            load(f"file://{folder}/{path}")
        return str(refused.value).removeprefix("messages: image 1 ")

    assert load((folder / "a b.png").as_uri(), f"file://{tmp_path}/link/in.png") == [process(PICTURE)] * 2
    ways_out = "../allowed-not/a b.png", "%2e%2e/allowed-not/a b.png", "out.png", "out/a b.png", "out/missing.png"
    [message] = set(map(refusal, ways_out))
    assert message.startswith("is a file outside --allowed-local-media-path")
    assert refusal("missing.png") == "cannot be read: No such file or directory"
    assert refusal("") == "cannot be read: Is a directory"
    assert refusal("pipe") == "is not a regular file"
    assert refusal("large.png") == "is over the limit of 33554432 bytes"
    assert refusal("a%00.png").startswith("has a URL that is not valid")
    with pytest.raises(StartupError, match=r"allowed_local_media_path .* is not a folder"):
        loader(allowed_local_media_path=tmp_path / "missing")
