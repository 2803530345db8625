"""A prefill engine and a decode engine in the test's process, with a front that the test plays."""

import pytest
import torch
from msgspec.structs import replace

from relight.core import sockets
from relight.core.messages import Seat
from relight.engine.distributed.rendezvous import Rendezvous
from tests.support.engines import LocalEngine
from tests.support.processes import wait_until

NODE_ADDRESS = "127.0.0.2"  # stands for a node's address in a cluster, and reaches no other machine


def pages_of(handed):
    return [page for group in handed.offer.blocks for block in group for page in block]


class Pair:
    def __init__(self, folder, way, decode_options=None, **options):
        def engine(role, node, own):
            host = NODE_ADDRESS if way == "between machines" else sockets.LOOPBACK
            seat = Seat(role=role, node=node, node_host=host, secret=sockets.new_secret())
            return LocalEngine(folder, rendezvous=Rendezvous(seat), **options | own)

        self.prefill = engine("prefill", "here", {})
        self.decode = engine("decode", "here" if way == "mapped" else "there", decode_options or {})

    def offer(self, each):
        """The record for the decode engine."""
        self.prefill.scheduler.submit(replace(each, hands_over=True))
        [progress] = self.advance(self.prefill, lambda found: found)
        return replace(each, output=[progress.token], offer=progress.offer)

    @torch.inference_mode()
    def advance(self, engine, until):
        found = []
        wait_until(lambda: found.extend(engine.engine.advance()) or until(found), 30)
        return found

    def finish(self, handed):
        """Checks the output, and returns what came of the pull."""
        [outcome] = self.decode.run([handed])
        self.prefill.scheduler.abort(handed.id)
        [alone] = self.prefill.run([replace(handed, output=[], offer=None)])
        assert handed.output + outcome.tokens == alone.tokens
        assert outcome.logprobs == pytest.approx(alone.logprobs[1:], abs=1e-3)
        return outcome.progress[0].arrival
