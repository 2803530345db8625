"""The server's application in the test's own process, where a test can patch it, on a real loopback socket."""

import asyncio
import contextlib
import socket
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import uvicorn

from relight import AsyncLLM
from relight.server.app import create_app
from relight.server.durable.state import StateFolder
from relight.server.limiter import RequestLimiter
from relight.server.options import ServerOptions


@contextlib.contextmanager
def serving(model, options=None, wrap=lambda app: app, **engine):
    with AsyncLLM(model, device="cpu", **engine) as llm, serving_with(llm, options, wrap) as server:
        yield server


@contextlib.contextmanager
def serving_with(llm, options=None, wrap=lambda app: app, *, default_folder=None, seed=None):
    """Serve a model that is loaded already, so that a test can restart the server around it in no time."""
    options = options or ServerOptions()
    with (
        tempfile.TemporaryDirectory() as folder,
        StateFolder(options, default_folder or Path(folder), seed) as state,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = create_app(llm, ["tiny"], limiter := RequestLimiter(options), state)
        running = uvicorn.Server(uvicorn.Config(wrap(app), log_config=None, lifespan="off", ws="none"))

        async def serve():
            await app.state.durable_work.start()
            await running.serve([listener])
            await app.state.durable_work.stop()

        thread = threading.Thread(target=asyncio.run, args=[serve()])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield SimpleNamespace(url=url, http=http, llm=llm, limiter=limiter, state=state)
        finally:
            running.should_exit = running.force_exit = True
            thread.join()
