"""Reads the input of `relight run-batch` and writes its output. Either may be a file or a URL."""

import filecmp
import http.client
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path

from relight.cli.files import keep_earlier, replacing, writing
from relight.core.errors import RelightError

PIECE_BYTES = 2**20
TIMEOUT = 60  # seconds of silence
UPLOAD_WAITS = 1, 4, None  # seconds after each failed try
FAILURES = OSError, ValueError, http.client.HTTPException


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def shown(place: str) -> str:
    """Return a path, or a URL without its query and its password, which may be secrets."""
    if not is_url(place):
        return place
    scheme, _, rest = place.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def read_pieces(place: str) -> Iterator[bytes]:
    try:
        with (
            urllib.request.urlopen(place, timeout=TIMEOUT)
            if is_url(place)
            else Path(place).expanduser().open("rb") as source
        ):
            while piece := source.read(PIECE_BYTES):
                yield piece
            if getattr(source, "length", None):  # what a download still lacks of its declared length
                raise ConnectionError("the connection ended before the file did")
    except FAILURES as error:
        raise RelightError(f"cannot read {shown(place)}: {_reason(error)}") from None


def write_file(file: Path, pieces: Iterable[bytes]) -> None:
    """Write a file whole or not at all. One that is there with other content is moved to a numbered name."""
    with replacing(file) as new:
        with new.open("wb") as target:
            target.writelines(pieces)
        if new != file and file.exists() and file.stat().st_size and not filecmp.cmp(new, file, shallow=False):
            keep_earlier(file)


def upload(url: str, pieces: Iterable[bytes], folder: Path | None) -> None:
    """Send a file with PUT. It is written to `folder` first, since its length has to be declared."""
    with writing(folder or Path(tempfile.gettempdir())), tempfile.TemporaryFile(dir=folder) as staged:
        staged.writelines(pieces)
        headers = {"Content-Length": str(staged.tell()), "Content-Type": "application/octet-stream"}
        for wait in UPLOAD_WAITS:
            staged.seek(0)
            try:
                with urllib.request.urlopen(
                    urllib.request.Request(url, staged, headers, method="PUT"), timeout=TIMEOUT
                ):
                    return
            except FAILURES as error:
                if wait is None or (isinstance(error, urllib.error.HTTPError) and error.code < 500):
                    message = f"cannot upload to {shown(url)}: {_reason(error)}; the same command tries again"
                    raise RelightError(message) from None
                time.sleep(wait)


def _reason(error: Exception) -> object:
    if isinstance(error, ValueError | http.client.InvalidURL):  # whose message quotes the whole URL
        return "it is not a valid path or URL"
    return getattr(error, "strerror", None) or error
