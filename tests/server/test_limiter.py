import asyncio

import httpx

from relight.server import limiter
from relight.server.options import ServerOptions


def test_a_body_that_stalls_gets_a_408_and_gives_its_place_back(monkeypatch):
    monkeypatch.setattr(limiter, "BODY_TIMEOUT", 0.05)
    queue = limiter.RequestLimiter(ServerOptions())

    async def stalled_body():
        yield b'{"prompt":'
        assert queue.num_requests == 1
        await asyncio.sleep(10)

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(limiter.LimiterMiddleware(None, queue))) as client:
            return await client.post("http://127.0.0.1/v1/completions", content=stalled_body())

    response = asyncio.run(post())
    assert (response.status_code, queue.num_requests) == (408, 0)
    assert "did not come within" in response.json()["error"]["message"]


def test_large_bodies_are_prepared_a_few_at_a_time_in_the_order_that_they_came():
    queue, inside, seen = limiter.RequestLimiter(ServerOptions()), [], []

    async def prepare(name, size):
        await queue.start_preparing(size)
        inside.append(name)
        seen.append("".join(inside))
        await asyncio.sleep(0.01)
        inside.remove(name)
        queue.end_preparing(size)

    async def all_at_once():
        sizes = {"a": 2**20, "b": 2**20, "C": 2**24, "d": 2**17, "e": 2**17}
        await asyncio.gather(*map(prepare, sizes, sizes.values()))

    asyncio.run(all_at_once())
    assert seen == ["a", "ab", "C", "d", "de"]


def test_a_client_that_does_not_read_its_reply_holds_up_no_other_large_body():
    queue, answered = limiter.RequestLimiter(ServerOptions()), []

    async def route(scope, receive, send):
        await send({"type": "http.response.start"})

    async def post(name, wait):
        async def receive():
            return {"type": "http.request", "body": b" " * 2**21}

        async def send(message):
            answered.append(name)
            await asyncio.sleep(wait)

        await limiter.LimiterMiddleware(route, queue)({"method": "POST", "path": "/", "headers": []}, receive, send)

    async def one_behind_the_other():
        stalled = asyncio.create_task(post("stalled", 3600))
        await asyncio.sleep(0)
        await asyncio.wait_for(post("next", 0), 20)
        stalled.cancel()

    asyncio.run(one_behind_the_other())
    assert answered == ["stalled", "next"]
