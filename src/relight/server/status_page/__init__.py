"""`GET /`: a page that shows `/status` live, with a box to chat in. It is one reply, and has no data of its own."""

import base64
import hashlib
from importlib import resources
from string import Template

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from relight.server.errors import ADVICE
from relight.server.served import Served

router = APIRouter()


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _source(inline: str) -> str:
    """Name an inline script or style in a content security policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


STYLE, SCRIPT = _read("page.css"), _read("page.js")
PAGE = Template(_read("page.html")).substitute(style=STYLE, script=SCRIPT)
# The browser runs no other script, reaches no other server, and refuses to turn any string into markup.
POLICY = (
    f"default-src 'none'; script-src {_source(SCRIPT)}; style-src {_source(STYLE)}; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}


@router.get("/", response_class=HTMLResponse)
async def status_page(served: Served) -> HTMLResponse:
    """Serve the status page. A browser cannot bring a key here, so the page is also the body of the 401."""
    if served.options.api_key and not served.key_digest:
        return HTMLResponse(PAGE, 401, HEADERS | ADVICE[401])
    return HTMLResponse(PAGE, headers=HEADERS)
