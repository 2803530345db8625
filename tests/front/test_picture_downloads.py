"""Where pictures are fetched from. Names are resolved by a stub, and only the test's own sites can be reached."""

import asyncio
import gzip
import socket
import ssl
from ipaddress import ip_address

import pytest
import trustme

from relight import InvalidRequestError, StartupError
from relight.core.errors import EngineUnavailableError
from relight.core.images import Picture
from relight.core.options import EngineOptions
from relight.front.inputs.pictures import addresses, download, sources
from relight.front.inputs.pictures.loader import PictureLoader
from tests.support.pictures import Site, encoded
from tests.support.vision import draw

PUBLIC, PRIVATE = "127.0.0.1", "127.0.0.2"  # With `as_if_public`, the first stands for an address of the internet.
FILE = encoded(draw(20, 10))


@pytest.fixture
def site():
    with Site(PUBLIC) as site:
        site.pages["/a.png"] = FILE
        yield site


@pytest.fixture
def inner_site():
    with Site(PRIVATE) as site:
        site.pages["/a.png"] = FILE
        yield site


@pytest.fixture(autouse=True)
def names(monkeypatch, site, inner_site):
    """For each name, what its lookups give, one after another. The last answer is repeated."""
    known = {"cdn.test": [[PUBLIC]], "inner.test": [[PRIVATE]], "both.test": [[PUBLIC, PRIVATE]]}
    connect, strays = socket.socket.connect, []

    def resolve(host, port, *_, **__):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        found = known[host].pop(0) if len(known[host]) > 1 else known[host][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port)) for address in found]

    def connect_to_a_site(self, address):
        if address not in (site.server_address, inner_site.server_address):
            strays.append(address)
            raise ConnectionRefusedError("this is none of the test's sites")
        connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_to_a_site)
    yield known
    assert strays == []


@pytest.fixture
def as_if_public(monkeypatch):
    is_public = addresses.is_public
    monkeypatch.setattr(addresses, "is_public", lambda address: str(address) == PUBLIC or is_public(address))


def load(*urls, allowed=None):
    """Return the size of each picture."""
    loader = PictureLoader(EngineOptions("m", allowed_media_domains=allowed))
    loaded = loader.load("messages", urls, lambda picture: Picture((), list(picture.size)), b"")
    return [tuple(picture.pieces) for picture in loaded]


def refusal(*urls, allowed=None):
    with pytest.raises(InvalidRequestError) as refused:
        load(*urls, allowed=allowed)
    return str(refused.value)


def test_which_addresses_are_public():
    public = ["93.184.215.14", "2606:2800:21f::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"]
    others = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.0.1 172.16.0.1 192.0.0.8 192.168.0.1 198.18.0.1 224.0.0.1"
    others += " 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2002:a00:1::1"
    others += " fc00::1 fe80::1 fec0::1 ff0e::1"
    assert [each for each in public + others.split() if addresses.is_public(ip_address(each))] == public


@pytest.mark.parametrize("host", ["cdn.test", PUBLIC, "127.1", "2130706433", "0x7f.1", f"[::ffff:{PUBLIC}]"])
def test_by_default_nothing_is_asked_of_an_address_that_is_not_public(site, names, host):
    names["0x7f.1"] = [[PUBLIC]]  # as the C library reads it
    assert "which has no public address; --allowed-media-domains can allow it" in refusal(site.url("/a.png", host))
    assert site.requests == []


@pytest.mark.usefixtures("as_if_public")
def test_a_public_host_is_asked_once_for_each_url(site):
    site.pages |= {"/b.png": encoded(draw(7, 9)), "/moved": "/b.png"}
    first, second = site.url("/a.png", "cdn.test"), site.url("/moved", "cdn.test")
    assert load(first, second, first) == [(20, 10), (7, 9), (20, 10)]
    assert sorted(path for path, _ in site.requests) == ["/a.png", "/b.png", "/moved"]


@pytest.mark.usefixtures("as_if_public")
@pytest.mark.parametrize("host", ["inner.test", "both.test", PRIVATE])
def test_a_redirect_is_checked_as_the_first_url_is(site, inner_site, host):
    site.pages["/moved"] = inner_site.url("/a.png", host)
    message = refusal(site.url("/a.png", "cdn.test"), site.url("/moved", "cdn.test"))
    assert message.startswith(f"messages: image 2 is at {host}, which has no public address")
    assert inner_site.requests == []


@pytest.mark.usefixtures("as_if_public")
def test_a_name_that_changes_its_address_is_checked_for_each_connection(site, inner_site, names):
    names["moving.test"] = [[PUBLIC], [PRIVATE]]
    assert load(site.url("/a.png", "moving.test")) == [(20, 10)]  # so the address that was checked was used
    names["moving.test"] = [[PUBLIC], [PRIVATE]]
    site.pages["/moved"] = inner_site.url("/a.png", "moving.test")
    assert "no public address" in refusal(site.url("/moved", "moving.test"))
    assert inner_site.requests == []


@pytest.mark.usefixtures("as_if_public")
def test_allowed_domains_narrow_and_widen(site, inner_site):
    public, inner = site.url("/a.png", "cdn.test"), inner_site.url("/a.png", "inner.test")
    inner_site.pages["/moved"] = public
    assert load(inner, allowed=["INNER.test"]) == [(20, 10)]
    for url in public, inner_site.url("/moved", "inner.test"), inner_site.url("/a.png", "inner.test@cdn.test"):
        assert "is at cdn.test, which --allowed-media-domains does not list" in refusal(url, allowed=["inner.test"])
    assert site.requests == []
    assert len(load(public, inner, allowed=["*", "inner.test"])) == 2
    assert "no public address" in refusal(inner, allowed=["*"])


