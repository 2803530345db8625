"""Downloads a prompt's pictures, within limits on time and size, and only from where `HostRules` allows.

A connection goes to an address that was checked, since the check is part of the one resolution that aiohttp makes.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Collection
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from relight.core.errors import brief
from relight.core.version import VERSION
from relight.front.inputs.pictures.addresses import HostRules
from relight.front.inputs.pictures.errors import PictureError
from relight.front.inputs.pictures.sources import ByteLimits

TIMEOUT = 30  # seconds, for all the pictures of a prompt
POLL = 0.1  # seconds
CONNECTIONS = 8  # at once, for one prompt
MAX_REDIRECTS = 5
REDIRECTS = 301, 302, 303, 307, 308
KEPT_IN_URLS = "%/?:@!$&'()*+,;=[]"  # besides letters, digits and -._~
HEADERS = {
    "User-Agent": f"relight/{VERSION}",
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}


def download_all(
    urls: Collection[str], rules: HostRules, limits: ByteLimits, check_wanted: Callable[[], None]
) -> dict[str, bytes]:
    """Return the content of each URL, or raise the first `PictureError`. `check_wanted` raises to end the wait.

    The downloads have a loop and a thread of their own, since the caller's thread may have a running loop, as in a
    notebook, and since `asyncio.run` would wait for a resolver that hangs.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(_download_all(urls, rules, limits))

    def run() -> None:
        with contextlib.closing(loop):
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))

    thread = threading.Thread(target=run, name="relight-download", daemon=True)
    thread.start()
    while thread.is_alive():
        check_wanted()
        thread.join(POLL)
    return task.result()


class CheckingResolver(aiohttp.ThreadedResolver):
    def __init__(self, rules: HostRules) -> None:
        super().__init__()
        self._rules = rules

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for each in found:
            self._rules.check_address(host, each["host"])
        return found


async def _download_all(urls: Collection[str], rules: HostRules, limits: ByteLimits) -> dict[str, bytes]:
    deadline = asyncio.get_running_loop().time() + TIMEOUT
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=CheckingResolver(rules), use_dns_cache=False, limit=CONNECTIONS),
        headers=HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        trust_env=False,  # no proxy, and no credentials from .netrc
    )

    async def download(url: str) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                return await _follow(session, url, rules, limits)
        except PictureError as error:
            raise PictureError(str(error), url) from None
        except TimeoutError:
            raise PictureError(f"was not fetched within the limit of {TIMEOUT} s", url) from None
        except aiohttp.ClientResponseError as error:  # Its message quotes what the host has sent.
            host = error.request_info.url.raw_host
            raise PictureError(f"cannot be fetched: {host} does not answer in HTTP", url) from None
        except aiohttp.ClientConnectorError as error:
            raise PictureError(f"cannot be fetched: {brief(error)[:200]}", url) from None
        # The messages of the rest may quote a URL or a header, with its password or its signature.
        except ValueError:
            raise PictureError("has a URL, or a redirect, that is not valid", url) from None
        except (aiohttp.ClientError, OSError):
            raise PictureError("cannot be fetched: the connection broke off before its end", url) from None

    try:
        async with session, asyncio.TaskGroup() as group:
            tasks = {url: group.create_task(download(url)) for url in urls}
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


async def _follow(session: aiohttp.ClientSession, written: str, rules: HostRules, limits: ByteLimits) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        url = _as_written(written)
        rules.check_url(url)
        async with session.get(url, allow_redirects=False) as response:
            if response.status == 200:
                return await _read(response, limits)
            if response.status not in REDIRECTS or "Location" not in response.headers:
                raise PictureError(f"cannot be fetched: {url.raw_host} answers with status {response.status}")
            written = urljoin(written, response.headers["Location"])
    raise PictureError(f"cannot be fetched: it is redirected more than {MAX_REDIRECTS} times")


def _as_written(url: str) -> URL:
    """Parse a URL and keep its escapes. `URL` would rewrite them, and so break a signature that covers them."""
    parsed, parts = URL(url), urlsplit(url)
    path, query = (quote(part, KEPT_IN_URLS, errors="surrogateescape") for part in (parts.path, parts.query))
    return URL.build(scheme=parsed.scheme, authority=parsed.raw_authority, path=path, query_string=query, encoded=True)


async def _read(response: aiohttp.ClientResponse, limits: ByteLimits) -> bytes:
    limits.check_file(response.content_length or 0)
    content = bytearray()
    async for piece in response.content.iter_any():
        content += piece
        limits.check_file(len(content))
        limits.take(len(piece))
    return bytes(content)
