"""An OpenAI-compatible server with known timings, on loopback, in a thread of the test's process."""

import asyncio
import json
import threading
import time

from aiohttp import web


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def text(piece, finish_reason=None):
    return event({"choices": [{"index": 0, "text": piece, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def usage(prompt, output):
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}})


DONE = b"data: [DONE]\n\n"


def steady(ttft=0.0, gap=0.0, tokens_per_chunk=1):
    """A script that completes each request in full."""

    def script(body):
        count = body["max_tokens"] // tokens_per_chunk
        for number in range(count):
            yield gap if number else ttft
            yield text("x" * tokens_per_chunk, "length" if number == count - 1 else None)
        yield usage(len(body["prompt"]), body["max_tokens"]) + DONE

    return script


class MockServer:
    """`script(body)` gives a response, or the steps of a stream: bytes to send, seconds to wait, or None to hang up."""

    def __init__(self, script, api_key=None, models=({"id": "mock", "root": "org/mock"},), metrics=None):
        self.bodies, self.arrivals = [], []
        self.authorizations = set()  # of all requests that had one
        self.open = self.max_open = 0
        self._script, self._api_key, self._models = script, api_key, models
        self._metrics = metrics
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._list), web.post("/v1/{route:(chat/)?completions}", self._generate)])
        if self._metrics:
            app.add_routes([web.get("/metrics", self._scrape)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start())
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _admit(self, request):
        self.authorizations.update(request.headers.getall("Authorization", ()))
        if self._api_key and request.headers.get("Authorization") != f"Bearer {self._api_key}":
            raise web.HTTPUnauthorized(text='{"error": "Unauthorized"}')

    async def _list(self, request):
        self._admit(request)
        return web.json_response({"data": list(self._models)})

    async def _scrape(self, _):
        return self._metrics()

    async def _generate(self, request):
        self._admit(request)
        self.bodies.append(body := await request.json())
        self.arrivals.append(time.monotonic())
        if isinstance(steps := self._script(body), web.Response):
            return steps
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.open += 1
        self.max_open = max(self.max_open, self.open)
        try:
            for step in steps:
                if step is None:
                    request.transport.close()
                else:
                    await (response.write(step) if isinstance(step, bytes) else asyncio.sleep(step))
        finally:
            self.open -= 1
        return response
