"""Streams that run in the background while a test does something to their server."""

import asyncio
import threading
import time

from relight.bench.client import Reply, connect, stream
from tests.support.checkpoints import ids
from tests.support.processes import wait_until


def body(number, max_tokens=100):
    sampling = {"temperature": number % 2, "seed": number, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
    return {"prompt": ids(20, number), "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0} | sampling


class Streams:
    def __init__(self, server, bodies):
        self.replies = [Reply() for _ in bodies]

        async def run():
            async with connect(server.url, 200) as session:
                await asyncio.gather(*map(stream, [session] * len(bodies), bodies, self.replies))

        self._thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
        self._thread.start()

    def moving(self, chunks=1):
        """Wait until each has had this many chunks."""
        wait_until(lambda: all(len(reply.times) >= chunks or reply.error for reply in self.replies))
        assert not any(reply.finish_reason or reply.error for reply in self.replies)
        return self

    def join(self):
        self._thread.join()
        return self.replies

    def outputs(self):
        assert [reply.error for reply in self.join() if reply.error] == []
        return [(reply.text, reply.tokens, reply.finish_reason) for reply in self.replies]


def start_streams(server, count=64, max_tokens=300):
    """For a large model, with prompts that nothing has cached."""
    seed = time.monotonic()
    bodies = [{"prompt": ids(1000, (seed, number), 10000), "max_tokens": max_tokens} for number in range(count)]
    return Streams(server, [body | {"ignore_eos": True, "logprobs": 0} for body in bodies])


def check_nothing_lost(server, streams, max_tokens=300):
    assert {(len(tokens), reason) for _, tokens, reason in streams.outputs()} == {(max_tokens, "length")}
    assert server.idle()
