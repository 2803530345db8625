"""The real driver's slabs, which another process owns."""

import subprocess
import sys
import time

import pytest
import torch

from relight.engine.kv.slab_server import ServedMemory

pytestmark = pytest.mark.gpu

GPU, SLAB = torch.device("cuda", 0), 64 * 2**20
KEEPER = f"""
import sys, torch
from relight.engine.kv.slab_server import offer_slabs
torch.zeros(1, device="cuda")
print(offer_slabs(torch.device("cuda", 0), {20 * SLAB}, notices := []), notices, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def socket_name():
    torch.zeros(1, device=GPU)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KEEPER], text=True, **pipes) as keeper:
        name, notices = keeper.stdout.readline().split(" ", 1)
        if not name:
            pytest.skip(notices)
        yield name


@pytest.mark.parametrize("words", [8, 2**10, 2**19 + 8])  # The driver has other ways to make small copies.
def test_what_one_mapping_writes_another_reads(socket_name, words):
    writer, reader = ServedMemory(GPU, socket_name), ServedMemory(GPU, socket_name)
    pages = torch.randint(2**62, (2, 3, words), device=GPU).transpose(0, 1)
    written, read = (each.take(0, pages.nbytes).view(torch.int64).view(pages.shape) for each in (writer, reader))
    for target, source in zip(written, pages, strict=True):
        writer.write(target, source)
    assert torch.equal(reader.read(read), pages)
    assert torch.equal(reader.read(read[1]), pages[1])


def test_copies_keep_their_streams_order_and_do_not_make_the_host_wait(socket_name):
    memory, source = ServedMemory(GPU, socket_name), torch.zeros(SLAB, dtype=torch.uint8, device=GPU)
    slabs = [memory.take(number * SLAB, SLAB) for number in range(16)]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for value in 1, 2:  # The first round loads kernels and takes memory.
            torch.cuda.synchronize()
            torch.cuda._sleep(2**28 * (value == 1))  # A copy on another stream would come too early.
            began = time.perf_counter()
            for slab in slabs:
                memory.write(slab, source.fill_(value))
            least = memory.read(slabs[0]).min()
            assert value == 1 or not stream.query()
            assert int(least) == value
    print(f"MEASURED saves at {17 * SLAB / (time.perf_counter() - began) / 1e9:.1f} GB/s")
