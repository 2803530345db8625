"""Gets the bytes of a picture from a `data:` URL, or from a file in the folder that is allowed."""

import base64
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from relight.core.errors import StartupError
from relight.front.inputs.pictures.errors import PictureError

MAX_FILE_BYTES, MAX_PROMPT_BYTES = 2**25, 2**27
LONGEST_SCHEME = len("https:")
URL_PIECE = re.compile(r".{1,65536}[^%]*", re.S)  # Unquoting all at once takes over 100 bytes for each escape.


def scheme_of(source: object) -> str | None:
    """Return the scheme of a URL, or None if the source is no string."""
    return source[:LONGEST_SCHEME].partition(":")[0].lower() if isinstance(source, str) else None


def is_remote(source: object) -> bool:
    return scheme_of(source) in ("http", "https")


class ByteLimits:
    """Bounds what is downloaded and read from files for one prompt."""

    def __init__(self) -> None:
        self._num_taken = 0

    def check_file(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise PictureError(f"is over the limit of {MAX_FILE_BYTES} bytes")

    def take(self, size: int) -> None:
        self._num_taken += size
        if self._num_taken > MAX_PROMPT_BYTES:
            raise PictureError(f"brings the prompt's images over the limit of {MAX_PROMPT_BYTES} bytes in all")


def read_data_url(url: str) -> bytes:
    """Return the content, whose own bytes say what format it has. Base64 may be in lines, and lack its padding."""
    header, _, content = url.partition(",")
    media_type, *parameters = header[len("data:") :].lower().split(";")
    if (kind := media_type.partition("/")[0]) in ("video", "audio"):
        raise PictureError(f"is {kind}, which is not supported")
    try:
        data = b"".join(map(unquote_to_bytes, URL_PIECE.findall(content)))
        return base64.b64decode(data + b"==", altchars=b"-_") if "base64" in parameters else data
    except ValueError as error:
        raise PictureError(f"has a data URL that is not valid base64: {error}") from None


class LocalFolder:
    """The folder of `--allowed-local-media-path`, if there is one."""

    def __init__(self, path: str | None) -> None:
        self._root = Path(os.path.realpath(os.path.expanduser(path))) if path else None
        if self._root and not self._root.is_dir():
            raise StartupError(f"allowed_local_media_path {path!r} is not a folder")

    def read(self, url: str, limits: ByteLimits) -> bytes:
        """Read a `file:` URL. The error for a path outside the folder does not tell whether it exists."""
        if self._root is None:
            raise PictureError("is a file, and files are read only with --allowed-local-media-path")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._root):
                raise PictureError("is a file outside --allowed-local-media-path; a URL is file:// and the whole path")
            with open(path, "rb", opener=_open_at_once) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise PictureError("is not a regular file")
                limits.check_file(status.st_size)
                limits.take(status.st_size)
                return file.read(status.st_size)
        except OSError as error:
            raise PictureError(f"cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise PictureError(f"has a URL that is not valid: {error}") from None


def _open_at_once(path: str, flags: int) -> int:
    """Open a file without waiting for a pipe's writer, and without following a link that has just been put there."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
