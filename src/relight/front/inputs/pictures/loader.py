"""Fetches, checks, decodes and preprocesses the pictures of a prompt.

Prompts with pictures have threads of their own, so neither a slow host nor a large picture holds up a request for text.
"""

import contextlib
import hashlib
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import PIL.Image

from relight.core.errors import EngineUnavailableError, InvalidRequestError, StartupError, brief
from relight.core.images import Picture
from relight.core.options import DEFAULT_IMAGE_CACHE_GB, DEFAULT_MAX_IMAGE_PIXELS, EngineOptions
from relight.front.inputs.pictures.addresses import HostRules
from relight.front.inputs.pictures.cache import PictureCache
from relight.front.inputs.pictures.decoding import Content, count_pixels, decode
from relight.front.inputs.pictures.errors import PictureError
from relight.front.inputs.pictures.sources import ByteLimits, LocalFolder, is_remote, read_data_url, scheme_of

DECODED_AT_ONCE = 4  # pictures; the largest takes about a gigabyte meanwhile
PROMPTS_AT_ONCE, DOWNLOADING_PROMPTS_AT_ONCE = 8, 32
LARGEST_PICTURES_PER_PROMPT = 16  # this bounds the time that a small body can ask for

Process = Callable[[PIL.Image.Image], Picture]


class PictureLoader:
    """Safe to use from several threads."""

    def __init__(self, options: EngineOptions) -> None:
        self._max_count = options.max_images
        self._max_pixels = options.max_image_pixels or DEFAULT_MAX_IMAGE_PIXELS
        most = 2 * (PIL.Image.MAX_IMAGE_PIXELS or math.inf)
        if options.max_image_pixels and options.max_image_pixels > most:
            raise StartupError(f"max_image_pixels is {self._max_pixels}, and Pillow opens no image of over {most}")
        self._hosts = HostRules(options.allowed_media_domains)
        self._folder = LocalFolder(options.allowed_local_media_path)
        cache_gb = DEFAULT_IMAGE_CACHE_GB if options.mm_processor_cache_gb is None else options.mm_processor_cache_gb
        self._cache = PictureCache(int(cache_gb * 2**30))
        self.num_lookups = self.num_hits = 0  # of pictures, in that cache
        self._is_closed = False
        self._preprocessing = threading.Semaphore(PROMPTS_AT_ONCE)  # each may gather a whole context of images
        self._decoding = threading.Semaphore(DECODED_AT_ONCE)
        self._threads = ThreadPoolExecutor(PROMPTS_AT_ONCE, "relight-pictures")
        self._downloading_threads = ThreadPoolExecutor(DOWNLOADING_PROMPTS_AT_ONCE, "relight-remote-pictures")

    def close(self) -> None:
        """End the work on every prompt, so that no slow host delays the end of the program."""
        self._is_closed = True
        self._cache.clear()

    def forget(self) -> None:
        """Empty the cache of preprocessed pictures."""
        self._cache.clear()

    def _check_open(self) -> None:
        if self._is_closed:
            raise EngineUnavailableError("the engine has been closed")

    def threads_for(self, sources: Sequence[object]) -> Executor:
        """Return the threads for a prompt with these pictures. A slow host delays only other prompts that download."""
        return self._downloading_threads if any(map(is_remote, sources)) else self._threads

    def load(self, param: str, sources: Sequence[object], process: Process, salt: bytes) -> Generator[Picture]:
        """Yield the pictures one by one. All limits are checked before the first is decoded. To stop early, close it.

        Only prompts with the same `salt` share preprocessed pictures, since a hit shows in the time that it takes.
        """
        if len(sources) > self._max_count:
            limit = f"the limit is {self._max_count}; --limit-mm-per-prompt raises it"
            raise InvalidRequestError(f"{param} has {len(sources)} images, and {limit}", param)
        self._check_open()
        contents = self._read_all(param, sources)
        num_pixels, max_pixels = 0, LARGEST_PICTURES_PER_PROMPT * self._max_pixels
        for index, content in enumerate(contents):
            with _naming(param, index):
                num_pixels += count_pixels(content, self._max_pixels)
                if num_pixels > max_pixels:
                    raise PictureError(f"brings the prompt's images over the limit of {max_pixels} pixels in all")
        with self._preprocessing:
            for index, content in enumerate(contents):
                with _naming(param, index):
                    picture = self._preprocess(content, process, salt)
                yield picture

    def _read_all(self, param: str, sources: Sequence[object]) -> list[Content]:
        limits, contents = ByteLimits(), {}
        for index, source in enumerate(sources):
            if not is_remote(source):
                with _naming(param, index):
                    contents[index] = self._read(source, limits)
        if urls := {index: str(source) for index, source in enumerate(sources) if is_remote(source)}:
            from relight.front.inputs.pictures.download import download_all  # aiohttp is slow to import

            try:
                downloads = download_all(dict.fromkeys(urls.values()), self._hosts, limits, self._check_open)
            except PictureError as error:
                raise _refusal(param, next(index for index in urls if urls[index] == error.source), error) from None
            contents |= {index: downloads[url] for index, url in urls.items()}
        return [contents[index] for index in range(len(sources))]

    def _read(self, source: object, limits: ByteLimits) -> Content:
        match source:
            case str() if scheme_of(source) == "data":
                return read_data_url(source)
            case str() if scheme_of(source) == "file":
                return self._folder.read(source, limits)
            case str():
                raise PictureError("has a URL that begins with none of data:, http:, https: and file:")
            case bytes() | PIL.Image.Image():
                return source
            case np.ndarray() if source.dtype == np.uint8 and source.ndim == 3 and source.shape[2] in (3, 4):
                return PIL.Image.fromarray(source)
        raise PictureError(
            f"is of type {type(source).__name__}, and must be a URL; in Python also a PIL image, a file's bytes, or a "
            "uint8 array of height x width x 3"
        )

    def _preprocess(self, content: Content, process: Process, salt: bytes) -> Picture:
        """Preprocess a picture, unless it is cached. A file is known by its bytes, and an object by its pixels."""
        self.num_lookups += 1
        if isinstance(content, bytes):
            key = b"file" + hashlib.sha256(content).digest() + salt
            if cached := self._cache.get(key):
                self.num_hits += 1
                return cached
        with self._decoding:
            self._check_open()
            decoded = decode(content)
            if not isinstance(content, bytes):
                key = repr(decoded.size).encode() + hashlib.sha256(decoded.tobytes()).digest() + salt
            if cached := self._cache.get(key):
                self.num_hits += 1
                return cached
            try:
                picture = process(decoded)
            except InvalidRequestError as error:
                raise PictureError(f"cannot be used: {brief(error)}") from None
        self._cache.put(key, picture)
        return picture


@contextlib.contextmanager
def _naming(param: str, index: int) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        raise _refusal(param, index, error) from None


def _refusal(param: str, index: int, error: PictureError) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: image {index + 1} {error}", param)
