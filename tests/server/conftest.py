import functools

import pytest

from tests.support.checkpoints import ids
from tests.support.processes import wait_until
from tests.support.streams import Streams

BODY = {"prompt": ids(8), "max_tokens": 40, "ignore_eos": True, "seed": 5, "logprobs": 0}


@functools.cache
def undisturbed(server):
    return Streams(server, [BODY]).outputs()


@pytest.fixture
def bystander(server):
    """A request that runs beside the test is unchanged, and afterwards no block is held and no engine was lost."""
    expected, beside = undisturbed(server), Streams(server, [BODY])
    yield
    assert beside.outputs() == expected
    wait_until(server.idle, 5)
    assert server.status()["restarts"] == 0