@pytest.mark.parametrize("name", ["https://cdn.test", "cdn.test:80", "*.cdn.test", ""])
def test_an_allowed_domain_is_a_bare_host(name):
    with pytest.raises(StartupError, match="allowed_media_domains takes hosts with no scheme, port or wildcard"):
        load(allowed=[name])


def test_no_proxy_credentials_or_cookies_are_used(site, inner_site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine cdn.test login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", inner_site.url(""))
    monkeypatch.setenv("no_proxy", "")
    site.pages["/moved"] = "/a.png"
    assert load(site.url("/moved", "cdn.test"), allowed=["cdn.test"]) == [(20, 10)]
    assert inner_site.requests == []
    assert [headers.keys() & {"Authorization", "Cookie"} for _, headers in site.requests] == [set(), set()]


def test_a_signed_url_is_asked_for_as_it_was_written(site):
    signed = "/a%2Fb%7Ec%3D.png?name=d%2Fe%3Af&signature=%7e%40"
    site.pages |= {signed: FILE, "/moved": signed, "/caf%C3%A9%201.png": FILE}
    urls = (site.url(path, "me:p%40ss@CDN.test") for path in (signed, "/moved", "/café 1.png#top"))
    assert load(*urls, allowed=["cdn.test"]) == [(20, 10)] * 3
    assert {headers["Authorization"] for _, headers in site.requests} == {"Basic bWU6cEBzcw=="}


@pytest.mark.parametrize(
    "page",
    [
        "http://me:SECRET\xe2\x84\x80@cdn.test/",
        "http://me:SECRET@cdn.test:99999/",
        f"http://me:SECRET@{'a' * 64}.test/?SECRET",
        "http://me:SECRET@unknown.test/?SECRET",
        lambda handler: handler.wfile.write(b"HTTP/1.1 200 OK\r\nSet-Cookie: SECRET\r\nA: b\r\n"),
        lambda handler: handler.answer(200, {"Transfer-Encoding": "chunked"}, b"SECRET\r\n"),
    ],
)
def test_an_error_shows_no_more_of_a_url_or_an_answer_than_the_host(site, page):
    site.pages["/page?SECRET"] = page
    assert "SECRET" not in refusal(site.url("/page?SECRET"), allowed=[PUBLIC, "*"])


def test_https_needs_a_trusted_certificate_for_the_hosts_name(site, names, monkeypatch):
    authority, own = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("cdn.test").configure_cert(own)
    accept, names["other.test"] = site.get_request, [[PUBLIC]]
    site.get_request = lambda: (own.wrap_socket(accept()[0], server_side=True), ("", 0))
    url, other = (site.url("/a.png", host).replace("http", "https") for host in ("cdn.test", "other.test"))
    assert "certificate verify failed" in refusal(url, allowed=["cdn.test"])
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    assert load(url, allowed=["cdn.test"]) == [(20, 10)]
    assert "Hostname mismatch" in refusal(other, allowed=["other.test"])


def too_long(handler):
    handler.answer(200, {})
    for _ in range(64):
        handler.wfile.write(bytes(2**12))


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (None, "cannot be fetched: 127.0.0.1 answers with status 404"),
        ("/page", "is redirected more than 5 times"),
        ("file:///a.png", "names no http or https host"),
        ("http://[", "has a URL, or a redirect, that is not valid"),
        ("http://unknown.test/a.png", "cannot be fetched: Cannot connect to host unknown.test"),
        (too_long, "is over the limit of 65536 bytes"),
        (lambda handler: handler.answer(200, {"Content-Length": 2**40}), "is over the limit of 65536 bytes"),
        (lambda handler: handler.answer(200, {"Content-Length": 999}, FILE[:99]), "the connection broke off"),
        (lambda handler: handler.answer(200, {"Content-Encoding": "gzip"}, gzip.compress(FILE)), "is not a JPEG"),
        (lambda handler: handler.wfile.write(b"220 ready\r\n\r\n"), "cannot be fetched: 127.0.0.1 does not answer in"),
    ],
)
def test_a_download_that_goes_wrong_is_refused_with_its_cause(site, monkeypatch, page, words):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 2**16)
    site.pages["/page"] = page
    assert words in refusal(site.url("/page"), allowed=[PUBLIC, "*"])


def test_the_downloads_of_a_prompt_have_a_limit_together(site, monkeypatch):
    monkeypatch.setattr(sources, "MAX_PROMPT_BYTES", 2 * len(FILE) - 1)
    site.pages["/b.png"] = FILE
    assert "bytes in all" in refusal(site.url("/a.png"), site.url("/b.png"), allowed=[PUBLIC])


def test_a_host_that_drips_its_bytes_runs_into_the_limit_on_time(site, monkeypatch):
    def drip(handler):
        handler.answer(200, {})
        while not site.closing.wait(0.01):
            handler.wfile.write(b"a")

    monkeypatch.setattr(download, "TIMEOUT", 0.2)
    site.pages["/slow"] = drip
    assert "was not fetched within the limit of 0.2 s" in refusal(site.url("/slow"), allowed=[PUBLIC])


def test_closing_ends_the_wait_for_a_download(site):
    loader = PictureLoader(EngineOptions("m", allowed_media_domains=[PUBLIC]))
    site.pages["/slow"] = lambda handler: loader.close() or site.closing.wait()
    with pytest.raises(EngineUnavailableError, match="has been closed"):
        list(loader.load("messages", [site.url("/slow")], None, b""))


def test_the_caller_may_have_a_running_loop(site):
    async def in_a_notebook():
        return load(site.url("/a.png"), allowed=[PUBLIC])

    assert asyncio.run(in_a_notebook()) == [(20, 10)]
